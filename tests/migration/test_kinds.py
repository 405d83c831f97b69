"""Each kind of weights and of request state, in a real engine. Every answer is compared with plain vLLM's."""

import dataclasses
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import kinds
from tests.command import wait_until
from tests.fleet import fleets
from tests.migration.hosts import OPTIONS, TEXT, Client, Host, chat, completion
from tests.plugin import engines, stand_in_quantisation

pytestmark = pytest.mark.vllm

PROMPT = TEXT * 3  # Longer than Qwen3-Next's block of 320 tokens, so that it can hit the prefix cache.
TOKENS = 160
SETTINGS = {"max_model_len": 4096, "dtype": "float32", "block_size": 32}
# One engine has a picture, sliding windows and a method that cannot take processed weights. That saves two starts.
MORE_SETTINGS = {"llava-on-gemma3": {"quantization": stand_in_quantisation.NAME}}
ON_A_GPU = ["awq", "gptq", "gpt-oss", "qwen3-moe", "qwen3-moe-fp8", "qwen3-next", "deepseek", "fp8-kv-cache"]
ON_A_GPU += ["n-gram", "eagle", "mtp", "qwen3-next-mtp"]


def sampling(kind):
    settings = {"temperature": 1, "seed": 7, "max_tokens": TOKENS, "ignore_eos": True}
    if "speculative_config" in kind.settings:
        # A seed does not fix what drafts draw. They are accepted only if the text repeats itself.
        settings |= {"temperature": 0, "allowed_token_ids": [70, 71]}
    return settings


def messages(kind):
    return [{"role": "user", "content": kinds.content(kind, PROMPT)}]


def plain_answer(kind, llm):
    from vllm import SamplingParams

    settings = SamplingParams(logprobs=0, **sampling(kind))
    (result,) = (llm.chat(messages(kind), settings) if kind.sees else llm.generate(PROMPT, settings))[0].outputs
    return [[token, step[token].logprob] for token, step in zip(result.token_ids, result.logprobs, strict=True)]


def ask(host, kind, **fields):
    route, body = chat(logprobs=True) if kind.sees else completion(prompt=PROMPT, logprobs=0)
    body |= sampling(kind) | {"return_token_ids": True} | ({"messages": messages(kind)} if kind.sees else {})
    return Client(host.url, route, body | fields)


def answer_of(client):
    ((_, pieces),), _ = client.answer()
    tokens, logprobs = [], []
    for piece in pieces:
        tokens += piece.get("token_ids") or []
        found = piece["logprobs"] or {}
        logprobs += found.get("token_logprobs") or [each["logprob"] for each in found.get("content", [])]
    return list(map(list, zip(tokens, logprobs, strict=True)))


def cached_tokens(client):
    return client.events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def migrated(host, kind, levers=(), requests=({},)):
    """The answers to requests that were migrated in their middle, with no token recomputed."""
    for lever in ("slow", *levers):
        host.pull(lever)
    clients = [ask(host, kind, **fields) for fields in requests]
    wait_until(lambda: all(len(client.events) > 10 or client.is_done for client in clients))
    report = host.json("migrate", host.serving.id)
    host.let_go()
    assert (report["requests"], report["recomputed_tokens"]) == (len(clients), 0), report
    return list(map(answer_of, clients))


def warm(host, model, kind, *more):
    words = [*fleets.VLLM, *kind.arguments, "--enable-prompt-tokens-details", *more]
    words += ["--worker-extension-cls", "tests.migration.kv_levers.Levers"]
    host.url = host.json("warm", model, *OPTIONS, "--standby", 1, "--", *words)["url"]
    wait_until(lambda: host.in_state("standby"))


@pytest.mark.parametrize(
    "name", ["llava-on-gemma3", "mamba2-hybrid", *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU)]
)
def test_it_is_restored_stands_by_moves_without_recomputing_and_is_checkpointed(name, store, tmp_path):
    kind = kinds.with_eagle_head(kinds.Kind("llama"), tmp_path / "head") if name == "eagle" else kinds.KINDS[name]
    kind = dataclasses.replace(kind, settings=SETTINGS | kind.settings | MORE_SETTINGS.get(name, {}))
    model, use = kinds.write(kind, tmp_path / "model"), functools.partial(plain_answer, kind)
    store.root.mkdir(exist_ok=True)
    host = Host(store.root)
    host.environment["PYTHONPATH"] += f"{os.pathsep}{stand_in_quantisation.write_plugin(tmp_path / 'plugin')}"
    with host, ThreadPoolExecutor(1) as beside:
        # On a GPU, each engine compiles a recurrent model's kernels for minutes.
        plain = beside.submit(engines.run, model, "auto", use, first=stand_in_quantisation.register, **kind.settings)
        warm(host, model, kind)
        expected = plain.result().output
        assert (host.serving.weights, host.serving.started) == ("engine image", "restored")
        assert migrated(host, kind) == [expected]
        host.assert_nothing_leaks()

        # The first cache group is that of the first layer: a sliding window, a recurrent state, or full attention.
        (without_a_group,) = migrated(host, kind, levers=["drop group 0"])
        assert without_a_group[:10] == expected[:10] and without_a_group != expected

        # In half precision a hit in the prefix cache changes the rounding, so two hits are compared.
        assert answer_of(ask(host, kind, cache_salt="kept")) == expected
        cached = answer_of(before := ask(host, kind, cache_salt="kept"))
        host("checkpoint", host.serving.id, "--name", "saved")
        host("stop", "m")
        host.url = host.json("restore", "saved", "--port", 0)["url"]
        assert (host.serving.started, host.serving.building) == ("restored", {})
        assert answer_of(after := ask(host, kind, cache_salt="kept")) == cached
        assert cached_tokens(after) == cached_tokens(before) >= len(PROMPT) // 2


WITH_DRAFTS = {
    "mamba2": ("mamba2-hybrid-n-gram", 24, []),
    "mamba2-uncached": ("mamba2-hybrid-n-gram", 24, ["--no-enable-prefix-caching", "--no-async-scheduling"]),
    "gated-delta": ("qwen3-next-n-gram", 4, []),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", WITH_DRAFTS)
def test_a_recurrent_state_moves_however_many_drafts_its_last_step_accepted(case, store, tmp_path):
    name, streams, more = WITH_DRAFTS[case]
    kind = kinds.KINDS[name]
    room = {"max_num_seqs": streams, "kv_cache_memory_bytes": "256M"}
    kind = dataclasses.replace(kind, settings=SETTINGS | kind.settings | room)
    # The lengths of 24 span a block of Mamba 2, so at any moment some are near its end.
    requests = [{"prompt": PROMPT[3 * number :], "max_tokens": 400} for number in range(streams)]
    store.root.mkdir(exist_ok=True)
    with Host(store.root) as host:
        warm(host, kinds.write(kind, tmp_path / "model"), kind, *more)
        undisturbed = [ask(host, kind, **fields) for fields in requests]
        expected = list(map(answer_of, undisturbed))
        for _ in range(3):
            assert migrated(host, kind, requests=requests) == expected
        host.assert_nothing_leaks()
        assert migrated(host, kind, ["no step without drafts"], requests) != expected
