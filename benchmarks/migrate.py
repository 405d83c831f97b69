"""What clients see while their replica is migrated or checkpointed, beside stop-and-copy and recomputing.

usage: python -m benchmarks.migrate MODEL FOLDER [--runs 3] [--case WAY:STREAMS:TOKENS ...] [-- VLLM ARGUMENTS]

The ways are direct, tcp, stop-and-copy, recompute, checkpoint, idle and lone.
FOLDER gets two stores. The second stands for another host, reached over loopback TCP. On a GPU all engines share it,
so give `--kv-cache-memory-bytes`. `--max-model-len` must be 3,000 above the tokens.
The destination is idle until the requests commit.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.handover import LIVE, RECOMPUTE, STOP_AND_COPY
from benchmarks.hosts import Host, decoding, gaps, tokens_after
from benchmarks.servers import NAME, seconds_per_token, send
from snapserve.api import agent_client, migrating
from snapserve.api.commands import Checkpointed, Migrated, WriteCheckpoint
from snapserve.engine import gpus
from snapserve.migration.protocol import MigrationStep
from snapserve.rpc.messages import Event
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store

_CASES = [f"{way}:32:4096" for way in ("direct", "tcp", STOP_AND_COPY, RECOMPUTE, "checkpoint")]
_CASES += ["direct:8:16384", "tcp:8:16384", "idle:32:256", "lone:1:4096"]
_USUAL_TOKENS, _LONE_TOKENS = 32, 1000
_PLAIN = "plain"
Figures = dict[str, float]


class Bench:
    def __init__(self, here: Host, there: Host, node: str) -> None:
        self.here, self.there, self._node = here, there, node
        migrating.peers([node])  # It imports what would stall this client later.
        self._began: dict[str, float] = {}

    def reset(self, name: str = NAME) -> str:
        """Returns the one replica that serves. Sleeping empties the caches, so no earlier run's blocks follow."""
        for host in (self.there, self.here):
            for deployment in host.deployments:
                host.run("scale", deployment, 0)
        self.here.run("scale", name, 1)
        return self.here.serving()

    def act(self, way: str, replica: str) -> Migrated | Checkpointed:
        def note(event: Event) -> None:
            self._began.setdefault(event.text, time.perf_counter())

        self._began = {}
        if way == "checkpoint":
            with agent_client.connect_or_fail(self.here.home) as connection:
                return connection.ask(WriteCheckpoint(replica, way), Checkpointed)
        (self.here.home / "way").write_text(way if way in (STOP_AND_COPY, RECOMPUTE) else LIVE)
        to = self._node if way in ("tcp", STOP_AND_COPY) else None
        return migrating.migrate(self.here.home, replica, to, 600, transport="tcp", on_event=note)

    async def observe(self, way: str, streams: int, context: int) -> Figures:
        replica = self.reset()
        gc.collect()
        gc.freeze()  # A stall in this client would count as a pause.
        async with decoding(self.here.url, streams, context) as times:
            await tokens_after(times, 0, 4)
            await tokens_after(times, calm := time.perf_counter(), _USUAL_TOKENS)
            started = time.perf_counter()
            report = await asyncio.to_thread(self.act, way, replica)
            await tokens_after(times, ended := time.perf_counter(), 4)
            await tokens_after(times, calm_again := time.perf_counter(), _USUAL_TOKENS)
        # From both sides, because a step takes longer as the streams grow.
        usual = statistics.mean(
            statistics.mean(gaps(times, *span)) for span in ((calm, started), (calm_again, time.perf_counter()))
        )
        copying, holding = (
            self._began.get(MigrationStep.COPY.value, started),
            self._began.get(MigrationStep.HOLD.value, ended),
        )
        figures = {
            "usual gap, ms": 1000 * usual,
            "pause, ms": 1000 * (max(gaps(times, started, calm_again)) - usual),
            "over three gaps, ms": 1000 * (max(gaps(times, started, calm_again, 3)) - 3 * usual),
            "longest before the handover, ms": 1000 * (max(gaps(times, started, holding)) - usual),
        }
        if way not in (STOP_AND_COPY, RECOMPUTE):
            figures["copying, s"] = holding - copying
            figures["slowdown, %"] = 100 * (statistics.mean(gaps(times, copying, holding) or [usual]) / usual - 1)
        if isinstance(report, Checkpointed):
            self._forget(self.here, way)
            return figures | {"MB": report.size / 1e6}
        live = sum(context + sum(when < holding for when in each) for each in times)
        figures |= {"rounds": report.rounds, "MB": report.bytes / 1e6}
        return figures | {"live tokens": live, "recomputed": report.recomputed_tokens}

    def idle(self, streams: int, tokens: int) -> Figures:
        found = {}
        for name in (_PLAIN, NAME):
            self.reset(name)
            found[name] = [1000 * seconds_per_token(self.here.url, streams, n, model=name) for n in (32, tokens)][1]
        return {"ms a token without": found[_PLAIN], "with": found[NAME], "%": 100 * (found[NAME] / found[_PLAIN] - 1)}

    def lone(self, context: int) -> Figures:
        """One request is run undisturbed, and then migrated each way. Its tokens and its KV cache are compared."""
        prompt, figures = random.choices(range(10, 500), k=context), {}
        tokens, chunks = self._alone(prompt, None)
        for way in ("direct", "tcp"):
            other_tokens, other_chunks = self._alone(prompt, way)
            figures[f"{way}: equal tokens, %"] = 100 * sum(map(int.__eq__, tokens, other_tokens)) / _LONE_TOKENS
            figures[f"{way}: equal KV, %"] = 100 * len(chunks & other_chunks) / len(chunks)
        return figures

    def _alone(self, prompt: list[int], way: str | None) -> tuple[list[int], set[bytes]]:
        replica, tokens = self.reset(), list[int]()
        body = {"model": NAME, "prompt": prompt, "max_tokens": _LONE_TOKENS, "temperature": 0, "ignore_eos": True}
        with send(f"{self.here.url}/completions", body | {"stream": True, "return_token_ids": True}) as response:
            for line in (line for line in response if line.startswith(b"data: {")):
                if way and not tokens:
                    report = self.act(way, replica)
                    if not isinstance(report, Migrated) or (report.requests, report.recomputed_tokens) != (1, 0):
                        raise RuntimeError(f"The request did not move with its KV cache: {report}")
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
        host = self.there if way == "tcp" else self.here
        host.run("checkpoint", host.serving(), "--name", "lone")
        with Image.named(Store(host.home), "lone") as image:
            chunks = set(image.manifest.chunks(image.manifest.part("kv0")).rows["name"].tolist())
        self._forget(host, "lone")
        return tokens, chunks

    @staticmethod
    def _forget(host: Host, checkpoint: str) -> None:
        host.run("rm", checkpoint)
        host.run("gc")

    def measure(self, way: str, streams: int, tokens: int) -> Figures:
        if way == "idle":
            return self.idle(streams, tokens)
        return self.lone(tokens) if way == "lone" else asyncio.run(self.observe(way, streams, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--case", action="append", dest="cases")
    at = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given, arguments = parser.parse_args(sys.argv[1:at]), sys.argv[at + 1 :]
    cases = [case.split(":") for case in given.cases or _CASES]
    here, there = (Host(given.folder / name, given.model, arguments) for name in ("here", "there"))
    print(*gpus.models(gpus.usable_gpus()) or ["CPU"], flush=True)
    with here.running(), there.running(), there.process("snapserve", "node", "--listen=127.0.0.1:0") as node:
        with ThreadPoolExecutor() as starting:
            starts = [starting.submit(here.warm, NAME, "--replicas=1", "--max-replicas=2")]
            if any(way in ("tcp", STOP_AND_COPY, "lone") for way, _, _ in cases):
                starts.append(starting.submit(there.warm, NAME, "--replicas=0", "--max-replicas=1"))
            for start in starts:
                start.result()
        if any(way == "idle" for way, _, _ in cases):
            here.warm(_PLAIN, "--no-migration", "--replicas=0", "--max-replicas=1")
        assert node.stdout is not None
        bench = Bench(here, there, node.stdout.readline().strip())
        for way, streams, tokens in cases:
            runs = [bench.measure(way, int(streams), int(tokens)) for _ in range(1 if way == "lone" else given.runs)]
            columns = {name: [run[name] for run in runs] for name in runs[0]}
            cells = [f"{name} {statistics.median(v):.2f} ({min(v):.2f} to {max(v):.2f})" for name, v in columns.items()]
            print(f"{way}:{streams}:{tokens}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
