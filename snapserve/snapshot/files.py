"""Images of kind `files`: a chat template, a tokenizer or a LoRA adapter, kept by content."""

import filecmp
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from snapserve.errors import InputError, NotFoundError
from snapserve.snapshot import hub, manifest, selection
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import CHUNK, FILES, File, Header, Manifest
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import ImageWriter

_ADAPTER_CONFIG = "adapter_config.json"
_ONE_FILE = {"form": "file"}
"""The metadata of an image that stands for its only file, and not for a folder."""


def store_file(store: Store, path: Path) -> Image:
    return _store(store, path.parent, [path.name], _ONE_FILE)


def store_side_files(store: Store, reference: str, base: Path) -> Image:
    """Store the config, the tokenizer and the like of a folder or a hub id, without any weights."""
    if (path := _local(reference, base)).is_file():
        return store_file(store, path)
    folder = _folder(reference, base, hub.HubModel.download_side_files)
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    names = [str(path.relative_to(folder)) for path in paths if path.is_file()]
    return _store(store, folder, list(filter(selection.is_side_file, names)), {})


def store_adapter(store: Store, reference: str, base: Path) -> Image:
    """Store the LoRA adapter of a folder or a hub id, without what a trainer has left beside it."""
    folder = _folder(reference, base, hub.HubModel.download)
    if not (folder / _ADAPTER_CONFIG).is_file():
        raise InputError(f"{reference} is not a LoRA adapter: it has no {_ADAPTER_CONFIG}. Give the adapter's folder.")
    names = [path.name for pattern in ("adapter_*", "new_embeddings.*") for path in folder.glob(pattern)]
    return _store(store, folder, [name for name in names if (folder / name).is_file()], {})


def unpack(image: Image) -> Path:
    """Write the files beside the store's views, or put right what differs there. Returns the file or the folder."""
    folder, draft = image.store.views / image.id, image.store.views / f"{image.id}.draft"
    with image.store.lock("view", image.id):
        try:
            draft.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
            image.write_files(draft)
            for name in (file.path for file in image.header.files):
                if not ((folder / name).exists() and filecmp.cmp(draft / name, folder / name, shallow=False)):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(draft / name, folder / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder / image.header.files[0].path if image.header.metadata == _ONE_FILE else folder


def add_file(writer: ImageWriter, path: Path) -> tuple[int, np.ndarray]:
    """Returns the file's size and its manifest rows."""
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        offsets = range(0, before.st_size, CHUNK)
        rows = writer.add((min(CHUNK, before.st_size - at), functools.partial(_read, file, at)) for at in offsets)
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise InputError(f"{path} changed while it was read. Try again when it is complete.")
    return before.st_size, rows


def _local(reference: str, base: Path) -> Path:
    return base / os.path.expanduser(reference)


def _folder(reference: str, base: Path, download: Callable[[hub.HubModel], Path]) -> Path:
    if (path := _local(reference, base)).exists():
        return path
    if not hub.is_hub_id(reference):
        raise NotFoundError(f"{reference} does not exist. Give a folder or a Hugging Face id.")
    return download(hub.HubModel(reference))


def _store(store: Store, folder: Path, names: list[str], metadata: dict[str, str]) -> Image:
    with ImageWriter(store) as writer:
        files, rows = [], [np.empty(0, manifest.CHUNK_ROW)]
        for name in sorted(names):
            size, added = add_file(writer, folder / name)
            files.append(File(name, size))
            rows.append(added)
        described = Manifest(Header(FILES, [], files, metadata=metadata), np.concatenate(rows))
        name = f"{FILES}/{manifest.image_id(described.encode())[:12]}"
        return Image(store, writer.commit(described, name).id)


def _read(file: BinaryIO, offset: int, out: NDArray[np.uint8]) -> None:
    os.preadv(file.fileno(), [out.data], offset)
