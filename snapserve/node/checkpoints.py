"""Writing a replica's KV cache and changed weights to the store while it serves, and giving them to another."""

import asyncio
import contextlib
import time

from snapserve.api.commands import Checkpointed, Restored, WriteCheckpoint
from snapserve.errors import InputError, SnapserveError, error_for
from snapserve.migration import block_keys, messages, rank_messages
from snapserve.migration.adapters import images_of
from snapserve.migration.checkpoint import Checkpoint, Rank, Record, Writer
from snapserve.migration.engine_client import LocalEngineClient, SerialExecutor, hold
from snapserve.migration.kv_transfer import check_same, max_blocks
from snapserve.migration.messages import Keys
from snapserve.migration.ranks import Ranks
from snapserve.migration.session_messages import BLOCKS
from snapserve.node import old_checkpoints
from snapserve.node.replica import Replica
from snapserve.snapshot.image import Image


async def write(replica: Replica, request: WriteCheckpoint) -> Checkpointed:
    name = request.name or f"{replica.id}-checkpoint"
    revision = replica.revision
    spec = revision.config.spec
    started = time.monotonic()
    with contextlib.ExitStack() as held:
        async with replica.engine_client(BLOCKS) as client:
            if not replica.is_open:
                raise SnapserveError("it has stopped serving")
            engine = await client.describe()
            if engine.unsupported_reason:
                raise InputError(engine.unsupported_reason)
            record = Record(
                deployment=spec.name,
                source=revision.source.id,
                arguments=spec.arguments,
                folder=spec.folder,
                share_gpu=spec.share_gpu,
                needs_key=request.needs_key,
                prefixes=request.prefixes,
                files=spec.files,
                loaded_adapters=revision.adapters.changes,
                facts=revision.config.kv_fingerprint | engine.fingerprint,
                ranks=[Rank() for _ in engine.block_sizes],
            )
            writer = await asyncio.to_thread(Writer, revision.source.store, name, record)
            executor = SerialExecutor()
            held.callback(executor.close, writer.close)
            frozen: Keys | None = await client.ask(messages.Freeze(), Keys | None)
            keys = frozen or []
            batch_size = max_blocks(engine)
            for first in range(0, len(keys), batch_size):
                batch = keys[first : first + batch_size]
                if blocks := await hold(client, batch):
                    groups = list(map(block_keys.group_of, blocks))
                    gather = rank_messages.Gather(list(blocks.values()), on_host=True, groups=groups)
                    buffers = await client.on_ranks(Ranks.gather, gather)
                    # Release them in their earlier order, so that the cache goes on evicting as it would have.
                    await client.release(keys=batch[::-1])
                    await executor(writer.add_blocks, list(blocks), buffers)
            await executor(writer.add_changes, await client.on_ranks(Ranks.gather_changes))
            if frozen is None and not any(rank.changes for rank in record.ranks):
                raise InputError("its prefix cache is off, and no weight has changed. Use --enable-prefix-caching")
            if (await client.describe()).fingerprint != engine.fingerprint:
                raise SnapserveError("its weights or adapters changed meanwhile")
        bases = [revision.source.id, *sorted({weights.image.id for weights in revision.weights.values()})]
        files = sorted({*spec.files.values(), *images_of(record.loaded_adapters)}.difference(bases))
        stored = await executor(writer.commit, bases + files)
    return Checkpointed(
        *(stored.id, name, replica.id, bases[-1], len(record.keys), stored.size, stored.bytes_added),
        changed_weights=sorted({tensor for rank in record.ranks for tensor, _, _ in rank.changes}),
        seconds=round(time.monotonic() - started, 3),
    )


async def change_weights(replica: Replica) -> None:
    """Give the engine its revision's changed weights, if it has any. Call this after the canary."""
    revision = replica.revision
    engine = replica.engine
    if revision.changes and engine and engine.session:
        with contextlib.closing(LocalEngineClient(engine.session, engine.address, engine.kill)) as client:
            with await asyncio.to_thread(Checkpoint, Image(revision.source.store, revision.changes.id)) as checkpoint:
                buffers = await asyncio.to_thread(list, checkpoint.changed_weights())
            await client.on_ranks(Ranks.scatter_changes, buffers)
            if not await client.ask(messages.ResetPrefixCache(), bool):
                raise SnapserveError(f"The prefix cache of {replica.id} could not be emptied.")


async def fill(replica: Replica, image: str) -> Restored:
    """Load a checkpoint's blocks into the replica's KV cache, hottest first, for as long as it has room."""
    checkpoint = await asyncio.to_thread(Checkpoint, Image(replica.revision.source.store, image))
    executor = SerialExecutor()
    record = checkpoint.record
    blocks = 0
    size = 0
    try:
        async with replica.engine_client(BLOCKS) as client:
            engine = await client.describe()
            fingerprint = old_checkpoints.fingerprint(record, replica.revision.config.spec.files)
            check_same(fingerprint, replica.revision.config.kv_fingerprint | engine.fingerprint)
            hottest = list(range(len(record.keys)))[::-1]
            batch_size = max_blocks(engine)
            for first in range(0, len(hottest), batch_size):
                numbers = hottest[first : first + batch_size]
                reserve = messages.Reserve([record.keys[number] for number in numbers], without_evicting=True)
                reserved: list[int | None] = await client.ask(reserve, list[int | None])
                to_copy = {number: block for number, block in zip(numbers, reserved, strict=False) if block is not None}
                if to_copy:
                    await client.scatter(await executor(checkpoint.blocks, list(to_copy)), list(to_copy.values()))
                    await client.ask(messages.Publish([record.keys[number] for number in to_copy]), None)
                await client.release(cold=True)
                blocks += len(reserved)
                size += len(to_copy) * sum(engine.block_sizes)
                if len(reserved) < len(numbers):
                    break
    except SnapserveError as error:
        raise error_for(
            error.exit_code, f"{replica.id} cannot take the checkpoint: {str(error).rstrip('.')}."
        ) from None
    finally:
        executor.close(checkpoint.__exit__)
    return Restored(replica.id, replica.revision.config.spec.name, None, blocks, len(record.keys) - blocks, size)
