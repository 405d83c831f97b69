"""Reading, setting and deleting the place in a module that an inventory's path names."""

import json
import re
from typing import Any, NamedTuple

import torch

_STEP = re.compile(r'\.?([^.\[]+)|\[(-?\d+|true|false|"(?:[^"\\]|\\.)*")\]')
_ABSENT = object()


class _Step(NamedTuple):
    key: Any
    is_item: bool


def _steps(path: str) -> list[_Step]:
    return [_Step(name, False) if name else _Step(json.loads(item), True) for name, item in _STEP.findall(path)]


def depth(path: str) -> int:
    return len(_STEP.findall(path))


def _follow(value: Any, steps: list[_Step]) -> Any:
    for key, is_item in steps:
        try:
            value = value[key] if is_item else getattr(value, key)
        except (AttributeError, LookupError, TypeError):
            return _ABSENT
    return value


def get(root: torch.nn.Module, path: str) -> Any:
    """None if there is no such place."""
    value = _follow(root, _steps(path))
    return None if value is _ABSENT else value


def has_parent(root: torch.nn.Module, path: str) -> bool:
    parent = _follow(root, _steps(path)[:-1])
    return parent is not _ABSENT and parent is not None


def put(root: torch.nn.Module, path: str, value: Any, role: str = "attribute") -> bool:
    """False if the place's parent does not exist or takes no such child."""
    try:
        _put(root, _steps(path), value, role)
    except (AttributeError, LookupError, TypeError):
        return False
    return True


def _put(root: torch.nn.Module, steps: list[_Step], value: Any, role: str) -> None:
    parent, (key, is_item) = _follow(root, steps[:-1]), steps[-1]
    if isinstance(parent, tuple):
        items = [value if number == key else item for number, item in enumerate(parent)]
        _put(root, steps[:-1], getattr(parent, "_make", tuple)(items), "attribute")
    elif is_item:
        parent[key] = value
    elif isinstance(parent, torch.nn.Module):
        _put_in_module(parent, key, value, role)
    else:
        object.__setattr__(parent, key, value)


def _put_in_module(module: torch.nn.Module, name: str, value: Any, role: str) -> None:
    home: dict[str, Any] = {"parameter": module._parameters, "attribute": vars(module)}.get(role, module._buffers)
    for other in (module._parameters, module._buffers, vars(module)):
        if other is not home:
            other.pop(name, None)
    home[name] = value
    if role == "transient":
        module._non_persistent_buffers_set.add(name)
    else:
        module._non_persistent_buffers_set.discard(name)


def delete(root: torch.nn.Module, path: str) -> None:
    *above, (key, is_item) = _steps(path)
    parent = _follow(root, above)
    if is_item:
        homes = [parent] if isinstance(parent, dict) else []
    elif isinstance(parent, torch.nn.Module):
        homes = [parent._parameters, parent._buffers, vars(parent)]
    else:
        homes = [vars(parent)] if isinstance(getattr(parent, "__dict__", None), dict) else []
    for home in homes:
        home.pop(key, None)
