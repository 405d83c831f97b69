"""The public functions. Those that need torch import it when they are called."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, TypeVar

from snapserve.api import migrating
from snapserve.snapshot import source
from snapserve.snapshot.export import main_part
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store, check_name
from snapserve.snapshot.writer import Snapshot as Snapshot

if TYPE_CHECKING:
    import torch

Folder = str | os.PathLike[str]
Module = TypeVar("Module", bound="torch.nn.Module")


def snapshot_checkpoint(model: Folder, name: str | None = None, *, store: Folder | None = None) -> Snapshot:
    """Store a model folder, a file of weights or a Hugging Face `id[@revision]` as an image."""
    return source.snapshot(Store(store), os.fspath(model), name)


def snapshot_module(
    module: torch.nn.Module, name: str, *, base: str | None = None, store: Folder | None = None
) -> Snapshot:
    """Store every tensor that a live module holds, on the CPU or a GPU.

    Chunks that the image `base` has are not copied out again. By default that is the image `name` points at now.
    """
    from snapserve.snapshot import capture

    check_name(name)
    return capture.snapshot_module(Store(store), module, name, base)


def load_tensors(
    image: str, device: torch.device | str | int = "cpu", *, store: Folder | None = None
) -> dict[str, torch.Tensor]:
    """Load an image's tensors, verified, by name. They share one allocation, which is freed with the last of them."""
    from snapserve.memory import torch_memory
    from snapserve.snapshot import tensors

    target = torch_memory.resolve(device)
    with Image.named(Store(store), image) as opened:
        part = main_part(opened)
        return tensors.views(part, tensors.load_together(opened, part, target))


def load_module(
    image: str,
    module: Module,
    device: torch.device | str | int | None = None,
    *,
    strict: bool = True,
    store: Folder | None = None,
) -> Module:
    """Load an image into a module, verified, and return the module.

    Tensors that already have the image's layout are overwritten in place. Others, such as those on the meta
    device, are replaced by tensors with the image's dtype and strides. After a DamagedError, do not use the module.
    """
    from snapserve.memory import torch_memory
    from snapserve.snapshot import modules

    target = None if device is None else torch_memory.resolve(device)
    with Image.named(Store(store), image) as opened:
        modules.load_into(opened, main_part(opened), module, target, strict)
    return module


@dataclasses.dataclass(frozen=True)
class Migration:
    """What a migration did, as `snapserve migrate --json` reports it."""

    source: str
    destination: str
    requests: int
    recomputed_tokens: int
    left: int
    bytes: int
    pause_ms: float


def migrate(replica: str, to: str | None = None, *, deadline: float = 30, store: Folder | None = None) -> Migration:
    """Move a replica's requests, with their KV cache, to the replica or node `to`, or to one that is chosen."""
    report = migrating.migrate(Store(store).root, replica, to, deadline)
    return Migration(*(getattr(report, field.name) for field in dataclasses.fields(Migration)))
