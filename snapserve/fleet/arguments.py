"""vLLM's arguments: reading the user's, and adding those that make a replica fit."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snapserve.errors import InputError
from snapserve.fleet.conditions import more_memory
from snapserve.units import GIB, MIB, format_size

_SHORT = {"-tp": "tensor-parallel-size", "-pp": "pipeline-parallel-size", "-dp": "data-parallel-size"}
_SHORT |= {"-pcp": "prefill-context-parallel-size", "-cc": "compilation-config", "-n": "nnodes"}
_OF_THE_GATEWAY = "The gateway is the one address; give --host and --port to `snapserve warm`, before the `--`."
_REFUSED = {
    **dict.fromkeys(("host", "port", "uds"), _OF_THE_GATEWAY),
    **dict.fromkeys(("ssl-keyfile", "ssl-certfile"), "The gateway speaks plain HTTP; put a TLS proxy in front of it."),
    **dict.fromkeys(("model", "revision"), "Give the model, as ID or ID@REVISION, to snapserve itself."),
    **dict.fromkeys(("headless", "grpc"), "The gateway needs each replica's HTTP server."),
}
_ONLY_SWITCHED_ON = ("disable-log-stats", "aggregate-engine-logging")
_CPU_MAX_LENGTH = 4096
_CPU_SEQUENCES = 4
_CPU_RUNTIME = GIB  # What a CPU engine's processes take beside weights and KV cache.


class Arguments:
    """The words after `--`, with those of a `--config` file behind them."""

    def __init__(self, words: Sequence[str], folder: Path = Path()) -> None:
        self._folder = folder
        self._groups: list[tuple[str, list[str]]] = []
        for word in words:
            if re.match(r"--?[A-Za-z]", word):
                flag = word.partition("=")[0]
                self._groups.append((_SHORT.get(flag, flag.lstrip("-").replace("_", "-")), [word]))
            elif self._groups:
                self._groups[-1][1].append(word)
            else:
                raise InputError(f"{word!r} is not a vLLM option. Only vLLM's options go after the `--`.")
        self._values: dict[str, list[str]] = {}
        for name, (flag, *rest) in self._groups:
            self._values[name] = flag.split("=", 1)[1:] + rest
        if config := self.value("config"):
            self._values = _read_config(folder / config) | self._values

    def values(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def value(self, name: str) -> str | None:
        return next(iter(self.values(name)), None)

    def has(self, name: str) -> bool:
        return any(given == name or given == f"no-{name}" or given.startswith(f"{name}.") for given in self._values)

    def count(self, name: str) -> int:
        text = self.value(name) or "1"
        if not text.isdecimal() or not int(text):
            raise InputError(f"--{name} is {text!r}. It must be a whole number above 0.")
        return int(text)

    def size(self, name: str) -> int | None:
        """A number as vLLM reads it: `4k` is 4,000 and `4K` is 4,096. None for `auto` and the like."""
        found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", self.value(name) or "")
        if not found:
            return None
        return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** " kmgt".index(found[2].lower() or " "))

    def without(self, *names: str) -> list[str]:
        return [word for name, group in self._groups if name not in names for word in group]

    def spelt_out(self) -> list[str]:
        """The same without a `--config` file, which other hosts may not have."""
        if not (config := self.value("config")):
            return self.without()
        given = {name for name, _ in self._groups}
        settings = {n: value for n, value in _load_config(self._folder / config).items() if n not in given}
        return words_for(settings) + self.without("config")

    def meaning(self, *ignored: str) -> dict[str, list[str]]:
        """Each option's values, however it was spelt or given."""
        return {name: values for name, values in self._values.items() if name not in (*ignored, "config")}

    @property
    def ranks(self) -> int:
        sizes = [self.count(f"{kind}-parallel-size") for kind in ("tensor", "pipeline", "prefill-context")]
        return sizes[0] * sizes[1] * sizes[2]

    @property
    def migration_obstacle(self) -> str | None:
        if self.has("worker-cls") or self.count("api-server-count") > 1:
            return f"vLLM's --{'worker-cls' if self.has('worker-cls') else 'api-server-count'} is given"
        return None

    def check(self) -> None:
        for name, advice in _REFUSED.items():
            if name in self._values:
                raise InputError(f"vLLM's --{name} cannot be used here. {advice}")
        if self.value("load-format") not in (None, "snapserve"):
            raise InputError("vLLM's --load-format cannot be changed here, because replicas load from the image.")
        if self.count("data-parallel-size") > 1 or self.count("nnodes") > 1:
            raise InputError("A replica is one engine on one host. Use --replicas in place of data parallelism.")


def _load_config(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"vLLM's --config file {path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"vLLM's --config file {path} must map option names to values.")
    return {str(name).replace("_", "-"): value for name, value in settings.items() if value is not None}


def _read_config(path: Path) -> dict[str, list[str]]:
    settings = _load_config(path)
    return {name: list(map(str, value if isinstance(value, list) else [value])) for name, value in settings.items()}


def words_for(settings: Mapping[str, Any]) -> list[str]:
    """vLLM's options for settings as its Python classes take them."""

    def text(value: object) -> str:
        return json.dumps(value) if isinstance(value, dict | list) else str(value)

    words = []
    for name, value in ((name.replace("_", "-"), value) for name, value in settings.items() if value is not None):
        if isinstance(value, bool):
            words += [f"--{name}"] if value else [f"--no-{name}"] * (name not in _ONLY_SWITCHED_ON)
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(text, value)] if value else []
        else:
            words.append(f"--{name}={text(value)}")
    return words


def with_defaults(given: Arguments, defaults: Mapping[str, object]) -> list[str]:
    """Words for the defaults that the user has not set."""
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in defaults.items() if not given.has(name)
    ]


def fit_cpu(
    given: Arguments, config: Mapping[str, Any], elements: int, memory: int, replicas: int
) -> dict[str, object]:
    """Settings with which `replicas` engines fit a host that has `memory` bytes free. `elements` counts the weights."""
    config = config.get("text_config") or config

    def number(*names: str, otherwise: int) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), otherwise)

    # float32 is the one type that every CPU computes quickly.
    dtype = given.value("dtype") or ("float32" if 8 * elements < memory else "bfloat16")
    width = 4 if dtype in ("float32", "float") else 2
    longest = min(number("max_position_embeddings", "n_positions", otherwise=2048), _CPU_MAX_LENGTH)
    heads = number("num_attention_heads", "n_head", "n_heads", otherwise=32)
    head_size = number("head_dim", otherwise=number("hidden_size", "n_embd", "dim", otherwise=4096) // heads)
    layers = number("num_hidden_layers", "n_layer", "n_layers", otherwise=32)
    token = 2 * layers * number("num_key_value_heads", "n_kv_heads", otherwise=heads) * head_size * width
    least = max(token * ((given.size("max-model-len") or longest) + 128), 16 * MIB)
    engines = max(replicas, 1) * given.ranks
    room = (memory - width * elements) // engines - _CPU_RUNTIME
    if room < (given.size("kv-cache-memory-bytes") or least):
        raise InputError(
            f"This host has {format_size(memory)} free, too little for {format_size(width * elements)} of weights and "
            f"{engines} engines. {more_memory()} A lower --max-model-len, after the `--`, takes less too."
        )
    return {
        "dtype": dtype,
        "enforce-eager": True,
        "max-model-len": longest,
        "block-size": 32,
        "kv-cache-memory-bytes": max(least, min(_CPU_SEQUENCES * least, room // 2)),
        "distributed-executor-backend": "uni" if given.ranks == 1 else "mp",
    }
