"""Notes that save work and may be lost: each ties a question to an image."""

import contextlib
import os

import msgspec
from blake3 import blake3

from snapserve.snapshot.store import Store


class Memo(msgspec.Struct, frozen=True, omit_defaults=True):
    image: str


def _file_name(question: str) -> str:
    return blake3(os.fsencode(question)).hexdigest(16)


def recall(store: Store, question: str) -> Memo | None:
    """The memo, while its image is in the store."""
    return _read(store, _file_name(question))


def remember(store: Store, question: str, image: str) -> None:
    store.write(store.memos / _file_name(question), msgspec.json.encode(Memo(image)))


def forget(store: Store, question: str) -> None:
    if store.is_writable:
        (store.memos / _file_name(question)).unlink(missing_ok=True)


def forget_outdated(store: Store) -> None:
    for path in store.memos.glob("*"):
        if _read(store, path.name) is None:
            path.unlink(missing_ok=True)


def _read(store: Store, file_name: str) -> Memo | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        memo = msgspec.json.decode((store.memos / file_name).read_bytes(), type=Memo)
        if (store.images / memo.image).exists():
            return memo
    return None
