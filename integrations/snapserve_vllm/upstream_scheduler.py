"""Every name that migration uses in vLLM's scheduler."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from snapserve.migration.block_keys import BlockHash
from snapserve.migration.messages import EngineLoad, StreamLoad
from snapserve_vllm.upstream_pause import Pause

METHOD = "snapserve_command"
Block = Any
Request = Any


class CacheGroup:
    """Layers that keep their state in the same way, and so have one list of blocks for each request."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.number: int = manager.kv_cache_group_id
        self.block_size: int = manager.block_size
        self.is_recurrent = type(manager) is MambaManager
        """A request then has one block that counts, and every step rewrites it."""

    @property
    def unsupported_reason(self) -> str | None:
        manager = self._manager
        kind = type(manager)
        # Some models use a sliding window's manager for state that is not attention. vLLM 0.35 has no such flag.
        is_attention = manager.prefix_cacheable(manager.manager_config) and getattr(manager, "same_step_hits", True)
        if not (self.is_recurrent or (kind in (FullAttentionManager, SlidingWindowManager) and is_attention)):
            return f"its KV cache is of a kind that snapserve does not know (one of {kind.__name__})"
        return "its blocks are split between ranks" if manager.dcp_world_size > 1 else None

    def blocks(self, request: Request, first: int = 0) -> list[Block | None]:
        """A request's blocks from this position on. None where it has given one back."""
        blocks = self._manager.req_to_blocks.get(request.request_id, [])
        return [None if block.is_null else block for block in blocks[first:]]

    def needed(self, tokens: int) -> range:
        """The positions of the blocks that a request needs to go on after so many tokens."""
        first = self._manager.get_num_skipped_tokens(tokens) if tokens else 0
        return range(first // self.block_size, -(-tokens // self.block_size))

    def block_hash(self, request: Request, position: int) -> BlockHash | None:
        """The hash of the full block at this position. None if it has none, or none yet."""
        pool = self._manager.block_pool
        tokens = (position + 1) * self.block_size
        count = tokens // pool.hash_block_size
        if not pool.enable_caching or count > len(request.block_hashes):
            return None
        return BlockHash(self.number, tokens, bytes(request.block_hashes[count - 1]))

    def final_positions(self, request: Request, tokens: int) -> range:
        """The positions at which a block that the request still has is full, and is never written again."""
        if not self.is_recurrent:
            return range(tokens // self.block_size)
        # vLLM keeps the state at the last boundary that decoding has passed, to cache it when the request ends.
        position = self._manager._decode_resume_block_idx(request.request_id, tokens, request.num_prompt_tokens)
        is_kept = position is not None and self._manager.keep_decode_resume_state
        return range(position, position + 1) if is_kept else range(0)

    def give(self, request: Request, blocks: list[Block], tokens: int) -> None:
        """Give a request that has no blocks those at the `needed` positions. The caller has held them for it."""
        manager = self._manager
        first = self.needed(tokens).start
        manager.req_to_blocks[request.request_id] = [manager.block_pool.null_block] * first + blocks
        # vLLM hashes the full blocks from there on, and none of those may have a hash yet.
        hashed = [position for position, block in enumerate(blocks, first) if block.block_hash is not None]
        cached = tokens // self.block_size if self.is_recurrent else max(hashed, default=first - 1) + 1
        manager.num_cached_block[request.request_id] = cached


def add_core_method(method: Callable[[Any, bytes], bytes]) -> None:
    """Add a method to the engine's core, which the API server can call between two steps. It gets the scheduler."""
    setattr(EngineCore, METHOD, lambda core, data: method(core.scheduler, data))


class Scheduler:
    """A wrapper of vLLM's scheduler that can park and pause requests.

    A parked request is kept from the scheduler until `start`. Until a wrapper is made, the scheduler is as vLLM made
    it.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        self._config = scheduler.vllm_config
        self.groups = list(map(CacheGroup, scheduler.kv_cache_manager.coordinator.single_type_managers))
        self.parked: dict[str, Request | None] = {}
        self._behind_grammar: set[str] = set()
        self.pause = Pause(scheduler, self.has_recurrent_state and bool(self._config.speculative_config))
        self._add = scheduler.add_request
        finish = scheduler.finish_requests
        unblock = scheduler._handle_blocked_waiting_request

        def add_request(request: Request) -> None:
            if request.request_id in self.parked:
                self.parked[request.request_id] = request
            else:
                self._add(request)

        def finish_requests(ids: str | Iterable[str] | None, status: Any) -> Any:
            if isinstance(ids, str):
                ids = [ids]
            elif ids:
                ids = list(ids)
            for name in [*self.parked, *self._behind_grammar] if ids is None else ids:
                self.parked.pop(name, None)
                self._behind_grammar.discard(name)
            return finish(ids, status)

        def is_ready(request: Request) -> bool:
            ready: bool = unblock(request)
            return ready and (request.request_id not in self._behind_grammar or self._catch_up_grammar(request))

        scheduler.add_request = add_request
        scheduler.finish_requests = finish_requests
        scheduler._handle_blocked_waiting_request = is_ready

    @property
    def unsupported_reason(self) -> str | None:
        """Why KV blocks cannot be moved: they are not all of a request's state, or their kind is not known."""
        cache = self._config.cache_config
        if reason := next(filter(None, (group.unsupported_reason for group in self.groups)), None):
            return reason
        if not self.groups:
            return "the model has no KV cache"
        if self._scheduler.connector:
            return "the engine uses a KV connector"
        # Only the workers know how much of a request's block then counts.
        if self.has_recurrent_state and cache.use_replayssm:
            return "the engine's recurrent layers use ReplaySSM"
        return None

    @property
    def has_recurrent_state(self) -> bool:
        return any(group.is_recurrent for group in self.groups)

    @property
    def shares_unfilled_blocks(self) -> bool:
        """Whether a request can hit a part of a block. Its first step then copies that block."""
        return self.has_prefix_cache and any(group.block_size != self._pool.hash_block_size for group in self.groups)

    @property
    def lookahead(self) -> int:
        """How many later tokens a drafter's KV depends on."""
        return int(self._pool.num_hash_lookahead_tokens)

    @property
    def has_prefix_cache(self) -> bool:
        return bool(self._pool.enable_caching)

    def running(self, name: str) -> Request | None:
        request = self._scheduler.requests.get(name)
        if request is None or request.is_finished():
            return None
        # Pruning moves the positions of later tokens, and only the workers know by how much.
        is_pruned = request.mm_features and self._config.model_config.multimodal_config.is_multimodal_pruning_enabled()
        return None if is_pruned else request

    @property
    def request_count(self) -> int:
        return len(self._scheduler.requests) + len(self.parked)

    @property
    def requests(self) -> list[Request]:
        return [request for name in self._scheduler.requests if (request := self.running(name))]

    @staticmethod
    def written(request: Request) -> int:
        """The number of the request's tokens whose KV is final."""
        return int(max(min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1), 0))

    @staticmethod
    def is_in_flight(request: Request) -> bool:
        return bool(request.num_in_flight_tokens)

    def blocks_in_flight(self) -> set[int]:
        """The blocks that unfinished steps write to."""
        return {
            self.number(block)
            for request in self._scheduler.requests.values()
            if self.is_in_flight(request)
            for group in self.groups
            for block in group.blocks(request, self.written(request) // group.block_size)
            if block
        }

    def started(self, request: Request) -> int | None:
        """The number of tokens whose KV is final once the GPU is idle. None if that cannot be known yet."""
        is_inline = self._config.parallel_config.distributed_executor_backend == "uni"
        if not request.num_in_flight_tokens:
            return self.written(request)
        if not is_inline or self._config.speculative_config:
            return None
        return int(min(request.num_computed_tokens, request.num_tokens))

    def upcoming(self, count: int) -> list[Block]:
        return list(itertools.islice(self._pool.free_block_queue.iter_blocks_after(None), count))

    @staticmethod
    def outputs(request: Request) -> int:
        return int(request.num_output_tokens)

    def cached(self, block_hash: BlockHash) -> Block | None:
        return self._pool.cached_block_hash_to_block.get_one_block(_with_group(block_hash))

    def idle_hashes(self) -> Iterator[BlockHash]:
        """The hashes of the cached blocks that no request uses, the last used first."""
        for block in reversed(self._pool.free_block_queue.get_all_free_blocks()):
            if found := block.block_hash:
                yield BlockHash(get_group_id(found), block.block_hash_num_tokens or 0, bytes(get_block_hash(found)))

    def shared_hashes(self) -> list[BlockHash]:
        """The hashes of the attention blocks that several requests use, the most used first."""
        users = Counter[BlockHash]()
        for request in self.requests:
            for group in (group for group in self.groups if not group.is_recurrent):
                for position, block in enumerate(group.blocks(request)):
                    if block and block.ref_cnt > 1 and (block_hash := group.block_hash(request, position)):
                        users[block_hash] += 1
        return [block_hash for block_hash, count in users.most_common() if count > 1]

    def load(self) -> EngineLoad:
        """Its `streams` are by the id of each request."""
        requests = {
            request.request_id: StreamLoad(
                requests=1,
                blocks=sum(len(group.needed(request.num_tokens)) for group in self.groups),
                is_waiting=request.status != RequestStatus.RUNNING,
            )
            for request in self._scheduler.requests.values()
            if not request.is_finished()
        }
        total = self._pool.num_gpu_blocks
        needed = total - self.free_count() + sum(each.blocks for each in requests.values() if each.is_waiting)
        most = self._config.scheduler_config.max_num_seqs
        return EngineLoad(len(requests), most, needed, total, self.unsupported_reason is None, requests)

    @staticmethod
    def is_idle(block: Block) -> bool:
        return not block.ref_cnt

    @staticmethod
    def number(block: Block) -> int:
        return int(block.block_id)

    def free_count(self, uncached_up_to: int | None = None) -> int:
        pool = self._pool
        return int(pool.get_num_uncached_free_blocks(uncached_up_to) if uncached_up_to else pool.get_num_free_blocks())

    def allocate(self, count: int) -> list[Block]:
        return list(self._pool.get_new_blocks(count))

    def hold(self, blocks: list[Block]) -> None:
        self._pool.touch(blocks)

    def release(self, blocks: list[Block], cold: bool) -> None:
        """Release held blocks. The first of them stay cached longest."""
        self._pool.free_blocks(reversed(blocks))
        if cold:
            self._pool.deprioritize_blocks([block for block in reversed(blocks) if block.block_hash])

    def cache(self, block_hash: BlockHash, block: Block) -> None:
        if block.block_hash is None and self.has_prefix_cache:
            self._pool._insert_block_hash(_with_group(block_hash), block, num_tokens=block_hash.tokens or None)

    def forget(self) -> bool:
        return bool(self._scheduler.reset_prefix_cache())

    def append_outputs(self, request: Request, outputs: list[int]) -> int:
        """Append tokens that another engine generated, and return the request's length.

        They are added as outputs, because penalties treat the prompt's tokens differently.
        """
        if outputs:
            request.append_output_token_ids(outputs)
            # Only a preempted request may come to its first step with outputs.
            request.num_preemptions = 1
            request.prefill_stats = None
            if request.use_structured_output:
                self._behind_grammar.add(request.request_id)
        return int(request.num_tokens)

    def start(self, request: Request, blocks: list[list[Block]], tokens: int) -> None:
        """Schedule a parked request. It takes its own hold on each group's `blocks`, which have its first `tokens`."""
        if tokens:
            for group, own in zip(self.groups, blocks, strict=True):
                self.hold(own)
                group.give(request, own, tokens)
            request.num_computed_tokens = tokens
        self._add(request)

    def _catch_up_grammar(self, request: Request) -> bool:
        self._behind_grammar.discard(request.request_id)
        if not self._scheduler.structured_output_manager.accept_tokens(request, list(request.output_token_ids)):
            # The scheduler then fails this request alone, as it does when a grammar does not compile.
            request.structured_output_request.grammar = ValueError("it does not accept the output so far")
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
            return False
        return True


def _with_group(block_hash: BlockHash) -> Any:
    return make_block_hash_with_group_id(block_hash=block_hash.digest, group_id=block_hash.group)
