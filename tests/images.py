"""Engine images that are wrong in ways that no hash can show, and what makes a process image damaged or stale."""

import os
import subprocess

import msgspec

from snapserve.snapshot.image import Image
from snapserve.snapshot.manifest import Manifest
from snapserve.snapshot.packs import ChunkIndex, list_packs
from snapserve.snapshot.writer import ImageWriter


def engine_names(store):
    return [name.name for name in store.names() if name.name.startswith("engine-")]


def rewrite_engine_image(store, change_tensors=list, change_rows=None, name=None, **header):
    (name,) = [name] if name else engine_names(store)
    with Image.named(store, name) as image, ImageWriter(store) as writer:
        (part,) = image.header.parts
        rows = image.manifest.rows.copy()
        if change_rows:
            change_rows(rows, part, image.manifest.chunks(part))
        part = msgspec.structs.replace(part, tensors=change_tensors(part.tensors))
        writer.commit(Manifest(msgspec.structs.replace(image.header, parts=[part], **header), rows), name)


def swap_tensors(store, first, second, name=None):
    def swap(rows, part, chunks):
        blobs = {tensor.name: tensor.blob for tensor in part.tensors}
        (a,), (b,) = ((chunks.blob == blobs[each]).nonzero() for each in (first, second))
        rows[a], rows[b] = rows[b], rows[a]

    rewrite_engine_image(store, change_rows=swap, name=name)


def flip_process_byte(store, image, part):
    """In the last chunk of a part, or with None of the files."""
    with Image(store, image) as opened:
        names = opened.manifest.chunks(part and opened.manifest.part(part)).rows["name"]
    index = ChunkIndex(list_packs(store))
    (pack,), (offset,) = index.find(names[-1:])
    with index.packs[pack].open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def write_library(path, number):
    """A shared library whose function `number` returns this."""
    source = f'extern "C" int number() {{ return {number}; }}'
    path.unlink(missing_ok=True)
    subprocess.run(["g++", "-shared", "-x", "c++", "-", "-o", path], input=source.encode(), check=True)
    return path
