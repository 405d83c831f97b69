"""Replicas that real CRIU restores from a process image of real vLLM. The model reads pictures too."""

import contextlib
import functools
import http.server
import json
import os
import secrets
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image as Picture

from snapserve.engine import messages
from snapserve.multicast import lanes
from snapserve.processes import maps
from snapserve.snapshot.packs import list_packs
from snapserve.snapshot.store import Store
from tests.checkpoints import write_blip
from tests.command import Command, ask, metrics, request, tokens, wait_until
from tests.conftest import HAS_GPU
from tests.fleet.fleets import CPU, OPTIONS, VLLM, command_with_copy_of, plain_vllm
from tests.images import flip_process_byte, rewrite_engine_image, write_library
from tests.multicast.stores import TRUST, nodes
from tests.plugin.engines import PROMPTS

pytestmark = pytest.mark.vllm

SECRETS = {name: secrets.token_hex(12) for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "key", "file", "unread")}
KEY, PRIVATE = SECRETS["key"], "t7 t77 t177 t277 t377 t477"
WORDS = [*VLLM, *CPU, "--middleware", "ours.identify", "--served-model-name", "m"]
WORDS += ["--mm-encoder-attn-backend", "TORCH_SDPA"] * HAS_GPU
MIDDLEWARE = """
import ctypes, os
from starlette.responses import JSONResponse

library, mode = ctypes.CDLL(os.path.dirname(__file__) + "/library.so"), os.environ.get("OUR_MODE")

async def identify(request, call_next):
    if "x-identify" not in request.headers:
        return await call_next(request)
    return JSONResponse({"library": library.number(), "mode": mode, "environment": dict(os.environ)})
"""


@contextlib.contextmanager
def picture_server(folder):
    Picture.radial_gradient("L").save(folder / "picture.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/picture.png"
        server.shutdown()


def answers(url, picture):
    """Tokens and logprobs for a prompt, for structured output, and for a picture that the engine has to fetch."""
    common = {"model": "m", "max_tokens": 8, "temperature": 0}
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": "t5"}]
    bodies = [
        ("/v1/completions", {"prompt": PRIVATE, "logprobs": 3}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "logprobs": True}),
    ]
    # On a GPU, plain vLLM fails this model's structured output.
    structured = {} if HAS_GPU else {"structured_outputs": {"regex": "(t1[0-9])+"}}
    bodies.append(("/v1/completions", {"prompt": "t5", "logprobs": 3} | structured))
    return [ask(url, route, common | body, KEY)["choices"] for route, body in bodies]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restored")
    (folder / "ours.py").write_text(MIDDLEWARE)
    (folder / "token").write_text(SECRETS["file"])
    write_library(folder / "library.so", 1)
    snapserve, model = Command(folder / "store"), write_blip(folder / "tiny")
    snapserve.environment |= {name: value for name, value in SECRETS.items() if name.isupper()}
    snapserve.environment |= {"HF_TOKEN_PATH": str(folder / "token"), "UNREAD": SECRETS["unread"], "OUR_MODE": "a"}
    snapserve.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    if not HAS_GPU:
        snapserve.environment["TORCHDYNAMO_DISABLE"] = "1"
    words = ["--name", "m", "--api-key", KEY, *OPTIONS, "--", *WORDS]
    with picture_server(folder) as picture:
        try:
            with plain_vllm(snapserve, [str(model), *WORDS]) as plain:
                said = snapserve("warm", model, "--replicas", 3, *words)
                expected = answers(plain(), picture)
            found = SimpleNamespace(snapserve=snapserve, url=said.stdout.strip(), said=said.stderr, words=words)
            vars(found).update(folder=folder, picture=picture, expected=expected, store=Store(snapserve.home))
            yield found
        finally:
            snapserve("stop")


def identity(url):
    with request(url, "/tokenize", {"prompt": "t1"}, KEY, {"X-Identify": "1"}) as answer:
        return json.load(answer)


def process_image(fleet):
    (name,) = [name for name in fleet.store.names() if name.name.startswith("process-")]
    return name.image


def add_replica(fleet):
    """What `scale` said. The one new replica is restored, and right."""
    fleet.snapserve("scale", 0)
    said = fleet.snapserve("scale", 1).stderr
    assert [replica["started"] for replica in fleet.snapserve.json("ps")] == ["restored"]
    assert answers(fleet.url, fleet.picture) == fleet.expected
    return said


def test_the_first_warm_builds_one_image_and_shows_the_phases_of_that(fleet):
    assert fleet.said.count(": dump\n") == 1
    built, *rows = [line.split("  ")[0] for line in fleet.said.splitlines() if " s  " in line or "BUILT" in line]
    assert [built, *rows] == ["BUILT", "engine image", "process image", "m-0", "m-1", "m-2"]
    for replica in fleet.snapserve.json("ps"):
        assert replica["started"] == "restored"
        assert list(replica["phases"])[-3 - HAS_GPU :] == ["processes", *["context"] * HAS_GPU, "weights", "canary"]


def test_three_copies_give_plain_vllms_tokens_and_logprobs_and_share_their_memory(fleet):
    # Idle replicas take turns, and each round has four requests, so each replica gets each request.
    for _ in range(3):
        assert answers(fleet.url, fleet.picture) == fleet.expected
        ask(fleet.url, "/tokenize", {"prompt": "t1"}, KEY)
    files = set()
    for replica in fleet.snapserve.json("ps"):
        files |= {area.inode for area in maps.read(replica["pid"]) if "snapserve-process-image" in area.path}
        assert sum(area.anonymous for area in psutil.Process(replica["pid"]).memory_maps()) < 200e6
    assert len(files) == 1


def test_each_copy_has_its_own_name_secret_log_and_random_state(fleet):
    environments, texts = {}, {}
    for _ in range(3):
        environment = identity(fleet.url)["environment"]
        environments[environment[messages.REPLICA_VARIABLE]] = environment
    for _ in range(3):
        with request(fleet.url, "/v1/completions", {"model": "m", "prompt": "t1", "temperature": 2}, KEY) as answer:
            texts[answer.headers["X-Snapserve-Replica"]] = json.load(answer)["choices"][0]["text"]
    assert environments.keys() == texts.keys() == {"m-0", "m-1", "m-2"} and len(set(texts.values())) == 3
    assert len({environment[messages.SECRET_VARIABLE] for environment in environments.values()}) == 3
    assert environments["m-1"]["HF_TOKEN"] == SECRETS["HF_TOKEN"]
    log = fleet.snapserve("logs", "m-2").stdout
    assert "Restored m-2 from process image" in log and "POST /v1/completions" in log


def test_a_restore_that_is_killed_ends_in_a_serving_replica_and_a_new_image(fleet):
    before, agent = process_image(fleet), psutil.Process(fleet.snapserve.json("ps")[0]["pid"]).parents()[2]
    fleet.snapserve("scale", 0)
    known = set(agent.children())
    with fleet.snapserve.start("scale", 1) as scaling:
        while not (launched := [each for child in set(agent.children()) - known for each in child.children()]):
            assert scaling.poll() is None
        launched[0].send_signal(signal.SIGKILL)
        said = scaling.communicate()[1]
    assert scaling.returncode == 0 and "its process image failed, and is removed" in said
    assert process_image(fleet) != before and metrics(fleet.url)["failures_total", "restore"] == 1
    assert "built" not in add_replica(fleet)


def test_a_changed_library_is_named_and_its_new_code_runs(fleet):
    assert identity(fleet.url)["library"] == 1
    write_library(fleet.folder / "library.so", 2)
    assert f"a new process image is built: {fleet.folder}/library.so has changed." in add_replica(fleet)
    assert identity(fleet.url)["library"] == 2


def test_no_secret_and_no_prompt_is_in_any_of_those_images(fleet):
    wanted = [text.encode() for text in (*SECRETS.values(), PRIVATE)]
    stored = [pack.read_bytes() for pack in list_packs(fleet.store)]
    assert any(b"OUR_MODE" in data for data in stored)
    assert not any(text in data for text in wanted for data in stored)


def test_stop_leaves_nothing_behind(fleet):
    processes, scratch = fleet.snapserve.processes(), identity(fleet.url)["environment"]["TMPDIR"]
    fleet.snapserve("stop")
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes), 30)
    assert not Path(scratch).exists() and not list(fleet.snapserve.home.glob("run/*/process-images/*"))


def test_after_a_push_it_serves_under_another_store_and_hostname_with_the_first_store_gone(fleet, tmp_path):
    # Its own mounts hide the first store, and its clock is a year ahead.
    namespaces = ["unshare", "--uts", "--ipc", "--mount", "--time", "--monotonic=31536000", "--fork", "sh", "-c"]
    setup = f'hostname other; mount -t tmpfs none {fleet.snapserve.home}; exec "$@"'
    other = Command(tmp_path / "store", [*namespaces, setup, "_", *fleet.snapserve.program])
    other.environment = fleet.snapserve.environment | {"SNAPSERVE_HOME": str(other.home), "HF_TOKEN": "another one"}
    receiver = Command(other.home)
    receiver.environment["SNAPSERVE_TOKEN"] = fleet.snapserve.environment["SNAPSERVE_TOKEN"] = secrets.token_hex(16)
    with receiver.start("node", "--listen", "127.0.0.1:0") as node:
        try:
            fleet.snapserve("push", "tiny", "--to", node.stdout.readline().split()[-1])
        finally:
            node.terminate()
    try:
        report = other.json("warm", "tiny", *fleet.words)
        assert [(replica["started"], replica["building"]) for replica in report["replicas"]] == [("restored", {})]
        assert answers(report["url"], fleet.picture) == fleet.expected
        assert identity(report["url"])["environment"]["HF_TOKEN"] == "another one"
    finally:
        other("stop")


def test_an_empty_host_restores_the_engine_before_any_weights_have_come(fleet, tmp_path, monkeypatch):
    is_restored, real = threading.Event(), lanes._answer

    def answer(connection, cache, transport, run):
        allowed = [chunk for chunk in run if chunk in cache.table.compressible or is_restored.wait(0.02)]
        return real(connection, cache, transport, allowed) if allowed else 0

    monkeypatch.setattr(lanes, "_answer", answer)
    empty = Command(tmp_path / "store")
    with nodes([fleet.store]) as (holder,):
        remote = {"SNAPSERVE_REMOTE": holder.addresses[0], "SNAPSERVE_TOKEN": TRUST.token.decode()}
        empty.environment = fleet.snapserve.environment | remote | {"SNAPSERVE_HOME": str(empty.home)}
        try:
            with empty.start("warm", "tiny", "--json", *fleet.words) as warming:
                wait_until(lambda: any("Restored m-0" in log.read_text() for log in empty.home.rglob("m-0*.log")), 50)
                assert not Store(empty.home).names()
                is_restored.set()
                report = json.loads(warming.communicate()[0])
            assert [(replica["started"], replica["building"]) for replica in report["replicas"]] == [("restored", {})]
            assert answers(report["url"], fleet.picture) == fleet.expected
            empty("verify")
        finally:
            is_restored.set()
            empty("stop")


def test_a_flipped_byte_ends_in_a_serving_replica_and_a_sound_store(fleet):
    flip_process_byte(fleet.store, process_image(fleet), "memory")
    warmed = fleet.snapserve("warm", "tiny", *fleet.words)
    fleet.url = warmed.stdout.strip()
    assert "a new process image is built" in warmed.stderr and "does not match its hash" in warmed.stderr
    assert answers(fleet.url, fleet.picture) == fleet.expected
    fleet.snapserve("verify")
    fleet.snapserve("stop")


def test_a_variable_that_the_engine_read_is_named_and_its_new_value_holds(fleet):
    fleet.snapserve.environment["OUR_MODE"] = "b"
    warmed = fleet.snapserve("warm", "tiny", *fleet.words)
    assert "a new process image is built: the environment differs in OUR_MODE." in warmed.stderr
    assert identity(warmed.stdout.strip())["mode"] == "b"
    fleet.snapserve("stop")


def test_removing_the_model_removes_its_process_image(fleet):
    assert process_image(fleet) in fleet.snapserve.json("rm", "tiny")["images"]
    fleet.snapserve("gc")
    assert list_packs(fleet.store) == []


def test_replicas_are_restored_also_if_their_template_had_to_replace_the_engine_image(tiny_store, tmp_path):
    with command_with_copy_of(tiny_store.store, tmp_path / "store") as snapserve:
        store = Store(snapserve.home)
        rewrite_engine_image(store, lambda tensors: [each for each in tensors if "1.mlp.down_proj" not in each.name])
        before = {name.name for name in store.names()}
        report = snapserve.json("warm", tiny_store.model, "--name", "m", "--replicas", 2, *OPTIONS, "--", *VLLM)
        assert [replica["started"] for replica in report["replicas"]] == ["restored", "restored"]
        assert tokens(report["url"], "m", PROMPTS[0]) == tiny_store.expected
        assert len({name.name for name in store.names()} - before) == 1
