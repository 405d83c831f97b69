"""Test hosts: network namespaces on bridges, with shaped links and no route out. Run under `scripts/offline`."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TOKEN = "only for the test hosts"
_SUBNETS = ("192.0.2", "198.51.100")


class Namespace:
    def __init__(self, undo: contextlib.ExitStack, name: str | None = None) -> None:
        """With a `name` it is a whole machine: it has that host name, and sees only its own processes."""
        self._undo = undo
        apart = ["--uts", "--pid", "--mount-proc", "--kill-child"] if name else []
        script = 'ip link set lo up; [ -z "$1" ] || echo "$1" >/proc/sys/kernel/hostname; echo; read -r _'
        holder = ["unshare", "--net", *apart, "bash", "-c", script, "_", name or ""]
        self._holder = self._keep(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        kinds = {"net": "net"} | ({"uts": "uts", "mount": "mnt", "pid": "pid_for_children"} if name else {})
        self.entry = ["nsenter", *(f"--{kind}=/proc/{self.pid}/ns/{file}" for kind, file in kinds.items()), "--wd=."]

    def _keep(self, process: Any) -> Any:
        self._undo.enter_context(process)
        self._undo.callback(process.kill)
        return process

    def start(self, *command: object, **settings: Any) -> Any:
        return self._keep(subprocess.Popen([*self.entry, *map(str, command)], text=True, **settings))

    def kill(self) -> None:
        """A whole machine takes all its processes with it."""
        self._holder.kill()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """This thread, and those that it starts, use its network meanwhile."""
        with open("/proc/thread-self/ns/net") as back, open(f"/proc/{self.pid}/ns/net") as there:
            if ctypes.CDLL(None).setns(there.fileno(), 0):
                raise RuntimeError("The namespace cannot be entered.")
            try:
                yield
            finally:
                ctypes.CDLL(None).setns(back.fileno(), 0)

    def run(self, *commands: str) -> None:
        if self.start("sh", "-ec", "; ".join(commands)).wait():
            raise RuntimeError(f"{commands} failed")


class Host(Namespace):
    def __init__(
        self, undo: contextlib.ExitStack, switch: Namespace, number: int, links: int, home: Path, name: str | None
    ) -> None:
        super().__init__(undo, name)
        self._switch, self._number, self.home = switch, number, home
        self.ips = [f"{subnet}.{number + 1}" for subnet in _SUBNETS[:links]]
        self.address = f"{self.ips[0]}:7457"
        self.environment = os.environ | {"SNAPSERVE_HOME": str(home), "SNAPSERVE_TOKEN": TOKEN}
        for link, ip in enumerate(self.ips):
            port = f"p{number}-{link}"
            switch.run(
                f"ip link add {port} type veth peer e{link} netns {self.pid}", f"ip link set {port} master b{link} up"
            )
            self.run(f"ip address add {ip}/24 dev e{link}", f"ip link set e{link} up")

    def shape(self, sending: str | None = None, receiving: str | None = None) -> None:
        for link in range(len(self.ips)):
            for side, device, rate in (
                (self, f"e{link}", sending),
                (self._switch, f"p{self._number}-{link}", receiving),
            ):
                if rate:
                    side.run(f"tc qdisc replace dev {device} root tbf rate {rate} burst 256kb latency 20ms")

    def cut(self, link: int) -> None:
        """At the switch, so that the host hears nothing of it."""
        self._switch.run(f"ip link set p{self._number}-{link} nomaster")

    def traffic(self) -> tuple[int, int]:
        """Bytes received and sent, by the kernel's count."""
        rows = [line.split() for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()]
        rows = [row for row in rows if row[0] in ("e0:", "e1:")]
        return sum(int(row[1]) for row in rows), sum(int(row[9]) for row in rows)

    def snapserve(self, *words: object) -> Any:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.start(sys.executable, "-m", "snapserve", *words, env=self.environment, **pipes)

    def start_node(self, *options: object) -> None:
        self.node = self.snapserve("node", *(f"--listen={ip}:7457" for ip in self.ips), *options)


@contextlib.contextmanager
def network(folder: Path, count: int, rate: str | None, links: int = 1, whole: bool = False) -> Iterator[list[Host]]:
    with contextlib.ExitStack() as undo:
        switch = Namespace(undo)
        switch.run(*(f"ip link add b{link} up type bridge" for link in range(links)))
        hosts = [Host(undo, switch, n, links, folder / f"host{n}", f"host{n}" if whole else None) for n in range(count)]
        for host in hosts:
            host.shape(rate, rate)
        yield hosts


def start_nodes(hosts: list[Host], *options: object) -> None:
    for host in hosts:
        host.start_node(*options)
    for host in hosts:
        if not host.node.stdout.readline():
            raise RuntimeError(host.node.stderr.read())
