"""An empty host with SNAPSERVE_REMOTE, real vLLM and no hub."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import threading

import pytest

from snapserve.multicast.bucket import Bucket
from snapserve.snapshot import arrivals
from snapserve.snapshot.store import Store
from tests.command import Command, status, tokens, wait_until
from tests.conftest import HAS_GPU
from tests.fleet.fleets import ONE_WORKER_IN_THE_CORE, OPTIONS, VLLM, copy_store
from tests.multicast.stores import TRUST, nodes, send, stuck_disk
from tests.plugin.engines import PROMPTS

pytestmark = pytest.mark.vllm

MODEL = "some-org/not-on-any-hub"
CPU = ["--dtype=float32", "--enforce-eager", "--block-size=32", "--kv-cache-memory-bytes=64M"]


@pytest.fixture(scope="module")
def holder(tiny_store, tmp_path_factory):
    store = Store(copy_store(tiny_store.store, tmp_path_factory.mktemp("holder") / "store"))
    Command(store.root)("snapshot", tiny_store.model, "--name", MODEL)
    with nodes([store]) as (node,):
        yield node.addresses[0], tiny_store.expected, store


@pytest.fixture
def empty_host(holder, s3, tmp_path):
    command = Command(tmp_path / "store")
    command.environment |= {"SNAPSERVE_REMOTE": holder[0], "SNAPSERVE_TOKEN": TRUST.token.decode()}
    yield command
    command("stop")


def kinds_in(bucket):
    return [member.manifest.header.kind for member in Bucket(bucket).find(MODEL, with_engines=True).members]


@pytest.mark.parametrize(
    "length", [4096, 512], ids=["its engine image from a bucket", "the source image from a node, and publishes"]
)
def test_plain_vllm_serve_fetches(holder, empty_host, length, url):
    bucket = url
    Command(holder[2].root)("push", MODEL, "--to", bucket)
    remotes = bucket if length == 4096 else f"{holder[0]},{bucket}"
    empty_host.environment |= {"SNAPSERVE_REMOTE": remotes, "SNAPSERVE_PUBLISH": "1"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["serve", MODEL, "--load-format", "snapserve", "--host=127.0.0.1", f"--port={port}", *VLLM]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        *words,
        *CPU * (not HAS_GPU),
        f"--max-model-len={length}",
    ]
    url, environment = f"http://127.0.0.1:{port}/v1", empty_host.environment | {"TORCHDYNAMO_DISABLE": "1"}
    environment |= ONE_WORKER_IN_THE_CORE

    def is_up():
        with contextlib.suppress(OSError):
            return server.poll() is not None or status(url, "/health") == 200

    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            wait_until(is_up)
            log.seek(0)
            said = log.read()
            assert server.poll() is None, said[-5000:]
            assert tokens(url, MODEL, PROMPTS[0]) == holder[1]
            wait_until(lambda: length == 4096 or kinds_in(bucket).count("engine") == 2, 60)
        finally:
            server.terminate()
    kinds = {image["kind"] for image in empty_host.json("ls")}
    if length == 4096:
        assert "Fetched rank0" in said and "Restored and verified" in said and kinds == {"engine"}
    else:
        assert "Loading from the source image" in said and "source" in kinds
    empty_host("verify")


def test_warm_takes_the_images_from_a_bucket_and_builds_nothing(holder, empty_host, url):
    Command(holder[2].root)("push", MODEL, "--to", url)
    del empty_host.environment["SNAPSERVE_REMOTE"]
    report = empty_host.json("warm", f"{url}/{MODEL}", *OPTIONS, "--", *VLLM)
    (replica,) = report["replicas"]
    assert replica["weights"] == "engine image" and "engine image" not in replica["phases"]
    assert tokens(report["url"], MODEL, PROMPTS[0]) == holder[1]
    empty_host("verify")


def test_a_replica_answers_while_the_disk_has_none_of_the_pushed_image(holder, tmp_path, monkeypatch):
    snapserve, store = Command(tmp_path / "store"), Store(tmp_path / "store")
    with nodes([store]) as targets, stuck_disk(monkeypatch, store) as free:
        pushing = threading.Thread(target=send, args=(holder[2], targets), kwargs={"reference": MODEL})
        pushing.start()
        wait_until(lambda: MODEL in arrivals.names(store))
        try:
            report = snapserve.json("warm", MODEL, *OPTIONS, "--", *VLLM)
            assert report["replicas"][0]["weights"] == "engine image"
            assert tokens(report["url"], MODEL, PROMPTS[0]) == holder[1]
            assert not list(store.packs.iterdir()) and snapserve.json("ls") == []
            free.set()
            pushing.join()
            # The replica's lease was taken before the image was stored, and holds.
            assert len(snapserve.json("rm", MODEL)["in_use"]) == 2
        finally:
            snapserve("stop")
