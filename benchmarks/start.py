"""The time to a new replica's first token: snapserve beside vLLM's own ways, with the same engine settings.

usage: python -m benchmarks.start MODEL FOLDER [--only STEP ...] [--plot FILE] [-- VLLM ARGUMENTS]

FOLDER keeps the stores, the caches and results.json, so that the steps can be run a few at a time, in their order.
`sleep_levels` includes `build`. docs/benchmarks.md gives the method.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import servers
from benchmarks.servers import NAME, first_token, post, snapserve
from snapserve.fleet import channel, client, gpus, messages

ROUNDS = 5
TOKENS = 256
FIXED_KV = ["--kv-cache-memory-bytes=3G", "--gpu-memory-utilization=0.2"]
STARTS = {
    "vLLM, first start": "first",
    "vLLM, warm caches": "warm",
    "vllm preload": "preload",
    "vLLM sleep level 2, with reload": "level 2",
    "vLLM sleep level 1": "level 1",
    "snapserve warm, image only": "warm, image only",
    "snapserve warm": "warm, image",
    "snapserve scale, no standby": "scale",
    "snapserve standby, checkpointed": "checkpoint",
    "snapserve standby, context kept": "context",
    "snapserve, 0 to 8 on one GPU": "eight",
}


class Run:
    def __init__(self, model: str, folder: Path, arguments: list[str]) -> None:
        self.model, self.folder, self.arguments = model, folder, [*arguments, f"--served-model-name={NAME}"]
        self.home, self._file = folder / "store", folder / "results.json"
        folder.mkdir(parents=True, exist_ok=True)
        self.results: dict[str, Any] = json.loads(self._file.read_text()) if self._file.exists() else {}
        variables = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        self.caches = {name: str(folder / "vllm" / name) for name in variables}
        # vLLM's quickest restart: it keeps its memory plan, and forks its engine instead of importing itself again.
        self.caches |= {"VLLM_ENABLE_STARTUP_PLAN": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}

    def note(self, name: str, value: object) -> None:
        print(f"{name}: {value}", flush=True)
        self.results.setdefault(name, []).append(value)
        self._file.write_text(json.dumps(self.results, indent=2))

    def note_first_token(self, name: str, started: float, url: str) -> None:
        token = first_token(url)
        self.note(name, time.perf_counter() - started)
        if token != self.results.setdefault("token", token):
            raise RuntimeError(f"{name} gave another token than the starts before it")

    def note_decoding(self, name: str, url: str, unix_socket: str | None = None) -> None:
        for streams in (1, 64):
            servers.seconds_per_token(url, streams, 16, unix_socket)
            for _ in range(3):
                self.note(f"{name}, {streams}", servers.seconds_per_token(url, streams, TOKENS, unix_socket))

    @contextlib.contextmanager
    def plain(self, name: str | None, *arguments: str, **environment: str) -> Iterator[str]:
        started = time.perf_counter()
        with servers.plain_vllm(self.model, [*self.arguments, *arguments], self.caches | environment) as url:
            if name:
                self.note_first_token(name, started, url)
            yield url

    @contextlib.contextmanager
    def deployment(self, home: Path, *options: object) -> Iterator[dict[str, Any]]:
        words = ["warm", "model", "--port=0", "--json", *options, "--", *self.arguments]
        try:
            yield json.loads(snapserve(*words, home=home))
        finally:
            snapserve("stop", home=home)


def scale(home: Path, replicas: int) -> messages.Report:
    """The request that `snapserve scale` sends, without the 0.1 s that its Python takes to start."""
    with client.connect_or_start(home) as connection:
        return connection.ask(messages.Scale(None, replicas, 1800), messages.Report)


def plain_starts(run: Run) -> None:
    shutil.rmtree(run.folder / "vllm", ignore_errors=True)
    with run.plain("first"):
        pass
    with run.plain("warm") as url:
        run.note_decoding("plain vLLM", url)


def preload(run: Run) -> None:
    port = servers.free_port()
    strict = json.dumps({"fallback": False})
    words = ["preload", "--model", run.model, *run.arguments, "--weight-cache-health-host=127.0.0.1"]
    with (
        servers.vllm([*words, f"--weight-cache-health-port={port}"], f"http://127.0.0.1:{port}/health", run.caches),
        run.plain("preload", "--load-format=ipc_cache", f"--model-loader-extra-config={strict}"),
    ):
        pass


def sleep_levels(run: Run) -> None:
    """snapserve builds its image while this engine starts, because neither is timed."""
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build, run)
        with run.plain(None, "--enable-sleep-mode", *FIXED_KV, VLLM_SERVER_DEV_MODE="1") as url:
            root = url.removesuffix("/v1")
            first_token(url)
            building.result()
            for level in (1, 1, 1, 2, 2):
                post(f"{root}/sleep?level={level}")
                started = time.perf_counter()
                if level == 2:
                    post(f"{root}/wake_up?tags=weights")
                    post(f"{root}/collective_rpc", {"method": "reload_weights"})
                post(f"{root}/wake_up")
                run.note_first_token(f"level {level}", started, url)


def build(run: Run) -> None:
    snapserve("snapshot", run.model, "--name=model", "--engine", "--", *run.arguments, *FIXED_KV, home=run.home)


def without_standby(run: Run) -> None:
    """`warm` starts from no process at all. `scale` finds the agent running, and vLLM imported."""
    for has in ("image", "image only"):
        if has == "image only":
            shutil.rmtree(run.home / "views")
        started = time.perf_counter()
        with run.deployment(run.home, "--replicas=1") as report:
            run.note_first_token(f"warm, {has}", started, report["url"])
            run.note("phases", report["replicas"][0]["phases"])
            if has == "image":
                scale(run.home, 0)
                started = time.perf_counter()
                (replica,) = scale(run.home, 1).replicas
                run.note_first_token("scale", started, report["url"])
                run.note("phases", replica.phases)


def standbys(run: Run) -> None:
    with run.deployment(run.home, "--replicas=0", "--standby=1") as report:
        for depth in ("checkpoint", "context")[not gpus.usable_gpus() :]:
            # With no standby asked for, none is started while this one serves.
            options = ["--replicas=1", "--standby=0", "--max-replicas=1", "--max-queue=999", f"--standby-depth={depth}"]
            snapserve("warm", *options, "--", *run.arguments, home=run.home)
            for _ in range(ROUNDS):
                if [standby.depth for standby in scale(run.home, 0).standbys] != [depth]:
                    raise RuntimeError(f"there is no standby of depth {depth}")
                run.note(f"GPU memory in use, {depth}", _gpu_memory_used())
                started = time.perf_counter()
                (replica,) = scale(run.home, 1).replicas
                run.note_first_token(depth, started, report["url"])
            run.note("phases", replica.phases)
        run.note_decoding("through the gateway", report["url"])
        sockets = (str(each.laddr) for each in psutil.Process(replica.pid).net_connections("unix"))
        run.note_decoding("the replica itself", "http://replica/v1", next(p for p in sockets if p.endswith("/http")))


def _gpu_memory_used() -> int:
    return sum(total - free for free, total in gpus.memory(found).values()) if (found := gpus.usable_gpus()) else 0


def eight(run: Run) -> None:
    with run.deployment(run.home, "--replicas=8", "--standby=0", "--share-gpu") as report:
        snapserve("warm", "--share-gpu", "--max-replicas=8", "--", *run.arguments, home=run.home)
        for _ in range(3):
            if len(scale(run.home, 0).standbys) != 8:
                raise RuntimeError("there are not eight standbys")
            started = time.perf_counter()
            scale(run.home, 8)
            # Idle replicas take turns, so each gets one.
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(first_token, [report["url"]] * 8))
            run.note("eight", time.perf_counter() - started)
        run.note("GPU memory in use, eight", _gpu_memory_used())
        scale(run.home, 0)
        agent, *engines = _processes(run.home)
        sizes = [sum(process.memory_full_info().pss for process in group) for group in ([agent], engines)]
        run.note("host memory of the agent, and of 8 standbys", sizes)


def _processes(home: Path) -> list[psutil.Process]:
    with client.connect_or_start(home) as connection:
        agent = psutil.Process(channel.peer(connection.socket)[0])
    return [agent, *agent.children(recursive=True)]


def report(results: dict[str, Any], plot: Path | None) -> None:
    rows = {label: results[name] for label, name in STARTS.items() if name in results}
    print(f"\n{results['hardware']}\n\n| To the first token | Seconds | Runs |\n|---|---|---|")
    for label, runs in rows.items():
        print(f"| {label} | {statistics.median(runs):.2f} ({min(runs):.2f} to {max(runs):.2f}) | {len(runs)} |")
    print("\n| Milliseconds a token | 1 stream | 64 streams |\n|---|---|---|")
    for name in ("plain vLLM", "the replica itself", "through the gateway"):
        if f"{name}, 64" in results:
            print(f"| {name} |", *(f"{1000 * statistics.median(results[f'{name}, {n}']):.3f} |" for n in (1, 64)))
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((8, 0.35 * len(rows) + 1), layout="constrained")
        axes, colours = figure.subplots(), ["tab:blue" if "snapserve" in label else "tab:gray" for label in rows]
        axes.bar_label(axes.barh(list(rows), list(map(statistics.median, rows.values())), color=colours), fmt=" %.2f s")
        axes.set(xscale="log", xlabel=f"Seconds to the first token, {results['hardware']}", xmargin=0.2)
        axes.invert_yaxis()
        figure.savefig(plot)


STEPS: dict[str, Callable[[Run], None]] = {
    step.__name__: step for step in (plain_starts, preload, sleep_levels, build, standbys, without_standby, eight)
}


def main() -> None:
    at = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=STEPS, default=[step for step in STEPS if step != "build"])
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args(sys.argv[1:at])
    run = Run(options.model, options.folder.absolute(), sys.argv[at + 1 :])
    run.results.setdefault("hardware", ", ".join([*gpus.models(gpus.usable_gpus()), f"{os.cpu_count()} cores"]))
    for name in options.only:
        STEPS[name](run)
    report(run.results, options.plot)


if __name__ == "__main__":
    main()
