"""Every name that migration uses in vLLM's workers: where the KV cache lies in memory, and the adapters."""

from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec, MLAAttentionSpec

from snapserve.migration.block_layout import UNUSED, BlockLayout, GroupLayout

# These keep a block as its tensor says: by head, token and content.
_PLAIN_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("TRITON_MLA", "FLASHMLA", "FLASH_ATTN_MLA", "CUTLASS_MLA", "FLASHINFER_MLA"),
}
# These CPU kernels keep, for each head, the keys with the token as the last axis, and then the values by token.
_TRANSPOSING_CPU_KERNELS = {"vec", "vec16"}


class UnknownLayout(Exception):
    """Its text says why blocks cannot be copied."""


def unsupported_reason(worker: Any) -> str | None:
    """Why `block_layout` would raise. This is quick."""
    try:
        _layers(worker.model_runner)
    except UnknownLayout as error:
        return str(error)
    return None


def _layers(runner: Any) -> tuple[dict[str, torch.Tensor], dict[int, torch.Tensor]]:
    """Each layer's cache by its name, and the pages of each distinct cache by its address."""
    config = runner.kv_cache_config
    specs = {name: spec for group in config.kv_cache_groups for name, spec in group.kv_cache_specs.items()}
    if unknown := sorted({type(spec).__name__ for spec in specs.values() if not _is_known(spec)}):
        raise UnknownLayout(f"its KV cache is of a kind that snapserve does not know ({', '.join(unknown)})")
    if len({spec.page_size_bytes for spec in specs.values()}) != 1:
        raise UnknownLayout("its layers' KV pages differ in size")
    # Layers that read another layer's cache come last, and are left out.
    names = [name for tensor in config.kv_cache_tensors for name in tensor.layers]
    caches = dict(zip(names, runner.kv_caches, strict=False))
    return caches, {cache.data_ptr(): _pages_of(cache, specs[name]) for name, cache in caches.items()}


def block_layout(worker: Any) -> BlockLayout:
    """Where each block lies. Cache groups overlay each other, so layers of several groups may share their pages."""
    runner = worker.model_runner
    caches, pages = _layers(runner)
    addresses = list(pages)
    backends = {name: each for group in runner.attn_groups for each in group for name in each.layer_names}
    groups = []
    for group in runner.kv_cache_config.kv_cache_groups:
        specs = group.kv_cache_specs
        own = [name for name in specs if name in caches]
        forms = {(id(backends[name]), caches[name].shape, caches[name].stride()): name for name in own}
        found = [_positions(caches[name], specs[name], backends[name]) for name in forms.values()]
        is_known = all(each is not None and found[0] is not None and each.equal(found[0]) for each in found)
        positions = found[0] if found and is_known else None
        groups.append(GroupLayout([addresses.index(caches[name].data_ptr()) for name in own], positions))
    return BlockLayout(list(pages.values()), groups)


def _is_known(spec: Any) -> bool:
    if type(spec) in (AttentionSpec, MLAAttentionSpec):
        return bool(spec.tokens_per_state == 1 and spec.cache_role is None)
    return type(spec) is MambaSpec


def _kernel_blocks(cache: torch.Tensor, spec: Any) -> int:
    """A kernel may cut each of the scheduler's blocks into several."""
    return 1 if type(spec) is MambaSpec else int(spec.unpadded_page_size_bytes // cache[0].nbytes)


def _pages_of(cache: torch.Tensor, spec: Any) -> torch.Tensor:
    """A layer's cache as bytes, with a row for each block."""
    width = cache.element_size()
    page = spec.page_size_bytes
    pieces = _kernel_blocks(cache, spec)
    span = 1 + sum((length - 1) * stride for length, stride in zip(cache.shape[1:], cache.stride()[1:], strict=True))
    stride = cache.stride(0) * pieces * width
    is_whole = type(spec) is MambaSpec or pieces * cache[0].nbytes == spec.unpadded_page_size_bytes
    is_dense = is_whole and span == cache[0].numel()
    if not is_dense or page % 8 or stride < page or (pieces > 1 and stride != page):
        raise UnknownLayout("its attention backend does not keep a block in one piece")
    return torch.empty(0, dtype=torch.uint8, device=cache.device).set_(
        cache.untyped_storage(), cache.storage_offset() * width, (len(cache) // pieces, page), (stride, 1)
    )


def _positions(cache: torch.Tensor, spec: Any, attention: Any) -> torch.Tensor | None:
    """For each byte of a page, its token's position in the block. None if the layout is not known."""
    width = cache.element_size()
    pieces = _kernel_blocks(cache, spec)
    padded = torch.full((pieces, spec.page_size_bytes // pieces // width), UNUSED, device="cpu")
    content = padded[:, : cache[0].numel()]
    if type(spec) is MambaSpec:
        content.zero_()
    elif _is_plain(spec) and cache.dim() == 4:
        _, heads, tokens, _ = cache.shape
        positions = torch.arange(spec.block_size, device="cpu").view(pieces, 1, tokens, 1)
        if attention.backend.get_name() in _PLAIN_BACKENDS:
            content.as_strided((pieces, *cache.shape[1:]), (padded.stride(0), *cache.stride()[1:])).copy_(positions)
        elif _transposes_keys(attention):
            content.view(pieces, heads, 2, -1, tokens)[:, :, 0] = positions.transpose(2, 3)
            content.view(pieces, heads, 2, tokens, -1)[:, :, 1] = positions
        else:
            return None
    else:
        return None
    return padded.view(-1).repeat_interleave(width)


def _is_plain(spec: Any) -> bool:
    """Whether a block has only a key and a value for each token and head, with no scales beside them."""
    return (
        spec.kv_quant_mode in (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
    )


def _transposes_keys(attention: Any) -> bool:
    if attention.backend.get_name() != "CPU_ATTN" or attention.kv_cache_spec.kv_quant_mode != KVQuantMode.NONE:
        return False
    return attention.metadata_builders[0].isa in _TRANSPOSING_CPU_KERNELS


def writes_after_output(worker: Any) -> bool:
    """Whether a step may still write to the cache after the scheduler has its tokens, as a drafter does."""
    return bool(worker.vllm_config.speculative_config or worker.model_runner.kv_cache_config.has_mamba_layers)


def kv_layout(worker: Any) -> str:
    """Whatever gives a block's bytes their meaning. The number of blocks does not."""
    caches = [cache for cache in worker.model_runner.kv_caches if isinstance(cache, torch.Tensor)]
    backends = [group.backend.get_name() for groups in worker.model_runner.attn_groups for group in groups]
    return str([backends, len(caches), *sorted({f"{c.dtype} {tuple(c.shape[1:])} {c.stride()[1:]}" for c in caches})])


def adapters(worker: Any) -> dict[int, list[torch.Tensor]]:
    """The tensors of each LoRA adapter that is in memory."""
    manager = getattr(worker.model_runner, "lora_manager", None)
    return {
        number: [
            tensor
            for _, layer in sorted(adapter.loras.items())
            for side in (layer.lora_a, layer.lora_b)
            for tensor in (side if isinstance(side, list) else [side])
            if tensor is not None
        ]
        for number, adapter in (manager._adapter_manager.list_adapters() if manager else {}).items()
    }
