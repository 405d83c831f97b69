"""How a deployment's engines are started, and which other deployments' engines are the same."""

import functools
import importlib.metadata
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from blake3 import blake3

from snapserve.engine import conditions, flashinfer, gpus, option_files, server_options
from snapserve.engine.arguments import Arguments, with_defaults
from snapserve.engine.cpu_settings import fit_cpu
from snapserve.engine.messages import CONTROL_ROUTE, MIGRATION_VARIABLE, REPLICA_VARIABLE
from snapserve.engine.placement import GpuRequest, Placement
from snapserve.engine.spec import RevisionSpec
from snapserve.memory.limits import available_memory
from snapserve.migration.messages import MIGRATION_ROUTE
from snapserve.migration.stream_messages import FEED_ROUTE
from snapserve.snapshot import configs
from snapserve.snapshot.export import main_part
from snapserve.snapshot.image import Image

# Ranks talk over loopback, and nothing is reported to anyone, unless the user's environment says otherwise.
_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_ENABLE_STARTUP_PLAN": "1",
    # The agent enforces the timeout. This is part of every compile cache's key, so it must not vary.
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
}
_CPU_DEFAULTS = {
    # Left to itself, every engine would bind its threads to the same cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Otherwise vLLM gives even a single CPU rank one more process, which imports everything again.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "CUTE_DSL_CACHE_DIR": "cute",
}
INSPECTIONS = "vllm/modelinfos"
"""Among the caches: what vLLM has found out about its model classes."""
_READ_BY_ENGINES = re.compile(
    r"(VLLM|CUDA|NCCL|GLOO|TRITON|FLASHINFER|HF|TRANSFORMERS|OMP|MKL|LD)_|(PY)?TORCH|PYTHON|HOME$"
    f"|{MIGRATION_VARIABLE}"
)
_HOST_VARIABLES = re.compile(r"VLLM_(HOST_IP|PORT|LOGGING_.*|.*_ROOT|NO_USAGE_STATS|CPU_OMP_THREADS_BIND)")
_OPTIONS_UNRELATED_TO_WEIGHTS = ("served-model-name", "kv-cache-memory-bytes", "gpu-memory-utilization")
_UNLOGGED_ROUTES = "disable-access-log-for-endpoints"
_NOT_READ_BY_VLLM = re.compile(r"(?i).*\.(md|pdf|png|jpe?g)|licen[cs]e.*|notice.*|train.*\.json|.*_results\.json")


def digest(*values: object) -> str:
    return blake3(msgspec.json.encode(values, order="sorted")).hexdigest(12)


def cache_folders(environment: Mapping[str, str]) -> list[Path]:
    """Where an engine with this environment keeps what it compiles."""
    named = [Path(environment[name]) for name in _CACHES if os.path.isabs(environment.get(name, ""))]
    return [*named, *flashinfer.folders(environment).values()]


def cache_variables(folder: Path) -> dict[str, str]:
    """The variables that make an engine keep its compile caches in this folder."""
    return {name: str(folder / own) for name, own in _CACHES.items()}


def option_fingerprint(arguments: Arguments) -> dict[str, str]:
    """The options that must be equal in engines that share KV blocks."""
    options = arguments.normalized(*_OPTIONS_UNRELATED_TO_WEIGHTS, "max-num-seqs")
    return {f"--{name}": str(values) for name, values in options.items()}


class EngineConfig:
    def __init__(self, spec: RevisionSpec, source: Image, view: Path) -> None:
        self.spec = spec
        self._source = source
        self._view = view
        self.arguments = Arguments(spec.arguments, Path(spec.folder))
        self.arguments.check()
        self.server_options = server_options.of(spec)
        self.static_adapters = option_files.static_adapters(self.arguments, spec.files)
        self._by_content = option_files.replaced(self.arguments, spec.files)
        self._paths = option_files.unpack_all(source.store, spec.files)
        conditions.enforce(conditions.for_replicas(self.arguments.ranks))
        self.served_names = self.arguments.values("served-model-name") or [spec.name]
        self._part = main_part(source)
        self._cpu_settings = {} if spec.gpus else self._fit_cpu()
        read = {name: value for name, value in self.fork_server_environment().items() if _READ_BY_ENGINES.match(name)}
        self.cards = gpus.models(spec.gpus)
        self.fork_server_key = digest(spec.python, self.cards, read | {"CUDA_VISIBLE_DEVICES": ""})
        self._model_files = self._hash_model_files()
        self.family = digest(
            self.fork_server_key, spec.share_gpu, spec.changes, self._family_options(), self._model_files
        )
        """Engines of one family differ at most in their weights and served names."""
        # The engine image's key is known only inside an engine. This is what any host can know of it beforehand.
        options = self._by_content.normalized(*_OPTIONS_UNRELATED_TO_WEIGHTS)
        variables = {
            n: value for n, value in read.items() if n.startswith("VLLM_") and not _HOST_VARIABLES.fullmatch(n)
        }
        versions = [importlib.metadata.version(name) for name in ("vllm", "torch", "transformers")]
        name = digest(options, variables, self.cards, versions, self._cpu_settings.get("dtype"))
        self.caches = view.with_suffix(".caches") / name
        self.kv_fingerprint = {
            "weights": source.manifest.digest(self._part),
            "model files": digest(self._model_files),
            "vLLM version": versions[0],
            "device": "GPU" if spec.gpus else "CPU",
            "dtype": str(self._cpu_settings.get("dtype")),
            **option_fingerprint(self._by_content),
            **{name: digest(value) for name, value in variables.items()},
        }
        """What engines must have in common for one's KV cache to be right in the other, as far as its config says."""
        self.fingerprint = self.kv_fingerprint | {"changed weights": str(spec.changes), "name": str(self.served_names)}

    def _family_options(self) -> list[object]:
        options = self._by_content.normalized("served-model-name")
        # Only one API server would be told a new name.
        return [options, self.named_paths, self.arguments.count("api-server-count") > 1 and self.served_names]

    @functools.cached_property
    def named_paths(self) -> list[str]:
        """The files and folders of this host that the options may mean, and that are not stored."""
        options = self._by_content.normalized("served-model-name")
        words = {word for values in options.values() for value in values for word in re.split(r'[=" ]', value)}
        return sorted(path for word in words if word and os.path.exists(path := os.path.join(self.spec.folder, word)))

    @property
    def folder(self) -> str:
        """An engine's working folder."""
        return self.spec.folder if os.path.isdir(self.spec.folder) else "/"

    @property
    def workers(self) -> int:
        """The processes that an engine's core starts."""
        return self.arguments.ranks if self.arguments.ranks > 1 else 0

    def settings(self, placement: Placement | None) -> dict[str, str]:
        """Each option that an engine with this placement runs with, except its served names."""
        defaults = {name: [value] for name, value in self._defaults(placement).items() if not self.arguments.has(name)}
        options = defaults | self._by_content.normalized("served-model-name")
        fields = {f"--{name}": " ".join(map(str, values)) for name, values in options.items()}
        return fields | {"model files": digest(self._model_files), "paths": " ".join(self.named_paths)}

    def _hash_model_files(self) -> dict[str, str]:
        manifest = self._source.manifest
        chunks = manifest.chunks(None)
        return {
            file.path: chunks.rows["name"][chunks.blob == blob].tobytes().hex()
            for blob, file in enumerate(manifest.header.files)
            if not _NOT_READ_BY_VLLM.fullmatch(file.path)
        }

    @functools.cached_property
    def no_migration_reason(self) -> str | None:
        """Why its requests stay with the replica that began them."""
        return self.arguments.no_migration_reason if self.spec.migrates else "--no-migration is given"

    @property
    def no_sleep_reason(self) -> str | None:
        """Why its engines cannot be standbys."""
        if self.spec.changes:
            return "its weights differ from their image"
        for option in ("worker-cls", "sleep-mode-backend"):
            if self.arguments.has(option):
                return f"vLLM's --{option} is given"
        if self.arguments.normalized().get("no-enable-sleep-mode") is not None:
            return "vLLM's --no-enable-sleep-mode is given"
        return None

    def _fit_cpu(self) -> dict[str, object]:
        path = next(path for name in ("config.json", "params.json") if (path := self._view / name).exists())
        config = configs.read(path)
        elements = sum(math.prod(tensor.shape) for tensor in self._part.tensors)
        return fit_cpu(self.arguments, config, elements, available_memory(), self.spec.expected_engines)

    def need(self, replicas: int, maps_weights: bool) -> GpuRequest:
        spec = self.spec
        ranks = self.arguments.ranks
        kv_size = self.arguments.size("kv-cache-memory-bytes")
        weights = self._part.size // ranks
        return GpuRequest(spec.name, ranks, weights, spec.share_gpu, replicas, maps_weights, kv_size, str(self.caches))

    def _defaults(self, placement: Placement | None) -> dict[str, object]:
        defaults = self._cpu_settings | {"worker-cls": f"snapserve_vllm.worker.{'Gpu' if placement else 'Cpu'}Worker"}
        if placement and not self.no_sleep_reason:
            defaults |= {"enable-sleep-mode": True, "sleep-mode-backend": "snapserve"}
        if placement and placement.kv_size:
            # With a fixed KV size, the utilisation only feeds vLLM's check for free memory at start.
            total = min(total for _, total in gpus.memory(list(placement.gpus)).values())
            defaults |= {
                "kv-cache-memory-bytes": placement.kv_size,
                "gpu-memory-utilization": f"{placement.kv_size / total:.6f}",
            }
        return defaults

    def command(self, placement: Placement | None, socket: Path, views: Path | None = None) -> list[str]:
        """The arguments of `vllm`. `views` is where the engine finds the store's folder of that name."""
        stored = self._view.parent
        views = views or stored
        paths = {key: str(views / Path(path).relative_to(stored)) for key, path in self._paths.items()}
        unlogged = ",".join(
            [self.arguments.value(_UNLOGGED_ROUTES) or "/health", CONTROL_ROUTE, MIGRATION_ROUTE, FEED_ROUTE]
        )
        return [
            *("serve", str(views / self._view.name)),
            *option_files.replaced(self.arguments, paths).without("load-format", _UNLOGGED_ROUTES),
            f"--{_UNLOGGED_ROUTES}={unlogged}",
            *with_defaults(self.arguments, {"served-model-name": self.spec.name, **self._defaults(placement)}),
            *("--load-format=snapserve", "--middleware=snapserve_vllm.control.ControlMiddleware", f"--uds={socket}"),
        ]

    def fork_server_environment(self) -> dict[str, str]:
        environment = _DEFAULTS | ({} if self.spec.gpus else _CPU_DEFAULTS) | self.spec.environment
        if self.spec.gpus:
            # vLLM reads it as it is imported, and knows fewer ways to name a GPU than CUDA does.
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.spec.gpus)
        elif not self.arguments.has("enforce-eager"):
            # Eager is the default there, and vLLM would still spend seconds on compiling its logprob function.
            environment.setdefault("TORCHDYNAMO_DISABLE", "1")
        if "VLLM_PLUGINS" in environment:
            environment["VLLM_PLUGINS"] += ",snapserve"
        environment[MIGRATION_VARIABLE] = "" if self.no_migration_reason else "1"
        # A replica's one client is the gateway, which decides whose `X-Forwarded` headers to believe.
        environment["FORWARDED_ALLOW_IPS"] = "*"
        return environment | {"SNAPSERVE_HOME": str(self._source.store.root)}

    def environment(self, replica: str, placement: Placement | None, replicas: int) -> dict[str, str]:
        defaults = cache_variables(self.caches)
        if placement is None:
            threads = len(os.sched_getaffinity(0)) // (max(replicas, 1) * self.arguments.ranks)
            defaults["OMP_NUM_THREADS"] = str(max(threads, 1))
        own_gpus = {"CUDA_VISIBLE_DEVICES": ",".join(placement.gpus)} if placement else {}
        return defaults | self.fork_server_environment() | {REPLICA_VARIABLE: replica} | own_gpus
