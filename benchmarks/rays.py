"""A Ray cluster on test hosts. Run under `scripts/offline`, whose settings keep Ray from calling outside addresses."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.network import Host, network

ROOT = Path(__file__).parents[1]
_SETTINGS = {
    "RAY_TMPDIR": "/mnt",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "only-for-the-test-cluster",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "PYTHONPATH": str(ROOT),
}
# `ray start --address` refuses the setting that keeps Ray from finding its address by way of a public one.
_JOIN = """
import json, sys
from ray._private import node, parameter, utils
given = parameter.RayParams(include_log_monitor=False, **json.loads(sys.argv[1]))
node.Node(given, head=False, shutdown_at_exit=False, spawn_reaper=False)
utils.write_ray_address(given.gcs_address)
"""


class Cluster:
    """The first host is the head."""

    def __init__(self, hosts: list[Host], object_store: int) -> None:
        self.hosts, self.head, self._object_store = hosts, hosts[0], object_store
        self.address = f"{self.head.ips[0]}:6379"

    def join(self, *hosts: Host, cpus: int = 4, gpus: int = 0, labels: Mapping[str, str] = {}) -> None:
        starts = []
        for host in hosts:
            node = {"node_ip_address": host.ips[0], "num_cpus": cpus, "num_gpus": gpus}
            node["object_store_memory"] = self._object_store
            if host is self.head:
                words = [Path(sys.executable).with_name("ray"), "start", "--head", "--include-dashboard=false"]
                words += [f"--{name.replace('_', '-')}={value}" for name, value in node.items()]
            else:
                words = [
                    sys.executable,
                    "-c",
                    _JOIN,
                    json.dumps(node | {"gcs_address": self.address, "labels": labels}),
                ]
            log = host.home.with_suffix(".log").open("w+")
            # Linux shares the CPU out by session, so all hosts in one would get the time of one.
            start = host.start(*words, env=host.environment, stdout=log, stderr=log, start_new_session=True)
            starts.append((start, log))
        for start, log in starts:
            with log:
                if start.wait():
                    raise RuntimeError(Path(log.name).read_text())

    def python(self, source: str, *arguments: object, host: Host | None = None) -> Any:
        """Runs a driver, and returns the JSON on its last line."""
        host = host or self.head
        program = f"import json, sys, ray\nray.init('auto', logging_level='ERROR', log_to_driver=False)\n{source}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        driver = host.start(sys.executable, "-c", program, *arguments, env=host.environment, **pipes)
        out, err = driver.communicate()
        if driver.returncode:
            raise RuntimeError(err)
        return json.loads(out.splitlines()[-1]) if out.strip() else None


@contextlib.contextmanager
def cluster(folder: Path, count: int, rate: str | None = None, object_store: int = 100 << 20) -> Iterator[Cluster]:
    """Ray runs on a host once it has joined."""
    if os.environ.get("RAY_USAGE_STATS_ENABLED") != "0" or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        raise RuntimeError("Ray contacts outside addresses by default. Run this under scripts/offline.")
    with network(folder, count, rate, whole=True) as hosts:
        for host in hosts:
            # Ray keeps its sockets and the address that `auto` means in one folder, which each host needs for itself.
            own = tempfile.mkdtemp(prefix=f"{host.home.name}-ray-", dir=folder)
            if host.start("mount", "--bind", own, _SETTINGS["RAY_TMPDIR"]).wait():
                raise RuntimeError("A host cannot be given a folder of its own.")
            host.environment |= _SETTINGS
            host.environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
        try:
            yield Cluster(hosts, object_store)
        finally:
            for host in hosts:
                host.kill()
