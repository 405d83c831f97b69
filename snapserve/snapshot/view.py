"""A view: a source image as a folder that vLLM can be pointed at, with everything in it but the weights."""

import filecmp
import os
import shutil
from pathlib import Path

from snapserve import settings
from snapserve.errors import InputError
from snapserve.snapshot.export import exported_tensors, main_part
from snapserve.snapshot.image import Image
from snapserve.snapshot.safetensors import encode_header
from snapserve.snapshot.store import Store

_MARKER = "snapserve-image"


def write_view(image: Image) -> Path:
    """Write the view, or put right whatever differs in it. It lasts as long as the image."""
    main_part(image)  # Says what to do with an image of another kind.
    if not any(file.path in ("config.json", "params.json") for file in image.header.files):
        raise InputError(f"Image {image.id[:12]} has no config.json, so vLLM cannot serve it. Snapshot a model folder.")
    store = image.store if image.store.is_writable else Store(settings.cache() / "views")
    folder, draft = store.views / image.id, store.views / f"{image.id}.draft"
    with store.lock("view", image.id):
        try:
            draft.mkdir(exist_ok=True)
            image.write_files(draft)
            # vLLM reads headers to decide on weight tying. With no data behind it, no other loader can serve this.
            header = encode_header(exported_tensors(image), image.header.metadata)
            (draft / f"{image.header.layout}.safetensors").write_bytes(header)
            (draft / _MARKER).write_text(image.id)
            for path in [path for path in draft.rglob("*") if path.is_file()]:
                target = folder / path.relative_to(draft)
                if not (target.exists() and filecmp.cmp(path, target, shallow=False)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(path, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def viewed_image(folder: str) -> str | None:
    """The id of the image that this folder is a view of."""
    try:
        return (Path(folder) / _MARKER).read_text()
    except OSError:
        return None
