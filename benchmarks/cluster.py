"""A model's way to the nodes of a Ray cluster, and a Serve scale-up on an empty node, each beside its peers.

usage: scripts/offline python -m benchmarks.cluster MODEL FOLDER [--runs 3] [--only distribution|scale-up]

The nodes are namespaces on this machine, with shaped links and engines on the CPU. MODEL must be downloaded.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import rays
from benchmarks.network import Host
from snapserve.snapshot.hub import HubModel

_RATE, _NODES, _REPLICAS = "400mbit", 4, 8
_OBJECT_STORE = 1 << 30
_ENGINE = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512, "block_size": 32}
_ENGINE |= {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.1}
_BROADCAST = """
import time, numpy as np
from pathlib import Path
@ray.remote(num_cpus=0)
def size(data):
    return len(data)
on_each = [size.options(resources={f"node:{ip}": 0.1}) for ip in sys.argv[2:]]
ray.get([task.remote([]) for task in on_each])
held = ray.put(np.concatenate([np.fromfile(path, np.uint8) for path in Path(sys.argv[1]).iterdir()]))
started = time.perf_counter()
ray.get([task.remote(held) for task in on_each])
print(time.perf_counter() - started)
"""
_DOWNLOAD = """
import shutil, sys, urllib.request
for name in sys.argv[2:]:
    shutil.copyfileobj(urllib.request.urlopen(f"http://{sys.argv[1]}:8080/{name}"), open(f"/mnt/{name}", "wb"), 1 << 20)
"""
_SERVE = """
import importlib
from ray import serve
from ray.serve.llm import LLMConfig
build = importlib.import_module(sys.argv[1]).build_openai_app
scaling = {"min_replicas": 0, "initial_replicas": 1, "max_replicas": 1, "target_ongoing_requests": 8}
scaling |= {"upscale_delay_s": 0, "downscale_delay_s": 5, "metrics_interval_s": 0.5, "look_back_period_s": 2}
config = LLMConfig(
    model_loading_config={"model_id": "m", "model_source": sys.argv[2]},
    engine_kwargs=json.loads(sys.argv[3]),
    accelerator_config={"kind": "cpu"},
    deployment_config={"autoscaling_config": scaling},
)
ingress = {"num_replicas": 1, "ray_actor_options": {"num_cpus": 0, "resources": {"node:192.0.2.1": 0.1}}}
serve.start(proxy_location="HeadOnly")
serve.run(build({"llm_configs": [config], "ingress_deployment_config": ingress}))
"""
# It is placed once the replica has gone, and keeps the next one off that node.
_OCCUPY = """
group = ray.util.placement_group([{"CPU": 4, f"node:{sys.argv[1]}": 0.1}], lifetime="detached")
ray.get(group.ready())
"""
Figures = dict[str, float]


def _run(host: Host, *words: object) -> str:
    """Returns its progress."""
    command = host.snapserve(*words)
    said = command.communicate()[1]
    if command.returncode:
        raise RuntimeError(said)
    return said


@contextlib.contextmanager
def _cluster(folder: Path, nodes: int) -> Iterator[rays.Cluster]:
    with (
        tempfile.TemporaryDirectory(dir=folder) as own,
        rays.cluster(Path(own), nodes + 1, _RATE, _OBJECT_STORE) as ray,
    ):
        for host in ray.hosts:  # Or on these links Ray asks again for what is on its way.
            host.environment["RAY_object_manager_pull_timeout_ms"] = "600000"
        ray.join(ray.head, cpus=0)
        yield ray


def distribution(model: Path, folder: Path) -> Figures:
    names, figures = [path.name for path in model.iterdir()], {}
    size = sum((model / name).stat().st_size for name in names)
    with _cluster(folder, _NODES) as ray:
        head, *nodes = ray.hosts
        ray.join(*nodes)

        def note(way: str, work: Callable[[], float]) -> None:
            before = head.traffic()[1]
            figures[f"{way}, s"] = work()
            figures[f"{way}, copies sent"] = (head.traffic()[1] - before) / size

        def download(hosts: list[Host]) -> float:
            started = time.perf_counter()
            for each in [host.start(sys.executable, "-S", "-c", _DOWNLOAD, head.ips[0], *names) for host in hosts]:
                if each.wait():
                    raise RuntimeError("A download failed.")
            return time.perf_counter() - started

        def warm() -> float:
            words = [
                f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in _ENGINE.items()
            ]
            started = time.perf_counter()
            said = _run(head, "warm", model, "--name", "m", "--replicas", _REPLICAS, "--ray", "auto", "--", *words)
            figures["warm, until all serve, s"] = time.perf_counter() - started
            (count, first), (_, second) = re.findall(r"is on (\d+) more nodes? after ([\d.]+) s", said)
            if int(count) != _NODES:
                raise RuntimeError(said)
            figures["warm, its engine image, s"] = float(second)
            return float(first)

        files = [sys.executable, "-u", "-m", "http.server", "-d", model, "-b", head.ips[0], 8080]
        head.start(*files, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout.readline()
        note("one copy", lambda: download(nodes[:1]))
        note("each for itself", lambda: download(nodes))
        note("Ray's object store", lambda: ray.python(_BROADCAST, model, *(node.ips[0] for node in nodes)))
        note("warm", warm)
    return figures


def scale_ups(model: Path, folder: Path, package: str, runs: int) -> list[float]:
    """From a new node's start until the first token, with the request waiting."""
    body = json.dumps({"model": "m", "prompt": "Hello", "max_tokens": 1}).encode()
    asked = urllib.request.Request("http://127.0.0.1:8000/v1/completions", body, {"Content-Type": "application/json"})
    found = []
    with _cluster(folder, runs + 1) as ray, ray.head.entered():
        ray.join(ray.hosts[1])
        ray.python(_SERVE, package, model, json.dumps(_ENGINE))
        for old, new in zip(ray.hosts[1:], ray.hosts[2:], strict=False):
            ray.python(_OCCUPY, old.ips[0])
            # Stock Serve reads the model from a disk that it shares, and so pays nothing for it. Ours cannot.
            if package == "snapserve_ray" and new.start("mount", "-t", "tmpfs", "none", model).wait():
                raise RuntimeError("The model cannot be hidden.")
            started = time.perf_counter()
            ray.join(new)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked, timeout=900) as answer:
                json.load(answer)["choices"]
            found.append(time.perf_counter() - started)
    return found


def _print(name: str, values: list[float]) -> None:
    print(f"{name}: {statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=["distribution", "scale-up"])
    given = parser.parse_args()
    model = Path(given.model) if Path(given.model).exists() else HubModel(given.model).download()
    if given.only != "scale-up":
        runs = [distribution(model, given.folder) for _ in range(given.runs)]
        for name in runs[0]:
            _print(name, [run[name] for run in runs])
    for package in ("snapserve_ray", "ray.serve.llm") * (given.only != "distribution"):
        _print(f"scale-up with {package}, s", scale_ups(model, given.folder, package, given.runs))


if __name__ == "__main__":
    main()
