"""Reading and writing CRIU's image files.

A file is two magic numbers and then protobuf messages, each after its length. Only the fields that snapserve uses
are declared here, and protobuf keeps the others as they are. CRIU's own Python package is not on PyPI.
"""

import functools
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MAGIC_SIZE, _LENGTH = 8, struct.Struct("<I")
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"number": _Field.TYPE_UINT64, "bytes": _Field.TYPE_BYTES}
# For each message, its fields by their numbers in CRIU's images/*.proto. A star marks a repeated field.
_SCHEMA = {
    "Memory": {14: "areas *Area"},
    "Area": {
        1: "start number",
        2: "end number",
        3: "offset number",
        4: "file number",
        5: "protection number",
        6: "flags number",
        7: "status number",
        9: "advice number",
        10: "open_flags number",
    },
    "PagesHead": {1: "pages_id number"},
    "PageRun": {1: "address number", 2: "short_count number", 4: "flags number", 5: "count number"},
    "File": {1: "kind number", 2: "id number", 3: "regular Regular", 4: "inet Inet", 16: "unix Unix"},
    "Regular": {1: "id number", 2: "flags number", 3: "position number", 5: "owner Owner", 6: "path bytes"},
    "Owner": {1: "uid number", 2: "euid number", 3: "signal number", 4: "pid_type number", 5: "pid number"},
    "Inet": {
        3: "family number",
        4: "type number",
        6: "state number",
        7: "port number",
        8: "peer_port number",
        9: "flags number",
    },
    "Unix": {3: "type number", 4: "state number", 5: "flags number", 8: "peer number", 11: "name bytes"},
    "Descriptor": {1: "file number", 3: "kind number"},
    "Core": {3: "task Task"},
    "Task": {8: "limits bytes", 13: "login_uid number", 14: "oom_score number"},
}
REGULAR_FILE, INET_SOCKET, UNIX_SOCKET = 1, 4, 5


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    described = descriptor_pb2.FileDescriptorProto(name="criu.proto", syntax="proto2")
    for name, fields in _SCHEMA.items():
        message = described.message_type.add(name=name)
        for number, text in fields.items():
            field_name, kind = text.replace("*", "").split()
            label = _Field.LABEL_REPEATED if "*" in text else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(described)
    return pool


@functools.cache
def kind(name: str) -> Any:
    """The class of a message."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


def read(path: Path, name: str, head: str | None = None) -> list[Any]:
    """The messages of a file. With `head`, the first one is of that kind."""
    data, at, messages = path.read_bytes(), _MAGIC_SIZE, list[Any]()
    while at < len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        messages.append(kind(head if head and not messages else name).FromString(data[start:at]))
    return messages


def replace(path: Path, messages: Iterable[Any]) -> None:
    with path.open("r+b") as file:
        file.seek(_MAGIC_SIZE)
        for message in messages:
            data = message.SerializeToString()
            file.write(_LENGTH.pack(len(data)) + data)
        file.truncate()
