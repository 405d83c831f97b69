"""A worker's line to the node agent that started its engine."""

import os
from typing import Any

import torch

from snapserve import settings
from snapserve.errors import SnapserveError
from snapserve.fleet import client, messages
from snapserve.memory import torch_memory
from snapserve.snapshot.image import Image


class Link:
    def __init__(self, replica: str, role: str, part: str, device: torch.device) -> None:
        self._sender: dict[str, Any] = {"replica": replica, "role": role, "part": part}
        self._device = device
        self.gpu = None
        if device.type == "cuda":
            from snapserve.memory.cuda import cuda_device

            self.gpu = cuda_device(device.index).gpu.uuid

    def tell(self, kind: type[messages.FromWorker], **fields: Any) -> messages.Done:
        with _connect() as connection:
            return connection.ask(kind(**self._sender, **fields), messages.Done)

    def map_arena(self, image: Image) -> torch.UntypedStorage:
        """This rank's part, which the agent has filled and verified."""
        with _connect() as connection:
            size = connection.ask(
                messages.AttachArena(**self._sender, image=image.id, gpu=self.gpu), messages.Done
            ).size
            arena = torch_memory.settled(self._device).map_arena(connection.descriptors[0], size)
        return torch_memory.adopt(arena, size, self._device)


def find(role: str, part: str, device: torch.device) -> Link | None:
    replica = os.environ.get(messages.REPLICA_VARIABLE)
    return Link(replica, role, part, device) if replica else None


def _connect() -> client.Connection:
    connection = client.connect(settings.home())
    if connection is None:
        raise SnapserveError("The node agent that started this engine is gone. Run `snapserve warm` again.")
    return connection
