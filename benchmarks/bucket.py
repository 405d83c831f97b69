"""`push` and `pull` against a bucket, beside plain requests that check and keep nothing.

usage: python -m benchmarks.bucket s3://BUCKET/FOLDER FOLDER

It leaves 6 GiB under new names in the bucket's folder. Keys and the endpoint are obstore's `AWS_` variables.
"""

import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.inputs import write_random
from benchmarks.servers import snapserve
from snapserve.multicast.bucket import REQUESTS, Bucket
from snapserve.multicast.download import RANGE
from snapserve.multicast.upload import PACK_SIZE
from snapserve.units import MIB

_SIZE, _TENSOR, _RUNS = 1024 * MIB, 32 * MIB, 3
_OBJECTS = [f"plain/{number}" for number in range(_SIZE // PACK_SIZE)]


def _put(bucket: Bucket, data: bytes) -> None:
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: bucket.put(name, data), _OBJECTS))


def _get(bucket: Bucket) -> None:
    ranges = [(name, start) for name in _OBJECTS for start in range(0, PACK_SIZE, RANGE)]
    with ThreadPoolExecutor(REQUESTS) as threads:
        sizes = threads.map(lambda each: len(bucket.get_range(each[0], each[1], RANGE)), ranges)
        if sum(sizes) != _SIZE:
            raise RuntimeError("The bucket gave back less than it was given.")


def _run(url: str, home: Path, data: bytes) -> dict[str, float]:
    seconds, bucket = {}, Bucket(url)
    with tempfile.TemporaryDirectory(dir=home.parent) as empty:
        ways: dict[str, Callable[[], object]] = {
            "plain writes": lambda: _put(bucket, data),
            "push": lambda: snapserve("push", "m", "--to", url, home=home),
            "push again": lambda: snapserve("push", "m", "--to", url, home=home),
            "plain reads": lambda: _get(bucket),
            "pull": lambda: snapserve("pull", "m", "--from", url, home=Path(empty)),
        }
        for name, way in ways.items():
            started = time.perf_counter()
            way()
            seconds[name] = time.perf_counter() - started
        snapserve("verify", "m", home=Path(empty))
    return seconds


def main() -> None:
    url, times = sys.argv[1].rstrip("/"), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as name:
        model = write_random(weights := Path(name, "m/model.safetensors"), _SIZE // _TENSOR, _TENSOR)
        snapserve("snapshot", model, "--name", "m", home=(home := Path(name, "store")))
        data = weights.read_bytes()[-PACK_SIZE:]
        for _ in range(_RUNS):
            for way, seconds in _run(f"{url}/{uuid.uuid4().hex}", home, data).items():
                times[way].append(seconds)
    for way, runs in times.items():
        print(f"{way}: {statistics.median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f})")


if __name__ == "__main__":
    main()
