"""The gateway's decisions: who may ask, which model is meant, and which replica answers. No I/O."""

import contextlib
import hashlib
import hmac
import re
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

import msgspec

_FORM_FIELD = re.compile(
    rb'\r\nContent-Disposition: *form-data; *name="?model"?\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]*)\r\n--', re.I
)


class _Body(msgspec.Struct):
    model: str | None = None
    previous_response_id: str | None = None


class Generation(msgspec.Struct):
    request_id: str | None = None
    use_beam_search: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None


class Loaded(Protocol):
    running: int


Candidate = TypeVar("Candidate", bound=Loaded)


def opens(keys: Sequence[str], authorization: str) -> bool:
    """Does this Authorization header carry one of the keys? With no keys, anyone may ask."""
    scheme, _, token = authorization.partition(" ")
    matches = [hmac.compare_digest(_digest(token), _digest(key)) for key in keys]
    return not keys or (scheme.lower() == "bearer" and any(matches))


def bearer(keys: Sequence[str]) -> dict[str, str]:
    return {"Authorization": f"Bearer {keys[0]}"} if keys else {}


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()


def read_body(body: bytes, content_type: str) -> tuple[str | None, bool]:
    """The model that a request names, and whether it continues a response that one replica has stored."""
    if content_type == "multipart/form-data":
        found = _FORM_FIELD.search(body)
        return (found[1].decode(errors="replace") if found else None), False
    try:
        fields = msgspec.json.decode(body, type=_Body)
    except (ValueError, RecursionError):  # The replica words the error, as it would without a gateway.
        return None, False
    return fields.model or None, fields.previous_response_id is not None


def read_generation(route: str, body: bytes) -> Generation | None:
    """None unless this is a request that can outlive its replica."""
    if route in ("/v1/completions", "/v1/chat/completions"):
        with contextlib.suppress(ValueError, RecursionError):
            fields = msgspec.json.decode(body, type=Generation, strict=False)
            # Its id travels in a header.
            if not fields.use_beam_search and re.fullmatch(r"[!-~]{0,256}", fields.request_id or ""):
                return fields
    return None


def by_load(replicas: Sequence[Candidate], turn: int) -> list[Candidate]:
    """The least busy first. Equals take turns."""
    start = turn % max(len(replicas), 1)
    return sorted([*replicas[start:], *replicas[:start]], key=lambda replica: replica.running)


def relabel(page: str, old: str, new: str) -> str:
    """An engine's metrics keep the model name that it was started with."""

    def label(name: str) -> str:
        return 'model_name="{}"'.format(name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))

    return page.replace(label(old), label(new))


def merge_metrics(pages: Iterable[tuple[str, str]]) -> str:
    """One Prometheus page from each replica's, told apart by a `replica` label."""
    families: dict[str, tuple[dict[str, None], list[str]]] = {}
    for replica, page in pages:
        family = ""
        for line in page.splitlines():
            if line.startswith(("# HELP ", "# TYPE ")):
                family = line.split()[2]
                families.setdefault(family, ({}, []))[0][line] = None
            elif found := re.match(r"([A-Za-z_:][\w:]*)(?:\{(.*)\})?( .*)", line):
                labels = f'replica="{replica}"' + (f",{found[2]}" if found[2] else "")
                families.setdefault(family, ({}, []))[1].append(f"{found[1]}{{{labels}}}{found[3]}")
    return "".join(f"{line}\n" for comments, samples in families.values() for line in [*comments, *samples])
