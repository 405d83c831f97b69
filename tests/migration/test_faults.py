"""Requests that crash real engines, cores that hang, and streams whose weights or adapters have changed."""

import contextlib
import http.client
import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from snapserve.snapshot.image import Image
from snapserve.snapshot.packs import ChunkIndex, list_packs
from snapserve.snapshot.store import Store
from tests.checkpoints import write_adapter
from tests.command import ask, metrics, request, status, tokens, wait_until
from tests.conftest import HAS_GPU
from tests.migration.hosts import TEXT, chat, completion, finished, kill, under_way, undisturbed
from tests.migration.levers import CRASHING_LENGTH

pytestmark = pytest.mark.vllm
BYSTANDERS = [completion(300), chat(300, n=2, temperature=1, seed=7), completion(300, stream=False)] * 2
# No header can carry this id, so the request has no journal.
RESPONSE = {"model": "m", "input": TEXT, "temperature": 0, "ignore_eos": True, "request_id": "my id"}
needs_lora = pytest.mark.skipif(HAS_GPU, reason="these engines have no LoRA")


@pytest.fixture(scope="module")
def running(new_host):
    host = new_host()
    host.environment["IMPATIENT_AGENT"] = "1"
    with host:
        host.warm("--replicas", 2)
        host.expected = undisturbed(host, BYSTANDERS)
        yield host


@pytest.fixture
def host(running):
    running.let_go()
    yield running
    running.let_go()


def serving(host, count):
    """Waits, without a command that would start them."""
    return wait_until(lambda: len(found := host.in_state("serving")) == count == len(host.json("ps")) and found)


def failures(host, kind):
    return metrics(host.url)["failures_total", kind]


def deaths_after(host, least):
    """The count once the agent has seen so many, and its lone replica serves again."""
    wait_until(lambda: failures(host, "replica") >= least, 30)
    serving(host, 1)
    return failures(host, "replica")


def has_failed(client):
    with contextlib.suppress(AssertionError, OSError, http.client.HTTPException):
        return not client.answer()
    return True


def core_of(replica):
    (core,) = [child for child in psutil.Process(replica.pid).children() if "EngineCore" in child.name()]
    return core


def test_a_request_that_crashes_engines_is_refused_after_two_deaths_and_the_others_finish(host):
    sent = []
    transport = openai.DefaultHttpxClient(trust_env=False, event_hooks={"request": [sent.append]})
    sdk = openai.OpenAI(base_url=host.url, api_key="none", http_client=transport)
    clients = under_way(host, BYSTANDERS)
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="crashes the engine"):
            sdk.completions.create(model="m", prompt="a", max_tokens=CRASHING_LENGTH, extra_body={"ignore_eos": True})
    assert len(sent) == 2 and finished(host, clients) == host.expected
    assert sum(replica.restarts for replica in serving(host, 2)) == 2 == failures(host, "replica")
    assert failures(host, "request") == 1


def test_on_a_lone_replica_so_is_one_of_a_route_that_cannot_be_resumed(host):
    def text(length):
        return ask(host.url, "/v1/responses", RESPONSE | {"max_output_tokens": length})["output"][0]["content"]

    host("scale", 1)
    expected, before, clients = text(100), failures(host, "replica"), under_way(host, BYSTANDERS[:1])
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(text, 100)
        wait_until(lambda: host.serving.running == 2)
        crashing = pool.submit(status, host.url, "/v1/responses", RESPONSE | {"max_output_tokens": CRASHING_LENGTH})
        wait_until(lambda: failures(host, "replica") > before)
        host.let_go("slow")
        assert (crashing.result(), bystander.result()) == (400, expected)
    assert finished(host, clients) == host.expected[:1] and deaths_after(host, before + 2) == before + 2


def test_a_stream_that_crashes_engines_ends_with_that_error_and_its_repeat_gets_it_at_once(host):
    serving(host, 1)
    before, (route, body) = failures(host, "replica"), completion(CRASHING_LENGTH)
    with request(host.url, route, body) as response:
        error = next(json.loads(line[6:])["error"] for line in response if line.startswith(b'data: {"error"'))
    assert error["code"] == 400 == status(host.url, route, body)
    assert deaths_after(host, before + 2) == before + 2


def test_a_long_step_is_waited_for(host):
    (replica,), clients = serving(host, 1), under_way(host, BYSTANDERS[:1])
    host.pull("long step")
    time.sleep(12)  # Longer than it takes this agent to find a hang.
    host.let_go()
    assert finished(host, clients) == host.expected[:1] and host.serving.pid == replica.pid


def test_a_deadlocked_core_is_replaced_and_its_streams_go_on(host):
    """On a GPU, run it alone. Other engines' kernels would count as this core's work."""
    host("scale", 1)
    (replica,), clients = serving(host, 1), under_way(host, BYSTANDERS[:3])
    host.pull("deadlock")
    wait_until(lambda: failures(host, "hang"), 120)
    host.let_go()
    assert finished(host, clients) == host.expected[:3] and host.serving.pid != replica.pid
    assert "its core has done nothing" in host("logs", "agent").stdout


def test_an_order_fails_as_its_core_dies_and_the_replica_keeps_trying_to_come_back(host):
    (replica,) = serving(host, 1)
    host.pull("no start")
    (core := core_of(replica)).suspend()
    with host.start("checkpoint", replica.id) as command:
        time.sleep(1.5)
        core.kill()
        # The agent may end the API server before that has answered.
        assert re.search("its core has died|its process does not answer", command.communicate()[1])
    wait_until(lambda: [r for r in host.in_state("failed") if r.restarts > replica.restarts + 1 and r.error])
    host.let_go()
    assert serving(host, 1)[0].id == replica.id and undisturbed(host, BYSTANDERS[:1]) == host.expected[:1]


def load(host, folder, **fields):
    return status(host.url, "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(folder)} | fields)


@needs_lora
def test_an_adapter_that_is_replaced_changes_no_running_stream_and_its_folder_can_go(host, tmp_path):
    host("scale", 2)
    assert load(host, write_adapter(tmp_path / "first")) == 200
    assert load(host, tmp_path / "first") == 400 and load(host, tmp_path / "none", lora_name="b") == 404
    requests = [completion(200, model="a")] * 2
    first = undisturbed(host, requests)
    clients = under_way(host, requests)
    assert load(host, write_adapter(tmp_path / "second", seed=5), load_inplace=True) == 200
    shutil.rmtree(tmp_path)
    kill(host.in_state("serving")[0])
    host.let_go("slow")
    # One of the two has lost its replica, and no other has the adapter that it began with.
    assert [each.answer() for each in clients if not has_failed(each)] == first[:1]
    serving(host, 2)
    second = undisturbed(host, requests)
    assert second[0] == second[1] != first[0]


@needs_lora
def test_a_replica_that_cannot_load_an_adapter_does_not_serve(host):
    store, before = Store(host.home), failures(host, "start")
    (listed,) = [model for model in ask(host.url, "/v1/models")["data"] if model["id"] == "a"]
    with Image(store, listed["root"].rpartition("/")[2]) as image:
        index = ChunkIndex(list_packs(store))
        (pack,), (offset,) = index.find(image.manifest.rows["name"][-1:])
    with index.packs[pack].open("r+b") as file:
        file.seek(offset)
        file.write(b"damage")
    kill(host.in_state("serving")[0])
    wait_until(lambda: failures(host, "start") > before)
    assert "cannot load its LoRA adapters" in host("logs", "agent").stdout and len(host.in_state("serving")) == 1
    assert status(host.url, "/v1/unload_lora_adapter", {"lora_name": "a"}) == 200
    serving(host, 2)
    assert status(host.url, *completion(model="a")) == 404


def test_a_stream_is_resumed_neither_on_nor_from_weights_that_were_changed_in_place(host):
    def is_cut_by_a_kill(client, replica):
        before = host("logs", "gateway").stdout.count("has other weights")
        kill(replica)
        host.let_go("slow")
        return has_failed(client) and host("logs", "gateway").stdout.count("has other weights") == before + 1

    def stream_on(replica):
        """Streams that begin on the other replica are left."""
        while True:
            (client,) = under_way(host, BYSTANDERS[:1])
            if [each.id for each in host.in_state("serving") if each.running] == [replica.id]:
                return client
            client.leave()
            wait_until(lambda: not any(each.running for each in host.in_state("serving")))

    host("scale", 2)
    changed, plain = serving(host, 2)
    host.pull(f"change weights {changed.id}")
    wait_until(lambda: len({tuple(tokens(host.url, "m", "a")) for _ in range(2)}) == 2)
    assert is_cut_by_a_kill(stream_on(plain), plain)
    serving(host, 2)
    assert is_cut_by_a_kill(stream_on(changed), changed)
