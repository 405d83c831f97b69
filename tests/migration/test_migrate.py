"""`migrate` and `scale` on one host, with real vLLM. Every answer is compared with that of an undisturbed run."""

import json
import os
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import snapserve
from snapserve.migration.messages import MIGRATION_ROUTE
from snapserve.migration.stream_messages import STREAM_HEADER
from tests.command import ask, metrics, request, status, wait_until
from tests.conftest import HAS_GPU
from tests.fleet.fleets import FORKED
from tests.migration import sdks
from tests.migration.hosts import LORA, TEXT, Client, chat, completion, finished, kill, tuned, under_way, undisturbed

pytestmark = pytest.mark.vllm

SEEDED = {"temperature": 1, "seed": 7}
ENDING = {"ignore_eos": False}
WORDS = {
    "type": "object",
    "properties": {"words": {"type": "string", "pattern": "^[a-z]{150}$"}},
    "required": ["words"],
}
# Without `strict`, vLLM does not hold the arguments to the schema, and the call ends after a few tokens.
TOOL = {
    "type": "function",
    "function": {"name": "note", "parameters": WORDS | {"additionalProperties": False}, "strict": True},
}
CASES = {
    "completion": completion(),
    "completion, not streamed": completion(stream=False, logprobs=2),
    "chat": chat(),
    "chat, not streamed": chat(stream=False, **SEEDED),
    "seeded": completion(top_k=40, top_p=0.9, **SEEDED),
    "penalties": completion(frequency_penalty=0.7, presence_penalty=0.5, repetition_penalty=1.3),
    "logprobs": chat(logprobs=True, top_logprobs=3),
    "n of 3": completion(n=3, **SEEDED),
    "two prompts": completion(prompt=[TEXT, TEXT[::-1]], echo=True),
    "a long stop string": completion(200, structured_outputs={"regex": "ab{150}c{20}"}, stop="b" * 150, **ENDING),
    "multi-byte characters": completion(200, structured_outputs={"regex": "[漢😀é]{55}"}, **SEEDED, **ENDING),
    "a schema": chat(220, structured_outputs={"json": TOOL["function"]["parameters"]}, **ENDING),
    "a tool call": chat(260, tools=[TOOL], tool_choice={"type": "function", "function": {"name": "note"}}, **ENDING),
}
PAIR = [completion(), chat(n=2, **SEEDED)]
STEPS = ["PREPARE", "COPY", "HOLD", "ADOPT", "COMMIT", "WARM"]


@pytest.fixture(scope="module")
def running(new_host):
    with new_host() as host:
        host.warm("--replicas", 2)
        host.expected = undisturbed(host, PAIR)
        yield host


@pytest.fixture
def host(running):
    """One replica serves, and one stands by."""
    running.let_go()
    # A test that failed may have left requests running.
    wait_until(lambda: not any(replica.running for replica in running.in_state("serving")), 60)
    if not (len(running.in_state("serving")) == len(running.in_state("standby")) == 1):
        running("scale", 2)
        running("migrate", running.in_state("serving")[0].id)
    yield running
    running.let_go()


def test_no_client_notices_a_batch_going_there_and_back(host):
    expected = dict(zip(CASES, undisturbed(host, CASES.values()), strict=True))
    assert re.search("漢.*😀", json.dumps(expected["multi-byte characters"], ensure_ascii=False))
    assert '"name": "note"' in json.dumps(expected["a tool call"])
    assert expected["a long stop string"][0][0][1][-1]["stop_reason"] == "b" * 150
    # On a busy machine, a shorter answer could end before the second migration, even under the lever `slow`.
    assert not [case for case, (_, usage) in expected.items() if usage["completion_tokens"] < 120]
    host("scale", 2)
    host("migrate", host.in_state("serving")[0].id)
    *clients, unseeded = under_way(host, [*CASES.values(), completion(temperature=1)])
    first, before = host.serving.id, Counter(metrics(host.url))
    for _ in range(2):
        with host.stopped_before("PREPARE", "migrate", host.serving.id) as command:
            host.let_go("scheduled *")
        report = json.loads(command.out)
        assert (report["requests"], report["recomputed_tokens"], report["left"]) == (len(CASES) + 1, 0, 0), command.err
        assert set(wait_until(lambda to=report["destination"]: host.scheduled(to))) == {1}
    assert report["destination"] == first
    assert report["paths"] in ([["same-gpu"], ["gpu-to-gpu"]] if HAS_GPU else [["host-memory"]])
    counted = Counter(metrics(host.url)) - before
    assert counted["moved_requests_total", "copied"] == 2 * (len(CASES) + 1)
    assert counted["migration_pause_seconds_count",] == counted["load_phase_seconds_count", "m", "wake", "canary"] == 2
    assert counted["received_bytes_total", "kv", "local"] > report["bytes"]
    for (case, answer), found in zip(expected.items(), finished(host, clients), strict=True):
        assert found == answer, case
    assert unseeded.answer()[1]["completion_tokens"] == 160 == len(unseeded.events) - 1
    request_id = unseeded.events[0]["id"].removeprefix("cmpl-")
    (line,) = wait_until(lambda: re.findall(f".*{request_id}.*", host("logs", "access").stdout), 30)
    assert json.loads(line)["replicas"][::2] == [first, first]
    host.assert_nothing_leaks()


def test_shared_blocks_move_once_and_the_prefix_cache_follows(host):
    earlier = {"model": "m", "prompt": TEXT[::-1] * 3, "max_tokens": 1}
    ask(host.url, "/v1/completions", earlier)
    clients = under_way(host, [completion(prompt=TEXT * 10, cache_salt="same")] * 4)
    report = snapserve.migrate(host.serving.id, store=host.home)
    tokens = report.bytes / (2 * 2 * 256 * 4)
    assert report.requests == 4 and 10 * len(TEXT) < tokens < 10 * len(TEXT) + 4 * (160 + 32)
    assert len({each.text() for each in (host.let_go("slow") or clients)}) == 1
    usage = ask(host.url, "/v1/completions", earlier)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] - 32


def test_each_turn_goes_to_the_replica_with_its_cache_also_after_that_has_moved_or_been_restored(host):
    def turn(prompt):
        with request(host.url, "/v1/completions", {"model": "m", "prompt": prompt, "max_tokens": 1}) as answer:
            usage = json.load(answer)["usage"]
            cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
            return answer.headers["X-Snapserve-Replica"], usage["prompt_tokens"] - cached

    host("scale", 2)
    before = Counter(metrics(host.url))
    opening = "A conversation. " + TEXT * 2
    home, _ = turn(opening)
    for turns in (1, 2, 3):
        replica, computed = turn(opening + TEXT * turns)
        assert replica == home and computed <= len(TEXT) + 32
    destination = host.json("migrate", home)["destination"]
    host("scale", 2)
    for _ in range(2):
        replica, computed = turn(opening + TEXT * 3)
        assert replica == destination and computed <= 32
    counted = Counter(metrics(host.url)) - before
    assert (counted["routed_requests_total", "m", "hit"], counted["time_to_first_token_seconds_count", "m"]) == (5, 6)
    host("checkpoint", destination, "--name", "conversation")
    restored = host.json("restore", "conversation")["replica"]
    assert {replica for replica, computed in (turn(opening + TEXT * 3) for _ in range(6)) if computed <= 32} == {
        *(destination, restored)
    }


def test_scaling_down_moves_requests_and_leaves_one_that_cannot_move_to_finish(host):
    host("scale", 2)
    clients = under_way(host, PAIR * 2)
    said = host("scale", 1).stderr
    assert "Moved 2 requests" in said and "Recomputing" not in said and not any(each.is_done for each in clients)
    assert finished(host, clients) == host.expected * 2
    scored = [completion(prompt_logprobs=1, stream=False)]
    expected = undisturbed(host, scored)
    host("scale", 2)
    clients = under_way(host, scored)
    report = host.json("migrate", next(replica.id for replica in host.in_state("serving") if replica.running))
    assert (report["requests"], report["left"]) == (0, 1) and finished(host, clients) == expected
    wait_until(lambda: host.in_state("standby"))


def test_responses_and_messages_give_the_same_events_through_a_scale_down_a_migration_and_a_kill(host):
    expected = {name: sdks.Reader(host.url, *case).events() for name, case in sdks.CASES.items()}
    for name, kind in sdks.TYPICAL_EVENTS.items():
        assert json.dumps(expected[name]).count(kind) > 50, name
    host("scale", 2)
    host.pull("slow")
    readers = {name: sdks.Reader(host.url, *case) for name, case in sdks.CASES.items()}
    wait_until(lambda: all(len(reader.received) > 8 for reader in readers.values()))
    assert re.search("Moved [1-9]", said := host("scale", 1).stderr) and "Recomputing" not in said
    report = host.json("migrate", host.serving.id)
    assert (report["requests"], report["recomputed_tokens"]) == (len(readers), 0)
    before = metrics(host.url)["moved_requests_total", "resumed"]
    kill(host.serving)
    host.let_go("slow")
    for name, reader in readers.items():
        assert reader.events() == expected[name], name
    assert metrics(host.url)["moved_requests_total", "resumed"] == before + len(readers)

    # The stored response is the one that the client saw, although three replicas gave its items other ids.
    last = readers["a response"].received[-1]["response"]
    stored = ask(host.url, f"/v1/responses/{last['id']}")
    assert (stored["created_at"], stored["output"][0]["id"]) == (last["created_at"], last["output"][0]["id"])


def test_a_stored_response_outlives_its_replica(host):
    def respond(**fields):
        body = {"model": "m", "input": "And then?", "max_output_tokens": 12, "temperature": 0}
        return ask(host.url, "/v1/responses", body | fields)

    def going_on_from(response):
        found = respond(previous_response_id=response["id"])
        return found["usage"]["input_tokens"], found["output"][0]["content"]

    first = respond(input=TEXT)
    second = respond(previous_response_id=first["id"])
    expected = going_on_from(second)
    assert expected[0] > second["usage"]["total_tokens"] > first["usage"]["total_tokens"]
    in_background = respond(input=TEXT, background=True)
    wait_until(lambda: ask(host.url, f"/v1/responses/{in_background['id']}")["status"] == "incomplete")
    assert going_on_from(in_background) == going_on_from(first)
    host("migrate", host.serving.id)
    assert going_on_from(second) == expected and going_on_from(in_background) == going_on_from(first)
    assert ask(host.url, f"/v1/responses/{first['id']}") == first
    assert status(host.url, "/v1/responses", {"model": "m", "input": "a", "previous_response_id": "resp_0"}) == 404
    assert respond(request_id="resp_mine")["id"] == "resp_mine"


def test_a_new_replica_takes_half_the_requests_and_their_shared_prefix_and_nothing_comes_back(host):
    requests = [completion(300, prompt=TEXT * 2 + str(number), cache_salt="shared") for number in range(12)]
    expected = [answer[0] for answer in undisturbed(host, requests)]
    clients, before = under_way(host, requests), Counter(metrics(host.url))
    host("scale", 2)
    wait_until(lambda: [replica.running for replica in host.in_state("serving")] == [6, 6], 30)
    assert [answer[0] for answer in finished(host, clients)] == expected
    moved = Counter(metrics(host.url)) - before
    assert (moved["moved_requests_total", "copied"], moved["moved_requests_total", "recomputed"]) == (6, 0)
    host.assert_nothing_leaks()


def test_a_replica_that_is_about_to_preempt_gives_requests_to_one_with_room(host):
    clients, source = under_way(host, [completion(400)] * 3), host.serving.id
    host("scale", 2)
    assert {replica.running for replica in host.in_state("serving")} == {3, 0}
    host.pull(f"nearly full {source}")
    wait_until(lambda: all(replica.id == source or replica.running for replica in host.in_state("serving")), 30)
    host.let_go()
    assert finished(host, clients) == undisturbed(host, [completion(400)]) * 3
    host.assert_nothing_leaks()


@pytest.mark.skipif(HAS_GPU, reason="the lever writes to a buffer on the host")
def test_a_dropped_block_is_detected_and_would_have_changed_the_answer(host):
    clients, source = under_way(host, PAIR), host.serving.id
    host.pull("drop a block")
    assert "did not arrive as they were sent" in host("migrate", source, code=5).stderr
    assert host.serving.id == source and finished(host, clients) == host.expected
    wait_until(lambda: host.in_state("standby"))
    clients = under_way(host, PAIR[:1])
    host.pull("drop a block")
    host.pull("check nothing")
    host("migrate", source)
    assert finished(host, clients) != host.expected[:1]


@pytest.mark.gpu
def test_between_gpus_that_cannot_read_each_other_blocks_go_through_the_host(host):
    clients = under_way(host, PAIR)
    host.pull("out of reach")
    report = host.json("migrate", host.serving.id)
    assert (report["requests"], report["recomputed_tokens"]) == (2, 0) and finished(host, clients) == host.expected


@pytest.mark.parametrize("step", STEPS)
def test_a_preemption_and_a_client_that_leaves_disturb_nobody_else(host, step):
    *clients, leaving = under_way(host, [*PAIR, completion(2000)])
    with host.stopped_before(step, "migrate", host.serving.id) as command:
        leaving.leave()
        host.pull("preempt")
        wait_until(lambda: not (host.levers / "preempt").exists())
    assert command.returncode == 0, command.err
    assert finished(host, clients) == host.expected
    host.assert_nothing_leaks()


@pytest.mark.parametrize("fault", ["COPY", "HOLD", "lose the answer to ADOPT"])
def test_after_a_full_destination_or_a_lost_answer_the_source_goes_on_and_a_retry_works(host, fault):
    clients, source = under_way(host, PAIR), host.serving.id
    (destination,) = {replica["id"] for replica in host.json("scale", 2)["replicas"]} - {source}
    with host.stopped_before(fault.split()[-1], "migrate", source, "--to", destination) as command:
        host.pull(fault if " " in fault else f"full {destination}")
    assert command.returncode == 1 and ("in time" if " " in fault else "has room for 0") in command.err
    host.let_go("[fl]*")
    assert {replica.id: replica.running for replica in host.in_state("serving")} == {source: 2, destination: 0}
    host.assert_nothing_leaks(but=source)
    assert host.json("migrate", source, "--to", destination)["requests"] == 2
    assert finished(host, clients) == host.expected
    host.assert_nothing_leaks()


@pytest.mark.parametrize("step", STEPS)
def test_killing_either_end_loses_no_stream(host, step):
    """First the destination, and then, in the retry, the source."""
    clients, source = under_way(host, PAIR), host.serving
    for victim in ("destination", "source"):
        with host.stopped_before(step, "migrate", source.id):
            kill(source if victim == "source" else host.serving)
        assert finished(host, clients) == host.expected
        if victim == "destination":
            host("scale", 1)
            clients, source = under_way(host, PAIR), host.serving
    host.assert_nothing_leaks()


def test_requests_that_have_only_just_begun_outlive_their_replica_whose_place_a_standby_takes(host):
    """Some have their head by then, and no journal yet."""
    requests, stop = [completion(2), chat(2, n=2, temperature=1, seed=1)], threading.Event()
    expected, answers, (standby,) = undisturbed(host, requests), [], host.in_state("standby")

    def keep_asking(kind):
        while not stop.is_set():
            answers.append(Client(host.url, *requests[kind]).answer() == expected[kind])

    with ThreadPoolExecutor(16) as pool:
        asking = [pool.submit(keep_asking, number % 2) for number in range(16)]
        try:
            wait_until(lambda: len(answers) > 50, 60)
            kill(host.serving)
        finally:
            stop.set()
    assert not [each.result() for each in asking if each.exception()] and all(answers)
    wait_until(lambda: [replica.pid for replica in host.in_state("serving")] == [standby.pid], 10)
    assert len(host.json("ps")) == 1


def test_if_that_standby_dies_too_a_new_replica_starts(host):
    clients, dead, (standby,) = under_way(host, PAIR), host.serving, host.in_state("standby")
    os.killpg(standby.pid, signal.SIGSTOP)
    kill(dead)
    wait_until(lambda: standby.id in [replica.id for replica in host.in_state("starting")], 10)
    kill(standby)
    assert finished(host, clients) == host.expected and host.serving.pid not in (dead.pid, standby.pid)


def test_the_streams_of_a_lone_replica_wait_for_it_to_start_again(host):
    expected = undisturbed(host, CASES.values())
    host("scale", 1)
    wait_until(lambda: not host.in_state("standby"))
    clients = under_way(host, CASES.values())
    # Only its core, so that the API server lives to tell its clients of an error.
    (core,) = [child for child in psutil.Process(host.serving.pid).children() if "EngineCore" in child.name()]
    core.kill()
    for case, answer, found in zip(CASES, expected, finished(host, clients), strict=True):
        assert found == answer, case


def test_wrong_requests_are_refused_with_the_cause(host):
    source, (standby,) = host.serving.id, host.in_state("standby")
    assert (
        f"Running now: {min(source, standby.id, key=lambda name: int(name[2:]))}" in host("migrate", "x", code=4).stderr
    )
    assert "to itself" in host("migrate", source, "--to", source, code=3).stderr
    assert "is a standby" in host("migrate", standby.id, code=3).stderr
    assert "cannot be reached" in host("migrate", source, "--to", "127.0.0.1:1", code=1).stderr
    assert "not a time" in host("migrate", source, "--deadline", "soon", code=2).stderr
    assert host.serving.id == source


def test_a_client_gets_vllms_own_errors_and_reaches_neither_orders_nor_journal(host):
    for route in (MIGRATION_ROUTE, "/scale_elastic_ep", "/%73cale_elastic_ep"):
        assert status(host.url, route, {"type": "Release"}) == 404
    (client,) = under_way(host, [completion(request_id="unwanted")])
    assert status(host.url, "/inference/v1/abort_requests", {"request_ids": ["cmpl-unwanted-0"]}) == 200
    assert finished(host, [client])[0][0][0][1][-1]["finish_reason"] == "abort"
    body = {"model": "m", "prompt": "a", "max_tokens": 1, "kv_transfer_params": {"x": 1}}
    for route in ("/v1/completions", "/tokenize"):
        with request(host.url, route, body, headers={STREAM_HEADER: "held:mine"}) as response:
            assert json.load(response).keys() & {"choices", "tokens"}
    assert status(host.url, "/v1/completions", body | {"max_tokens": 10**6}) == 400
    assert ask(host.url, "/v1/completions", body | {"request_id": "mine"})["id"] == "cmpl-mine"


@pytest.mark.gpu
def test_a_lone_request_in_half_precision_moves_with_its_adapter(new_host, tmp_path):
    with new_host() as host:
        host.warm("--replicas", 1, "--standby", 1, vllm=LORA)
        requests = [completion(model=tuned(host, tmp_path))]
        expected, plain = undisturbed(host, requests), undisturbed(host, [completion()])
        clients = under_way(host, requests)
        assert host.json("migrate", host.serving.id)["requests"] == 1
        assert finished(host, clients) == expected != plain


def test_waiting_and_half_prefilled_requests_move_with_their_adapter_at_tensor_parallel_2(new_host, tmp_path):
    narrow = ["--max-num-seqs", 2, "--max-num-batched-tokens", 16]
    ranks = 1 if HAS_GPU else 2
    with new_host() as host:
        host.environment |= FORKED
        host.warm("--replicas", 1, "--standby", 1, vllm=[*narrow, "-tp", ranks])
        requests = [
            completion(300, model="m" if HAS_GPU else tuned(host, tmp_path)),
            completion(8, prompt=TEXT * 16),
            completion(100),
        ]
        expected = undisturbed(host, requests)
        assert expected[0] != expected[2]
        clients, source = under_way(host, requests[:1]), host.serving.id
        clients.append(Client(host.url, *requests[1]))
        wait_until(lambda: host.scheduled(source).count(15) > 3 * ranks)
        clients.append(Client(host.url, *requests[2]))
        wait_until(lambda: host.serving.running == 3)
        with host.stopped_before("PREPARE", "migrate", source) as command:
            host.let_go("scheduled *")
        report = json.loads(command.out)
        assert (report["requests"], report["recomputed_tokens"]) == (3, 0) and not clients[1].events
        assert finished(host, clients) == expected
        whole = sum(answer[1]["total_tokens"] for answer in expected)
        assert sum(host.scheduled(report["destination"])) / ranks < whole - len(TEXT) - 4 * 15
        host.assert_nothing_leaks()
