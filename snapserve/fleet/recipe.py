"""How a deployment's engines are started, and what earlier starts of the same kind have taught."""

import importlib.metadata
import json
import math
import os
from pathlib import Path

import msgspec

from snapserve.errors import InputError
from snapserve.fleet import gpus
from snapserve.fleet.arenas import ArenaKey
from snapserve.fleet.arguments import Arguments, fit_cpu, with_defaults
from snapserve.fleet.ledger import Need, Placement
from snapserve.fleet.messages import REPLICA_VARIABLE, TARGET, Warm
from snapserve.memory.host import available_memory
from snapserve.snapshot import engine, memos
from snapserve.snapshot.export import main_part
from snapserve.snapshot.image import Image

# Ranks talk over loopback, and nothing is reported to anyone, unless the user's environment says otherwise.
_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONUNBUFFERED": "1",
}


class Use(msgspec.Struct, frozen=True):
    """One part that an engine of this recipe loads, and on which of its GPUs."""

    role: str
    part: str
    image_name: str
    gpu: int | None


class Recipe:
    def __init__(self, request: Warm, source: Image, view: Path) -> None:
        self.request, self._source, self._view = request, source, view
        self.arguments = Arguments(request.arguments, Path(request.folder))
        self.arguments.check()
        self.served_names = self.arguments.values("served-model-name") or [request.name]
        self._part = main_part(source)
        self._cpu_settings = {} if request.gpus else self._fit_cpu()
        # The key is known only inside an engine. This is what the agent can know of it beforehand.
        variables = {name: value for name, value in request.environment.items() if name.startswith("VLLM_")}
        words = self.arguments.without("served-model-name", "kv-cache-memory-bytes", "gpu-memory-utilization")
        known = [source.id, words, variables, bool(request.gpus), importlib.metadata.version("vllm"), request.python]
        self._question = "recipe " + json.dumps(known, sort_keys=True)

    def _fit_cpu(self) -> dict[str, object]:
        path = next(path for name in ("config.json", "params.json") if (path := self._view / name).exists())
        try:
            config = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        except ValueError as error:
            raise InputError(f"The model's {path.name} is not valid JSON: {error}. Correct it.") from None
        elements = sum(math.prod(tensor.shape) for tensor in self._part.tensors)
        return fit_cpu(self.arguments, config, elements, available_memory(), self.request.replicas or 1)

    def need(self, replicas: int, maps_weights: bool) -> Need:
        ranks, kv_size = self.arguments.ranks, self.arguments.size("kv-cache-memory-bytes")
        return Need(
            self.request.name, ranks, self._part.size // ranks, self.request.share_gpu, replicas, maps_weights, kv_size
        )

    def command(self, placement: Placement | None, socket: Path) -> list[str]:
        defaults: dict[str, object] = {"served-model-name": self.request.name, **self._cpu_settings}
        defaults["disable-access-log-for-endpoints"] = "/health"
        if placement and placement.kv_size:
            # With a fixed KV size, the utilisation only feeds vLLM's check for free memory at start.
            total = min(total for _, total in gpus.memory(list(placement.gpus)).values())
            defaults |= {
                "kv-cache-memory-bytes": placement.kv_size,
                "gpu-memory-utilization": f"{placement.kv_size / total:.6f}",
            }
        return [
            *(self.request.python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(self._view)),
            *self.arguments.without("load-format"),
            *with_defaults(self.arguments, defaults),
            *("--load-format=snapserve", f"--uds={socket}"),
        ]

    def environment(self, replica: str, placement: Placement | None, replicas: int) -> dict[str, str]:
        defaults = _DEFAULTS | {"VLLM_ENGINE_READY_TIMEOUT_S": str(math.ceil(self.request.timeout))}
        if placement is None:
            # Left to itself, every engine would bind its threads to the same cores.
            threads = max(len(os.sched_getaffinity(0)) // (max(replicas, 1) * self.arguments.ranks), 1)
            defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
            # Otherwise vLLM gives even a single CPU rank one more process, which imports everything again.
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        environment = defaults | self.request.environment
        environment |= {REPLICA_VARIABLE: replica, "SNAPSERVE_HOME": str(self._source.store.root)}
        if placement:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
        if "VLLM_PLUGINS" in environment:
            environment["VLLM_PLUGINS"] += ",snapserve"
        return environment

    def learn(self, uses: list[Use]) -> None:
        memos.remember(self._source.store, self._question, self._source.id, uses)

    def expected_arenas(self, placement: Placement | None) -> dict[tuple[str, str], ArenaKey]:
        """By role and part, the arenas that an engine will probably ask for. Empty if it will probably miss."""
        store, arenas = self._source.store, {}
        memo = memos.recall(store, self._question)
        for use in msgspec.json.decode(memo.details, type=list[Use]) if memo else []:
            record = store.lookup(use.image_name)
            image = engine.open_named(store, use.image_name) if record and not record.refused else None
            if image is None:
                return {}
            with image:
                if not image.manifest.part(use.part) or (use.role == TARGET and not image.header.canary):
                    return {}
            gpu = placement.gpus[use.gpu] if placement and use.gpu is not None else None
            arenas[use.role, use.part] = ArenaKey(image.id, use.part, gpu)
        return arenas
