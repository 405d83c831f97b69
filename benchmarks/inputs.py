"""Time and memory of the store's commands at 1 and 10 times the tensors, and of refusing what is past a limit.

usage: python -m benchmarks.inputs FOLDER
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_TENSOR = 512


def write_random(path: Path, tensors: int, size: int, prefix: str = "model.layers.1.mlp.experts.") -> Path:
    path.parent.mkdir()
    with path.open("wb") as file:
        file.seek(8)
        for n in range(tensors):
            entry = f'"{prefix}{n}":{{"dtype":"U8","shape":[{size}],"data_offsets":[{n * size},{n * size + size}]}}'
            file.write(f"{',' if n else '{'}{entry}".encode())
        file.write(b"}")
        length = file.tell() - 8
        for _ in range(tensors):
            file.write(os.urandom(size))
        file.seek(0)
        file.write(length.to_bytes(8, "little"))
    return path.parent


def _measure(label: str, home: Path, *words: object, code: int = 0) -> None:
    started, environment = time.perf_counter(), os.environ | {"SNAPSERVE_HOME": str(home)}
    quiet = subprocess.DEVNULL
    words = (sys.executable, "-m", "snapserve", *words)
    with subprocess.Popen(list(map(str, words)), env=environment, stdout=quiet, stderr=quiet) as command:
        _, status, usage = os.wait4(command.pid, 0)
    if os.waitstatus_to_exitcode(status) != code:
        raise RuntimeError(f"{words} ended with status {status}.")
    print(f"{label}: {time.perf_counter() - started:.2f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        folder = Path(name)
        for tensors in (25_000, 250_000):
            model = write_random(folder / f"{tensors}/model.safetensors", tensors, _TENSOR)
            home = folder / f"store{tensors}"
            _measure(f"snapshot of {tensors}", home, "snapshot", model, "--name", "m")
            _measure(f"verify of {tensors}", home, "verify")
            _measure(f"export of {tensors}", home, "export", "m", folder / f"out{tensors}")
        for label, tensors in (("too many tensors", 1_200_000), ("too long a header", 2_500_000)):
            model = write_random(folder / f"{tensors}/model.safetensors", tensors, 0, prefix="")
            _measure(f"refusing {label}", folder / "store", "snapshot", model, code=3)


if __name__ == "__main__":
    main()
