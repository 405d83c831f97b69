"""Everything a module holds, by path. `state_dict` is not the model: this also finds what it leaves out."""

import enum
import json
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
from blake3 import blake3

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_SCALARS = (type(None), bool, int, float, str, bytes)
_NOT_STATE = (type, types.ModuleType, types.MethodType, logging.Logger)
_DEEPEST = 8
_LONGEST_TEXT = 2000


def _nothing(value: object) -> bool:
    return False


class Inventory:
    """A path is written as in Python: `layers.0.cache[1]["key"].scale`."""

    def __init__(self, root: torch.nn.Module, is_opaque: Callable[[object], bool] = _nothing) -> None:
        """Of an opaque object, only the class is recorded."""
        self.tensors: dict[str, torch.Tensor] = {}
        self.roles: dict[str, str] = {}
        self.attributes: dict[str, str] = {}
        """A literal for a plain value, and a description in angle brackets for anything else."""
        self._is_opaque = is_opaque
        self._seen: set[int] = set()
        self._cut_short: dict[int, int] = {}
        """The depth at which an object was seen, if some of what it holds lay too deep from there."""
        self._cuts = 0
        homes: dict[int, str] = {}
        for path, module in root.named_modules(remove_duplicate=False):
            home = homes.setdefault(id(module), path)
            hooks = len(module._forward_pre_hooks) + len(module._forward_hooks)
            kind = type(module).__name__ + f" with {hooks} hooks" * bool(hooks)
            self.attributes[path] = f"<{kind}>" if home == path else f"<same as {home}>"
            self._visit_module(f"{path}." if path else "", module, is_alias=home != path)

    def _visit_module(self, prefix: str, module: torch.nn.Module, is_alias: bool) -> None:
        slots: dict[str, tuple[object, str]] = {
            name: (value, "parameter") for name, value in module._parameters.items()
        }
        for name, value in module._buffers.items():
            slots[name] = value, "transient" if name in module._non_persistent_buffers_set else "buffer"
        if not is_alias:
            slots |= {
                name: (value, "attribute") for name, value in vars(module).items() if name not in _OF_EVERY_MODULE
            }
        # Sorted, because the order in which attributes were set says nothing about the model.
        for name in sorted(slots):
            self._visit(prefix + name, *slots[name], depth=0)

    def _visit(self, path: str, value: Any, role: str = "attribute", *, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[path], self.roles[path] = value, role
            self.attributes[path] = f"<{type(value).__name__} {value.dtype} {list(value.shape)}>"
            flags = {f"{path}.{name}": _literal(flag) for name, flag in vars(value).items()}
            self.attributes |= {flag: text for flag, text in flags.items() if text is not None}
        elif (text := _literal(value)) is not None:
            long = len(text) > _LONGEST_TEXT
            self.attributes[path] = f"<{type(value).__name__} {blake3(text.encode()).hexdigest(16)}>" if long else text
        else:
            self.attributes[path] = _description(value)
            if not self._is_opaque(value):
                self._visit_children(path, value, depth)

    def _visit_children(self, path: str, value: Any, depth: int) -> None:
        key = id(value)
        if key in self._seen and depth >= self._cut_short.get(key, -1):
            self._cuts += key in self._cut_short
            return
        children = _children(value)
        if depth == _DEEPEST:
            self._cuts += bool(children)
            return
        self._seen.add(key)
        self._cut_short.pop(key, None)
        cuts_before = self._cuts
        for step, child in children:
            self._visit(path + step, child, depth=depth + 1)
        # A shared container is listed under each path, so that restoring one path never hides another.
        if isinstance(value, list | tuple | dict):
            self._seen.remove(key)
        elif self._cuts > cuts_before:
            self._cut_short[key] = depth


def _literal(value: Any, depth: int = 0) -> str | None:
    if type(value) in _SCALARS or isinstance(value, torch.dtype):
        return repr(value)
    if type(value) not in (list, tuple, torch.Size, set, frozenset, dict) or depth > _DEEPEST:
        return None
    items = []
    for item in value:
        members = (item, value[item]) if isinstance(value, dict) else (item,)
        texts = [None if isinstance(member, torch.dtype) else _literal(member, depth + 1) for member in members]
        if None in texts:
            return None
        items.append(": ".join(map(str, texts)))
    # Built from the items' texts, because `repr` orders a set, at any depth, differently in each process.
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(items)) + "}" if value else "set()"
    if isinstance(value, dict):
        return "{" + ", ".join(items) + "}"
    return f"[{', '.join(items)}]" if isinstance(value, list) else f"({', '.join(items)}{',' * (len(items) == 1)})"


def _description(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"<{type(value).__name__} of {len(value)}>"
    if isinstance(value, enum.Enum):
        return f"<{type(value).__name__}.{value.name}>"
    if isinstance(value, torch.device):
        return f"<device {value.type}>"
    if isinstance(value, type | types.FunctionType):
        return f"<{value.__qualname__}>"
    return f"<{type(value).__name__}>"


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return [(f"[{number}]", item) for number, item in enumerate(value)]
    if isinstance(value, dict):
        steps = [(json.dumps(key if isinstance(key, str | int) else repr(key)), item) for key, item in value.items()]
        return sorted(((f"[{key}]", item) for key, item in steps), key=lambda child: child[0])
    if isinstance(value, types.FunctionType):
        cells = [(number, _contents(cell)) for number, cell in enumerate(value.__closure__ or ())]
        return [(f".__closure__[{n}].cell_contents", item) for n, item in cells if isinstance(item, torch.Tensor)]
    if isinstance(value, (torch.nn.Module, enum.Enum, *_NOT_STATE)):
        return []
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    members = {name: getattr(value, name) for name in slots if hasattr(value, name)} | dict(
        getattr(value, "__dict__", {})
    )
    return [(f".{name}", members[name]) for name in sorted(members)]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
