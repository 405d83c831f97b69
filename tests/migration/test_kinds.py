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
ON_A_GPU += ["n-gram", "eagle", "mtp"]


def sampling(kind):
    # Drafts are accepted only once the text repeats itself, and a seed does not fix what they draw.
    is_greedy = "speculative_config" in kind.settings
    return {"temperature": 0 if is_greedy else 1, "seed": 7, "max_tokens": TOKENS, "ignore_eos": True}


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


def migrated(host, kind, levers=()):
    """An answer that was migrated in its middle, with no token recomputed."""
    for lever in ("slow", *levers):
        host.pull(lever)
    client = ask(host, kind)
    wait_until(lambda: len(client.events) > 10 or client.is_done)
    report = host.json("migrate", host.serving.id)
    host.let_go()
    assert (report["requests"], report["recomputed_tokens"]) == (1, 0), report
    return client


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
    words = [*fleets.VLLM, *kind.arguments, "--enable-prompt-tokens-details"]
    words += ["--worker-extension-cls", "tests.migration.kv_levers.Levers"]
    with host, ThreadPoolExecutor(1) as beside:
        # On a GPU, each engine compiles a recurrent model's kernels for minutes.
        plain = beside.submit(engines.run, model, "auto", use, first=stand_in_quantisation.register, **kind.settings)
        host.url = host.json("warm", model, *OPTIONS, "--standby", 1, "--", *words)["url"]
        expected = plain.result().output
        assert (host.serving.weights, host.serving.started) == ("engine image", "restored")
        wait_until(lambda: host.in_state("standby"))
        assert answer_of(migrated(host, kind)) == expected
        host.assert_nothing_leaks()

        # The first cache group is that of the first layer: a sliding window, a recurrent state, or full attention.
        without_a_group = answer_of(migrated(host, kind, levers=["drop group 0"]))
        assert without_a_group[:10] == expected[:10] and without_a_group != expected

        # In half precision a hit in the prefix cache changes the rounding, so two hits are compared.
        assert answer_of(ask(host, kind, cache_salt="kept")) == expected
        cached = answer_of(before := ask(host, kind, cache_salt="kept"))
        host("checkpoint", host.serving.id, "--name", "saved")
        host("stop", "m")
        host.url = host.json("restore", "saved", "--port", 0)["url"]
        assert answer_of(after := ask(host, kind, cache_salt="kept")) == cached
        assert cached_tokens(after) == cached_tokens(before) >= len(PROMPT) // 2
