"""Reading a checkpoint's JSON files as transformers does."""

import json
from pathlib import Path
from typing import Any

from snapserve.errors import InputError

_FLOAT_TAGS = [{"__float__": name} for name in ("Infinity", "-Infinity", "NaN")]


def read(path: Path) -> dict[str, Any]:
    """The object in a JSON file. It may hold `NaN` and `Infinity`, bare or tagged by transformers."""
    try:
        content = json.loads(path.read_bytes(), object_hook=_decode_float_tag)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or download it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Correct it, or download it again.")
    return content


def _decode_float_tag(fields: dict[str, Any]) -> dict[str, Any] | float:
    return float(fields["__float__"]) if fields in _FLOAT_TAGS else fields
