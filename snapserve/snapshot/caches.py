"""What an engine's start computed, kept in its engine image as a folder of files."""

import contextlib
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import numpy as np

from snapserve.snapshot import engine
from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import File, Manifest
from snapserve.snapshot.store import Store
from snapserve.snapshot.writer import ImageWriter

ROLE = "cache"
_OF_THIS_HOST = ("*.lock", "*.pyc", "*.tmp*", "*/tmp.*", "*/.*", "*/gpu_p2p_access_cache*")
# Triton and vLLM list their other files by absolute path in these.
_WITH_PATHS = ("*/__grp__*.json", "*/vllm_compile_cache.py")
_FOLDER = b"${SNAPSERVE_CACHES}"


def save(store: Store, name: str, folder: Path) -> None:
    """Put a folder into an engine image, in place of an earlier one of the same name."""
    with ImageWriter(store) as writer:
        files, rows = [], []
        for path, data in _contents(folder):
            files.append(File(path, len(data), ROLE))
            rows.append(writer.add_bytes(data))

        def with_caches(old: Manifest) -> Manifest:
            stays = np.array([not _is_in(file, folder) for file in old.header.files], bool)
            chunks = old.chunks(None)
            kept = [old.rows[: len(old.rows) - len(chunks.rows)], chunks.rows[stays[chunks.blob]]]
            listed = [file for file in old.header.files if not _is_in(file, folder)] + files
            return Manifest(msgspec.structs.replace(old.header, files=listed), np.concatenate(kept + rows))

        engine.amend(writer, store, name, with_caches)


def unpack(source: Image, folder: Path, last: str) -> None:
    """Fill a folder from the engine image of `source` that has one of its name. The file `last` is written last."""
    for _, image in engine.made_from(source):
        with image:
            files = image.header.files
            if wanted := [blob for blob, file in enumerate(files) if _is_in(file, folder)]:
                wanted.sort(key=lambda blob: _inner_path(files[blob]) == last)
                return _write_files(image, wanted, folder)
    return None


def unpack_missing(image: Image, folder: Path, under: str = "") -> bool:
    """Add to a folder what any of an engine image's caches has `under` a path. False if they have nothing there."""
    files = image.header.files
    wanted = [blob for blob, file in enumerate(files) if file.role == ROLE and _inner_path(file).startswith(under)]
    # Where several caches have a file, that of this folder's name counts.
    by_path: dict[str, int] = {}
    for blob in sorted(wanted, key=lambda blob: not _is_in(files[blob], folder)):
        by_path.setdefault(_inner_path(files[blob]), blob)
    _write_files(image, [blob for path, blob in by_path.items() if not (folder / path).exists()], folder)
    return bool(wanted)


def _write_files(image: Image, blobs: list[int], folder: Path) -> None:
    with image.reader(None) as reader:
        for blob, chunks in zip(blobs, reader.chunks_of_each(blobs), strict=True):
            _write_file(image.header.files[blob], b"".join(chunks), folder)


def _write_file(file: File, data: bytes, folder: Path) -> None:
    path = folder / _inner_path(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(data.replace(_FOLDER, os.fsencode(folder)) if _matches(file.path, _WITH_PATHS) else data)
    draft.replace(path)


def _inner_path(file: File) -> str:
    return file.path.partition("/")[2]


def changed_since(folder: Path, last: str) -> bool:
    """Is any file newer than `last`, or is that missing?"""
    try:
        since = (folder / last).stat().st_mtime_ns
        return any(path.stat().st_mtime_ns > since for _, path in _files(folder))
    except FileNotFoundError:
        return True


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder.parent))
        if path.is_file() and not path.is_symlink() and not _matches(name, _OF_THIS_HOST):
            yield name, path


def _contents(folder: Path) -> Iterator[tuple[str, bytes]]:
    for name, path in _files(folder):
        with contextlib.suppress(FileNotFoundError):
            data = path.read_bytes()
            yield name, data.replace(os.fsencode(folder), _FOLDER) if _matches(name, _WITH_PATHS) else data


def _is_in(file: File, folder: Path) -> bool:
    return file.role == ROLE and file.path.startswith(f"{folder.name}/")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
