"""Standbys, following the load and rollouts, with real vLLM. On a GPU the engines share it."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from snapserve.engine.messages import CONTROL_ROUTE
from snapserve.gateway.relay import REPLICA_HEADER
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from tests.checkpoints import MIB, flip_byte, llama_tensors, write_llama
from tests.command import Command, ask, metrics, request, status, tokens, wait_until
from tests.conftest import HAS_GPU
from tests.fleet.fleets import OPTIONS, VLLM, command_with_copy_of, copy_store, default_answer, default_tokens
from tests.images import swap_tensors

pytestmark = pytest.mark.vllm

# Longer than two blocks, so that a second asking is answered from the prefix cache.
PROMPT = list(range(100, 200))
# On a GPU the batch moves the rounding, and with it the later tokens.
SURE = 2 if HAS_GPU else None


@pytest.fixture(scope="module")
def built(tiny_store, tmp_path_factory):
    """Two fine-tunes that differ in every tensor, their engine images, and the default loader's tokens for each."""
    folder = tmp_path_factory.mktemp("built")
    snapserve = Command(copy_store(tiny_store.store, folder / "store"))
    found = SimpleNamespace(store=snapserve.home, tokens={}, images={})
    models = {name: write_llama(folder / name, llama_tensors(seed=n)) for n, name in enumerate(("old", "new"))}
    (models["new"] / "README.md").write_text("The new one.")
    with ThreadPoolExecutor(1) as pool:
        references = {name: pool.submit(default_tokens, model, folder, PROMPT) for name, model in models.items()}
        for name, model in models.items():
            (found.images[name],) = snapserve.json("snapshot", model, "--engine", "--", *VLLM)["engine_images"]
    found.tokens = {name: reference.result() for name, reference in references.items()}
    assert found.tokens["old"][:SURE] != found.tokens["new"][:SURE]
    return found


@pytest.fixture(scope="class")
def fleet(built, tmp_path_factory):
    with command_with_copy_of(built.store, tmp_path_factory.mktemp("fleet") / "store") as snapserve:
        report = snapserve.json("warm", "old", "--name", "m", "--replicas", 0, "--standby", 1, *OPTIONS, "--", *VLLM)
        yield SimpleNamespace(snapserve=snapserve, url=report["url"], report=report, store=Store(snapserve.home))


def in_state(snapserve, state):
    return [replica for replica in snapserve.json("ps") if replica["state"] == state]


def processes_of(replica):
    top = psutil.Process(replica["pid"])
    return [top, *top.children(recursive=True)]


def with_agent(replica):
    parents = psutil.Process(replica["pid"]).parents()
    return [next(p for p in parents if "snapserve.controller.daemon" in p.cmdline()), *processes_of(replica)]


def footprint(replica):
    """Without the process image, whose size is fixed, and more of whose pages are touched as time passes."""
    processes = with_agent(replica)
    areas = [area for p in processes for area in p.memory_maps() if "snapserve-process-image" not in area.path]
    return sum(area.anonymous for area in areas), sum(p.num_fds() for p in processes)


def gpu_memory(processes):
    """By process, because other tests may be using the GPU."""
    import pynvml

    pynvml.nvmlInit()
    pids = {process.pid for process in processes}
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(user.usedGpuMemory for user in users if user.pid in pids)


def cycle_20_times(snapserve, url, expected):
    (standby,), footprints, on_gpu = in_state(snapserve, "standby"), [], []
    for _ in range(20):
        (replica,) = snapserve.json("scale", 1)["replicas"]
        assert (replica["pid"], replica["state"]) == (standby["pid"], "serving") and "canary" in replica["phases"]
        assert tokens(url, "m", PROMPT) == expected
        assert snapserve.json("scale", 0)["standbys"][0]["pid"] == standby["pid"]
        footprints.append(footprint(standby))
        on_gpu.append(gpu_memory(with_agent(standby)) if HAS_GPU else 0)
    # The least of several, because an idle connection or a half-made standby may come and go.
    early, late = ([min(column) for column in zip(*part, strict=True)] for part in (footprints[1:5], footprints[-4:]))
    assert late[0] < early[0] + 12 * MIB and late[1] <= early[1] + 4
    assert min(on_gpu[-4:]) <= min(on_gpu[1:5])


def stream(url, tokens=600):
    body = {"model": "m", "prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return request(url, "/v1/completions", body | {"stream": True, "return_token_ids": True})


def tokens_of(response):
    *events, last = [line[6:].strip() for line in response if line.startswith(b"data: ")]
    assert last == b"[DONE]"
    return [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]


@contextlib.contextmanager
def steady_load(url):
    """Asks without a pause, from three threads. Any failed request fails the test."""
    answers, done = [], threading.Event()

    def keep_asking():
        while not done.is_set():
            answers.append(tokens(url, "m", PROMPT))

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            wait_until(lambda: len(answers) > 3 or any(asker.done() for asker in askers))
            yield answers
        finally:
            done.set()
    for asker in askers:
        asker.result()


class TestOnePool:
    """These share one deployment, and each leaves it with the old weights, no replica and a standby."""

    def test_a_standby_holds_no_weights_and_takes_no_request(self, fleet):
        (standby,) = fleet.report["standbys"]
        assert (standby["state"], standby["depth"], fleet.report["replicas"]) == ("standby", "context", [])
        for process in with_agent(standby):
            assert "snapserve-arena" not in Path(f"/proc/{process.pid}/maps").read_text()
        assert status(fleet.url, "/v1/completions", {"model": "m", "prompt": PROMPT}) == 503

    def test_20_cycles_give_the_same_tokens_and_no_growth(self, fleet, built):
        cycle_20_times(fleet.snapserve, fleet.url, built.tokens["old"])
        found = metrics(fleet.url)
        assert (found["standbys", "m", "context"], found["replicas", "m", "serving"]) == (1, 0)
        assert found["loaded_bytes_total", "pinned" if HAS_GPU else "store"] > 0

    def test_no_client_can_put_an_engine_to_sleep(self, fleet, built):
        said = fleet.snapserve("scale", 1).stderr
        assert re.search(r"m-0: weights\nm-0: canary\nm-0: serving\n.*WEIGHTS +CANARY", said, re.S)
        for route in (CONTROL_ROUTE, "/sleep", "/collective_rpc"):
            assert status(fleet.url, route, {"type": "Sleep"}) == 404
        assert tokens(fleet.url, "m", PROMPT) == built.tokens["old"]
        fleet.snapserve("scale", 0)

    def test_two_fine_tunes_take_turns_on_one_standby(self, fleet, built):
        (standby,) = in_state(fleet.snapserve, "standby")
        report = fleet.snapserve.json("warm", "new", "--replicas", 0, "--standby", 1, *OPTIONS, "--", *VLLM)
        assert [other["pid"] for other in report["standbys"]] == [standby["pid"]]
        for name, weights in [("new", "new"), ("m", "old")] * 2:
            (replica,) = fleet.snapserve.json("scale", name, 1)["replicas"]
            assert (replica["pid"], replica["deployment"]) == (standby["pid"], name)
            assert replica["image"] == fleet.store.resolve(built.images[weights])
            assert tokens(fleet.url, name, PROMPT) == built.tokens[weights]
            assert ask(fleet.url, "/v1/completions", {"model": name, "prompt": "t1"})["model"] == name
            with request(fleet.url, "/metrics") as page:
                text = page.read().decode()
            assert set(re.findall(r'model_name="(.*?)"', text)) == {name}
            # Its canary and those two requests, and none of the other deployment's.
            for counter in ("request_success_total", "e2e_request_latency_seconds_count"):
                assert sum(map(float, re.findall(rf"^vllm:{counter}{{.*}} (\S+)$", text, re.M))) == 3
            fleet.snapserve("scale", name, 0)
        fleet.snapserve("stop", "new")
        assert [(r["pid"], r["deployment"]) for r in in_state(fleet.snapserve, "standby")] == [(standby["pid"], "m")]

    @pytest.mark.skipif(HAS_GPU, reason="the pinned copy hides damage to the store")
    def test_a_damaged_chunk_fails_the_wake_by_name_and_the_next_try_repairs_it(self, fleet, built):
        (standby,) = in_state(fleet.snapserve, "standby")
        flip_byte(fleet.store, built.images["old"], "layers.1.mlp.down_proj.weight")
        assert "layers.1.mlp.down_proj.weight" in fleet.snapserve("scale", 1, code=5).stderr
        assert [(r["pid"], r["state"]) for r in fleet.snapserve.json("ps")] == [(standby["pid"], "standby")]
        assert fleet.snapserve.json("scale", 1)["replicas"][0]["pid"] == standby["pid"]
        assert tokens(fleet.url, "m", PROMPT) == built.tokens["old"]
        fleet.snapserve("scale", 0)

    def test_a_standby_that_dies_as_it_wakes_is_replaced(self, fleet, built):
        (standby,) = in_state(fleet.snapserve, "standby")
        processes = processes_of(standby)
        processes[-1].suspend()
        processes[0].suspend()
        with fleet.snapserve.start("scale", 1) as scaling:
            assert scaling.stderr.readline() == f"{standby['id']}: weights\n"
            processes[0].kill()
            assert "did not wake" in scaling.stderr.read() and scaling.wait() == 1
        (fresh,) = wait_until(lambda: in_state(fleet.snapserve, "standby"))
        assert fleet.snapserve.json("scale", 1)["replicas"][0]["pid"] == fresh["pid"] != standby["pid"]
        assert tokens(fleet.url, "m", PROMPT) == built.tokens["old"]

    def test_a_standby_that_was_used_up_is_replaced_and_the_pool_does_not_grow(self, fleet):
        wait_until(lambda: in_state(fleet.snapserve, "standby"))
        assert len(in_state(fleet.snapserve, "serving")) == 1
        fleet.snapserve("scale", 0)
        assert [replica["state"] for replica in fleet.snapserve.json("ps")] == ["standby"]


class TestFollowingTheLoad:
    def test_a_queue_wakes_standbys_and_is_bounded_and_idleness_ends_in_none(self, fleet, built):
        policy = ["--standby", 2, "--max-replicas", 2, "--max-queue", 1, "--idle-timeout", "2s"]
        fleet.snapserve("warm", "old", "--name", "m", "--replicas", 0, *policy, *OPTIONS, "--", *VLLM)
        assert status(fleet.url, "/ready") == status(fleet.url, "/ping") == 200
        assert len(in_state(fleet.snapserve, "standby")) == 2 and not in_state(fleet.snapserve, "serving")
        with contextlib.ExitStack() as streams, ThreadPoolExecutor() as pool:
            for number in range(8):
                assert streams.enter_context(stream(fleet.url, 3900)).status == 200
                assert len(in_state(fleet.snapserve, "serving")) == 1 + number // 4
            body = {"model": "m", "prompt": PROMPT, "max_tokens": 1}
            asked = [pool.submit(status, fleet.url, "/v1/completions", body) for _ in range(2)]
            assert wait_until(lambda: [one.result() for one in asked if one.done()]) == [429]
            streams.close()
            assert sorted(one.result() for one in asked) == [200, 429]
        wait_until(lambda: [replica["state"] for replica in fleet.snapserve.json("ps")] == ["standby"] * 2)
        assert tokens(fleet.url, "m", PROMPT) == built.tokens["old"]

    def test_a_rollout_with_no_spare_fails_no_request_and_keeps_no_old_cache(self, fleet, built):
        policy = ["--standby", 0, "--max-replicas", 2, "--idle-timeout", "1h", "--max-queue", 99]
        fleet.snapserve("warm", "old", "--name", "m", *policy, *OPTIONS, "--", *VLLM)
        pids = {replica["pid"] for replica in fleet.snapserve.json("scale", 2)["replicas"]}
        with stream(fleet.url) as response:
            whole = tokens_of(response)
        with steady_load(fleet.url) as answers, stream(fleet.url) as begun_before:
            report = fleet.snapserve.json("warm", "new", "--replace", "m")
            ended = tokens_of(begun_before)
            assert (len(ended), ended[:SURE]) == (len(whole), whole[:SURE])
        assert {replica["pid"] for replica in report["replicas"]} == pids
        assert {tuple(answer[:SURE]) for answer in answers} == {tuple(each[:SURE]) for each in built.tokens.values()}
        assert [tokens(fleet.url, "m", PROMPT) for _ in range(4)] == [built.tokens["new"]] * 4

    def test_a_failed_canary_rolls_the_rollout_back(self, fleet, built):
        names = [f"model.layers.{n}.mlp.down_proj.weight" for n in range(2)]
        swap_tensors(fleet.store, *names, name=built.images["old"])
        with steady_load(fleet.url) as answers:
            said = fleet.snapserve("warm", "old", "--replace", "m", code=5).stderr
        assert "failed its canary" in said and "The rollout is undone" in said
        assert {tuple(answer[:SURE]) for answer in answers} == {tuple(built.tokens["new"][:SURE])}
        images = [replica["image"] for replica in in_state(fleet.snapserve, "serving")]
        with Image(fleet.store, images[0]) as first, Image(fleet.store, images[1]) as second:
            assert first.header.source == second.header.source == fleet.store.resolve("new")


@pytest.mark.skipif(HAS_GPU, reason="needs two ranks")
def test_20_cycles_and_plain_vllms_logprobs_at_tensor_parallel_2_without_migration(built, tmp_path):
    with command_with_copy_of(built.store, tmp_path / "store") as snapserve:
        words = ["--name", "m", "--replicas", 0, "--standby", 1, "--no-migration", *OPTIONS, "--", *VLLM, "-tp", 2]
        with ThreadPoolExecutor(1) as pool:
            plain = pool.submit(default_answer, built.store.parent / "old", tmp_path, PROMPT, ranks=2)
            url = snapserve.json("warm", "old", *words)["url"]
        cycle_20_times(snapserve, url, built.tokens["old"])
        replicas = snapserve.json("scale", 2)["replicas"]
        body = {"model": "m", "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        expected = plain.result()
        chosen = [step[str(token)] for token, step in zip(expected["tokens"], expected["logprobs"], strict=True)]
        assert [replica["started"] for replica in replicas] == ["restored"] * 2
        answers = {}
        for salt in ("one", "another"):  # A hit in the prefix cache would choose the replica, and change the rounding.
            with request(url, "/v1/completions", body | {"cache_salt": salt}) as response:
                answers[response.headers[REPLICA_HEADER]] = json.load(response)["choices"][0]["logprobs"]
        assert [answers[replica["id"]]["token_logprobs"] for replica in replicas] == [chosen] * 2
        assert "--no-migration is given" in snapserve("migrate", replicas[0]["id"], code=3).stderr


@pytest.mark.gpu
def test_a_checkpointed_standby_holds_no_gpu_memory(built, tmp_path):
    with command_with_copy_of(built.store, tmp_path / "store") as snapserve:
        words = ["warm", "old", "--name", "m", "--replicas", 0, "--standby-depth", "checkpoint", *OPTIONS]
        report = snapserve.json(*words, "--standby", 1, "--", *VLLM)
        assert report["standbys"][0]["depth"] == "checkpoint"
        cycle_20_times(snapserve, report["url"], built.tokens["old"])
        assert gpu_memory(processes_of(report["standbys"][0])) == 0
        assert gpu_memory(processes_of(snapserve.json("scale", 1)["replicas"][0])) > 100 * MIB
