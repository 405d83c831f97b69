"""Writing an image out as a Hugging Face folder."""

import contextlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snapserve.errors import InputError
from snapserve.memory.device import Progress, no_progress
from snapserve.snapshot import configs, dtypes
from snapserve.snapshot.checkpoint import NAMED_WEIGHTS
from snapserve.snapshot.image import Image, Reader
from snapserve.snapshot.manifest import CHECKPOINT, FILES, MAIN, Part, Tensor
from snapserve.snapshot.safetensors import encode_header
from snapserve.snapshot.selection import INDEX_SUFFIX

logger = logging.getLogger("snapserve")

SHARD_SIZE = 5_000_000_000


def main_part(image: Image) -> Part:
    part = image.manifest.part(MAIN)
    if image.header.kind == CHECKPOINT:
        raise InputError(f"Image {image.id[:12]} is a replica's checkpoint. Use `snapserve restore`.")
    if image.header.kind == FILES:
        raise InputError(f"Image {image.id[:12]} holds files, not a model. `snapserve export` writes them out.")
    if part is None:
        advice = f" Use its source image, {image.header.source[:12]}." if image.header.source else ""
        raise InputError(f"Image {image.id[:12]} holds an engine's memory, in a layout only that engine reads.{advice}")
    return part


def exported_tensors(image: Image) -> list[Tensor]:
    """What a checkpoint would hold: parameters and persistent buffers, tied ones once."""
    tensors: dict[str, Tensor] = {}
    for tensor in main_part(image).tensors:
        if tensor.role in ("parameter", "buffer"):
            tensors.setdefault(tensor.same_as or tensor.name, tensor)
    return list(tensors.values())


def export(image: Image, folder: Path, progress: Progress = no_progress) -> list[str]:
    """Write a new folder, or fill an empty one. A failed export leaves nothing behind. Returns the files."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Export to a new one.")
    with _filled_at_once(folder) as draft:
        image.write_files(draft)
        if image.header.kind != FILES:
            _drop_named_weights(draft / "config.json")
            _write_weights(image, draft, progress)
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _write_weights(image: Image, draft: Path, progress: Progress) -> None:
    part, shards = main_part(image), _shards(exported_tensors(image))
    stem = image.header.layout
    weight_map: dict[str, str] = {}
    with image.reader(part) as reader:
        for number, shard in enumerate(shards, 1):
            name = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            weight_map |= {tensor.name: name for tensor in shard}
            with (draft / name).open("wb") as file:
                file.write(encode_header(shard, image.header.metadata))
                for piece in (piece for tensor in shard for piece in _contiguous(reader, part, tensor)):
                    progress(file.write(piece))
                file.flush()
                os.fsync(file.fileno())
        if len(shards) > 1:
            total = sum(tensor.size for shard in shards for tensor in shard)
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (draft / (stem + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2))


def _drop_named_weights(path: Path) -> None:
    """Take the weight file's old name out of a config, because an export uses the usual name."""
    try:
        names_weights = path.is_file() and configs.read(path).get(NAMED_WEIGHTS)
    except InputError as error:
        # The image may be the only copy of the weights, so a broken config must not keep them in the store.
        logger.warning("Exporting the config unchanged. %s", error)
        return
    if names_weights:
        config = json.loads(path.read_bytes())  # Tagged floats stay tagged.
        del config[NAMED_WEIGHTS]
        path.write_text(json.dumps(config, indent=2))


@contextlib.contextmanager
def _filled_at_once(folder: Path) -> Iterator[Path]:
    # The draft lies inside the folder because that may be a mount point, which cannot be replaced.
    created = not folder.exists()
    draft = folder / f".partial-{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft)
        if created and not any(folder.iterdir()):
            folder.rmdir()


def _shards(tensors: list[Tensor]) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.size > SHARD_SIZE:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.size
    # Wide elements first, so that every tensor is aligned in its file.
    return [sorted(shard, key=lambda tensor: -dtypes.item_size(tensor.dtype)) for shard in shards]


def _contiguous(reader: Reader, part: Part, tensor: Tensor) -> Iterator[memoryview]:
    if tensor.stride is None and tensor.size == part.blobs[tensor.blob]:
        (chunks,) = reader.chunks_of_each([tensor.blob])
        yield from chunks
    elif tensor.size:
        item = dtypes.item_size(tensor.dtype)
        shape = (*dtypes.stored_shape(tensor.dtype, tensor.shape), item)
        strides = tensor.stride and (*(stride * item for stride in tensor.stride), 1)
        stored = reader.blob(tensor.blob).data
        yield np.ndarray(shape, np.uint8, stored, tensor.offset * item, strides or None).flatten().data
