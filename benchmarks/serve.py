"""`snapserve warm` on the large model, in bf16 and FP8, against the tokens and logprobs of vLLM's default loader.

usage: python -m benchmarks.serve MODEL [-- VLLM ARGUMENTS]

The store is SNAPSERVE_HOME. The reference engines, and two replicas of each kind, all share the GPU.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pynvml

from benchmarks.servers import plain_vllm, send, snapserve

KINDS = {"fp8": ["--quantization", "fp8"], "bf16": []}
SMALL_KV = ["--kv-cache-memory-bytes", "1200M"]


def answers(url: str, model: str, replicas: int = 1) -> list[Any]:
    """Each replica's answers to two prompts."""
    found: dict[str | None, list[Any]] = {}
    for prompt in ([11, 4242, 97, 31000, 5], list(range(1000, 1300))):
        # Idle replicas take turns. None may see a prompt twice: a hit in the prefix cache rounds differently.
        for _ in range(replicas):
            body = {"model": model, "prompt": prompt, "max_tokens": 64, "temperature": 0, "logprobs": 3}
            with send(f"{url}/completions", body) as response:
                choice, replica = json.load(response)["choices"][0], response.headers["X-Snapserve-Replica"]
            found.setdefault(replica, []).append((choice["text"], choice["logprobs"]["top_logprobs"]))
    return list(found.values())


def with_default_loader(model: str, arguments: list[str]) -> list[Any]:
    with plain_vllm(model, [*arguments, *SMALL_KV, "--gpu-memory-utilization=0.1"]) as url:
        return answers(url, model)[0]


def warm(model: str, kind: str, options: list[str], arguments: list[str]) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(
        snapserve("warm", model, "--name", kind, "--port=0", "--json", *options, "--", *arguments)
    )
    return report | {"answers": answers(report["url"], kind, len(report["replicas"]))}


def gpu_memory_used() -> str:
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
    return f"{memory.used / 1e9:.1f} of {memory.total / 1e9:.1f} GB of GPU memory in use"


def judge(label: str, report: dict[str, Any], expected: list[Any]) -> bool:
    same = all(answer == expected for answer in report["answers"])
    print(f"{label}: the default loader's tokens and logprobs: {same}")
    if not same:
        print(
            "  Same tokens:", [[a[0] == b[0] for a, b in zip(one, expected, strict=False)] for one in report["answers"]]
        )
    for replica in report["replicas"]:
        print(f"  {replica['id']} from the {replica['weights']}: {replica['phases']}")
    return same and all(replica["weights"] == "engine image" for replica in report["replicas"])


def main(model: str, *rest: str) -> None:
    arguments = {kind: [*rest[1:], *extra] for kind, extra in KINDS.items()}
    pynvml.nvmlInit()
    print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
    try:
        with ThreadPoolExecutor() as pool:
            sharing = ["--share-gpu", "--replicas=2"]
            expected = {kind: pool.submit(with_default_loader, model, arguments[kind]) for kind in KINDS}
            shared = {kind: pool.submit(warm, model, kind, sharing, arguments[kind] + SMALL_KV) for kind in KINDS}
        passed = [judge(f"{kind}, sharing", shared[kind].result(), expected[kind].result()) for kind in KINDS]
        print(f"Two replicas of each: {gpu_memory_used()}")
    finally:
        snapserve("stop")
    print(
        *(line for line in snapserve("logs", "agent").splitlines() if "Filled" in line or "canary of" in line), sep="\n"
    )
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(*sys.argv[1:])
