"""The fake engine's one rank. It loads the weights as the real loader does, and reports to the node agent."""

import contextlib
import os
import socket
import sys
import time

import msgspec

from . import switches
from .internals import (
    Done,
    Image,
    ImageWriter,
    Store,
    client,
    engine_images,
    kv_buffer,
    rank_messages,
    unix,
    viewed_image,
)
from .internals import engine_messages as messages
from .internals import migration_messages as migration

PART = "rank0"
_SETTINGS_IN_THE_KEY = ("dtype", "max-model-len", "enable-lora")


class Worker:
    def __init__(self, view, arguments):
        self._store, self._view, self._arguments = Store(), view, arguments
        self.weights = None
        """None while it sleeps."""

    def load(self):
        """Restore the engine image. If there is none, load from the source image and build one."""
        self._tell(messages.Loading)
        with Image(self._store, viewed_image(self._view)) as source:
            (part,) = source.header.parts
            with source.reader(part) as reader:
                self.weights = _word(reader.blob(0).tobytes())
            self._obey_switches()
            settings = {name: str(self._arguments.normalized().get(name)) for name in _SETTINGS_IN_THE_KEY}
            key = engine_images.full_key(source, settings)
            name = engine_images.name_for(key)
            if self._restore(name):
                return
            self._tell(messages.DropArena)
            record = self._store.lookup(name)
            if record and record.refused:
                self._report(reason=f"{name} was set aside")
                return
            self._report(reason="the store has no engine image of this model", image_name=name, saving=True)
            with ImageWriter(self._store, threads=1) as writer:
                rows = source.manifest.chunks(part).rows
                engine_images.add_part(writer, source, key, msgspec.structs.replace(part, name=PART), rows)
            self._tell(messages.Saved, error=None)

    def _obey_switches(self):
        while switches.is_on("start slowly", self.weights):
            time.sleep(0.01)
        if switches.is_on("fail start", self.weights):
            sys.exit("RuntimeError: the fake engine was told to fail")

    def _restore(self, name):
        image = engine_images.open_usable(self._store, name)
        with image or contextlib.nullcontext():
            if image is None or image.header.canary is None:
                return False
            self.attach(image.id)
            outline = engine_images.outline(image, image.manifest.part(PART))
            self._report(restored=image.id, outline=outline, image_name=name)
            return True

    def attach(self, image_id):
        """Read the weights from the arena that the agent fills with this engine image."""
        with Image(self._store, image_id) as image, client.connect(self._store.root) as agent:
            part = image.manifest.part(PART)
            order = messages.AttachArena(**_sender(), image=image_id, digest=image.manifest.digest(part), gpu=None)
            agent.ask(order, Done)
            word = _word(os.pread(agent.descriptors[0], part.size, 0))
        self.weights = "garbled" if switches.is_on("fail canary", word) else word

    def _report(self, restored=None, reason=None, outline=None, image_name=None, saving=False):
        self._tell(
            messages.Loaded,
            gpu=None,
            restored=restored,
            reason=reason,
            outline=outline,
            image_name=image_name,
            saving=saving,
            ranks=1,
            dtype="float32",
            vocabulary=512,
            max_length=2048,
            max_requests=self._arguments.size("max-num-seqs") or 16,
            pid=os.getpid(),
        )

    def _tell(self, kind, **fields):
        with client.connect(self._store.root) as agent:
            agent.ask(kind(**_sender(), **fields), Done)


def answer_migrations(listener: socket.socket):
    """Serve the rank's own socket. With no KV cache, it is only ever examined or told to settle."""
    while True:
        connection, _ = listener.accept()
        with contextlib.suppress(OSError), connection, unix.receive_frame(connection) as (data, _):
            is_examined = isinstance(migration.decode(data, rank_messages.RankRequest), rank_messages.Examine)
            kv_buffer.send(connection, rank_messages.Examined(1, {}, {}, 1) if is_examined else rank_messages.Nothing())


def _sender():
    return {"replica": os.environ[messages.REPLICA_VARIABLE], "role": messages.TARGET, "part": PART}


def _word(data):
    return data.rstrip(b"\0").decode()
