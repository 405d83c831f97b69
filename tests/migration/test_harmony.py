"""vLLM has code of its own for gpt-oss's streams. They must move and resume as any other model's do."""

import json

import pytest

from tests.command import ask, wait_until
from tests.fleet import fleets
from tests.migration import sdks
from tests.migration.hosts import OPTIONS, Host, kill

pytestmark = pytest.mark.vllm

NOTE = {"type": "function", "name": "note", "parameters": {"type": "object"}, "strict": False}
VLLM = [*fleets.VLLM, "--dtype", "float32", "--enable-auto-tool-choice", "--tool-call-parser", "openai"]
VLLM += ["--reasoning-parser", "openai_gptoss", "--worker-extension-cls", "tests.migration.kv_levers.Levers"]


def test_responses_give_the_same_events_through_a_migration_and_a_kill_and_stay_stored(store, tmp_path):
    from tests.migration import harmony_model

    cases = {
        "an answer": (sdks.responses, harmony_model.ANSWERS, {}),
        "a tool call": (sdks.responses, harmony_model.CALLS_THE_TOOL, {"tools": [NOTE]}),
    }
    model = harmony_model.write(tmp_path / "model")
    store.root.mkdir(exist_ok=True)
    host = Host(store.root)
    host.environment |= fleets.FORKED
    with host:
        host.url = host.json("warm", model, *OPTIONS, "--standby", 1, "--", *VLLM, *harmony_model.ARGUMENTS)["url"]
        undisturbed = {name: sdks.Reader(host.url, *case) for name, case in cases.items()}
        expected = {name: reader.events() for name, reader in undisturbed.items()}
        thought, answer = expected["an answer"][-1]["response"]["output"]
        assert thought["content"][0]["text"] == harmony_model.REASONING
        assert answer["content"][0]["text"] == harmony_model.ANSWER
        _, call = expected["a tool call"][-1]["response"]["output"]
        assert json.loads(call["arguments"]) == {"words": harmony_model.NOTE}

        wait_until(lambda: host.in_state("standby"))
        host.pull("slow")
        readers = {name: sdks.Reader(host.url, *case) for name, case in cases.items()}
        wait_until(lambda: all(len(reader.received) > 8 for reader in readers.values()))
        report = host.json("migrate", host.serving.id)
        assert (report["requests"], report["recomputed_tokens"]) == (2, 0)
        # The second item has then begun.
        wait_until(lambda: all(len(reader.received) > 65 for reader in readers.values()))
        serving = host.serving
        assert serving.running == 2
        kill(serving)
        host.let_go()
        for name, reader in readers.items():
            assert reader.events() == expected[name], name

        first = readers["an answer"].received[-1]["response"]
        body = {"model": "m", "input": "And then?", "previous_response_id": first["id"], "max_output_tokens": 16}
        before = ask(host.url, "/v1/responses", body)["usage"]["input_tokens"]
        host("migrate", host.serving.id)
        assert ask(host.url, "/v1/responses", body)["usage"]["input_tokens"] == before > first["usage"]["input_tokens"]
