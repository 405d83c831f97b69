"""The same options for plain vLLM and for `warm`, and the same requests to both. Then the options' files are edited."""

import http.client
import json
import re
import shutil
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from tests.checkpoints import write_adapter, write_llama
from tests.command import Command, ask, request, status, tokens, wait_until
from tests.fleet.fleets import CPU, OPTIONS, VLLM, plain_vllm

pytestmark = pytest.mark.vllm
KEY, PAGE = "s3cret", "http://page.test"
CONFIG = f"""
served-model-name: [m, alias]
root_path: /p
allowed-origins: '["{PAGE}"]'
allow-credentials: true
enable-request-id-headers: true
enable-tokenizer-info-endpoint: true
enable-offline-docs: true
enable-scale-out: true
api-key: {KEY}
chat-template: template.jinja
enable-lora: true
lora-modules: [static=static]
"""
WORDS = [*VLLM, "--sse-keep", "1", "--max_lora_rank=8", "-asc", "1", "--disable-prefix-caching", "--enforce-eager"]
WORDS += CPU
JSON = {"Content-Type": "application/json"}
AUTHORIZED = JSON | {"Authorization": f"Bearer {KEY}"}
PROMPT = {"model": "m", "prompt": "t5 t6", "max_tokens": 4, "temperature": 0}
MESSAGES = {"model": "m", "messages": [{"role": "user", "content": "t5 t6"}], "max_tokens": 4, "temperature": 0}
INPUT = {"model": "m", "input": "t5 t6", "max_output_tokens": 4, "temperature": 0}
PREFLIGHT = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
COMPARED_HEADERS = re.compile(r"access-control-.*|location|x-request-id|allow")
# They differ between two runs of plain vLLM too, but for `root`, which is the model's path.
UNCOMPARED_FIELDS = {
    "id",
    "item_id",
    "request_id",
    "created",
    "created_at",
    "completed_at",
    "system_fingerprint",
    "root",
}


def raw(method, target, body=None, headers=AUTHORIZED, version="1.1", is_chunked=False):
    """A request's bytes."""
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    if is_chunked:
        data = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in (data[:7], data[7:], b""))
    length = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(data)} if data else {}
    lines = [
        f"{name}: {value}" for name, value in ({"Host": "api.test", "X-Request-Id": "r"} | length | headers).items()
    ]
    return "\r\n".join([f"{method} {target} HTTP/{version}", *lines, "", ""]).encode() + data


def completion(body=PROMPT, headers=(), target="/v1/completions", **how):
    return raw("POST", target, body, AUTHORIZED | dict(headers), **how)


SAME_ANSWERS = {
    "completion": completion(),
    "stream with usage": completion(PROMPT | {"stream": True, "stream_options": {"include_usage": True}}),
    "a second name": completion(PROMPT | {"model": "alias"}),
    "no model": completion({"prompt": "t5", "max_tokens": 2, "temperature": 0}),
    "a null model": completion(PROMPT | {"model": None}),
    "a static adapter": completion(PROMPT | {"model": "static"}),
    "an adapter's logprobs": completion(PROMPT | {"model": "static", "logprobs": 3}),
    "a resolved adapter": completion(PROMPT | {"model": "resolved"}),
    "chat, with the template's file": completion(MESSAGES, target="/v1/chat/completions"),
    "streamed chat": completion(MESSAGES | {"stream": True}, target="/v1/chat/completions"),
    "Responses": completion(INPUT, target="/v1/responses"),
    "streamed Responses": completion(INPUT | {"stream": True}, target="/v1/responses"),
    "Messages": completion(MESSAGES, {"anthropic-version": "2023-06-01"}, "/v1/messages?beta=true"),
    "streamed Messages": completion(MESSAGES | {"stream": True}, target="/v1/messages"),
    "SageMaker": completion(target="/invocations"),
    "tokenize": completion(MESSAGES, target="/tokenize"),
    "models": raw("GET", "/v1/models"),
    "models, under the root path": raw("GET", "/p/v1/models"),
    "a completion under the root path": completion(target="/p/v1/completions"),
    "health under the root path": raw("GET", "/p/health", headers={}),
    "version under the root path": raw("GET", "/p/version", headers={}),
    "the API's description": raw("GET", "/p/docs", headers={}),
    "an unknown route": raw("GET", "/v1/nothing"),
    "a wrong method": raw("GET", "/v1/completions"),
    "a trailing slash behind a TLS proxy": completion(
        headers={"X-Forwarded-Proto": "https", "X-Forwarded-For": "192.0.2.1"}, target="/v1/completions/"
    ),
    "an escaped path": completion(target="/v1/%63ompletions"),
    "HTTP/1.0, as from nginx": completion(PROMPT | {"stream": True}, {"Connection": "close"}, version="1.0"),
    "a chunked body": completion(is_chunked=True),
    "Expect, as from curl": completion(headers={"Expect": "100-continue"}),
    "a large cookie": completion(headers={"Cookie": "a=" + "b" * 30_000}),
    "a charset": completion(headers={"Content-Type": "application/json; charset=UTF-8"}),
    "a client that accepts compression": completion(headers={"Accept-Encoding": "gzip, deflate, br"}),
    "a lower-case scheme": completion(headers={"Authorization": f"bearer {KEY}"}),
    "a byte order mark": completion(b"\xef\xbb\xbf" + json.dumps(PROMPT | {"model": "static"}).encode()),
    "Infinity, as from Python": completion(PROMPT | {"model": "alias", "unknown": float("-inf")}),
    "half an emoji, as from JavaScript": completion(PROMPT | {"user": "\ud83d"}),
    "a number as a string": completion(PROMPT | {"max_tokens": "3"}),
    "a value out of range": completion(PROMPT | {"temperature": -1}),
    "a prompt that is too long": completion(PROMPT | {"prompt": "t1 " * 5000, "stream": True}),
    "a page's request": completion(headers={"Origin": PAGE}),
    "a page's list of models": raw("GET", "/v1/models", headers=AUTHORIZED | {"Origin": PAGE}),
    "another page's list of models": raw("GET", "/v1/models", headers=AUTHORIZED | {"Origin": "http://other.test"}),
    "a preflight": raw("OPTIONS", "/v1/completions", headers=PREFLIGHT),
    "another page's preflight": raw("OPTIONS", "/v1/completions", headers=PREFLIGHT | {"Origin": "http://other.test"}),
    "OPTIONS that is no preflight": raw("OPTIONS", "/v1/completions", headers={}),
}
SAME_STATUSES = {
    "no key": raw("POST", "/v1/completions", PROMPT, JSON),
    "no key under the root path": raw("GET", "/p/v1/models", headers={}),
    "an unknown model, from a page": completion(PROMPT | {"model": "other"}, {"Origin": PAGE}),
    "a model that is no string": completion(PROMPT | {"model": 5}),
    "broken JSON": completion(b"{"),
    "no body": completion(None),
    "a form's type, as from curl": completion(headers={"Content-Type": "application/x-www-form-urlencoded"}),
    "metrics under the root path": raw("GET", "/p/metrics", headers={}),
    "the docs' script": raw("GET", "/p/static/swagger-ui-bundle.js", headers={}),
    "a probe that generates": raw("GET", "/health_generate", headers={}),
    "a stored response that is not there": raw("GET", "/v1/responses/resp_1"),
}


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items() if name not in UNCOMPARED_FIELDS}
    return list(map(comparable, value)) if isinstance(value, list) else value


def answer(url, data):
    """The status, the headers that a client acts on, and the body's JSON or events."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), 120) as connection:
        connection.sendall(data)
        with http.client.HTTPResponse(connection, method=data.split()[0].decode()) as response:
            response.begin()
            text = response.read().decode()
    headers = {name.lower(): value for name, value in response.getheaders() if COMPARED_HEADERS.fullmatch(name.lower())}
    kind = response.headers.get_content_type() if text else None
    if kind == "text/event-stream":
        lines = [line.removeprefix("data: ") for line in text.splitlines() if line and not line.startswith(":")]
        return response.status, headers, joined([json.loads(line) if line[0] == "{" else line for line in lines])
    return response.status, headers, comparable(json.loads(text)) if kind == "application/json" else text


def joined(events):
    """vLLM may merge steps into one event, so only the kinds of events, their text and the last two are compared."""
    text = "".join(re.findall(r'"(?:text|content|delta)": "(.*?)"', json.dumps(events)))
    kinds = {event if isinstance(event, str) else event.get("type") or event.get("object") for event in events}
    usage = [event["usage"] for event in events if isinstance(event, dict) and event.get("usage")]
    return text, kinds, usage[-1:]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    home = tmp_path_factory.mktemp("like")
    (folder := home / "files").mkdir()
    write_llama(folder / "tiny")
    write_adapter(folder / "static")
    (folder / "resolver").mkdir()
    config = write_adapter(folder / "resolver/resolved", seed=3) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "tiny"}))
    (folder / "template.jinja").write_text("t1 {% for m in messages %}{{ m.content }} {% endfor %}")
    (folder / "vllm.yaml").write_text(CONFIG)
    snapserve = Command(home / "store", folder=folder)
    snapserve.environment |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "TORCHDYNAMO_DISABLE": "1"}
    snapserve.environment |= {"VLLM_LORA_RESOLVER_CACHE_DIR": str(folder / "resolver")}
    words = ["tiny", *OPTIONS, "--", "--config=vllm.yaml", *WORDS]
    try:
        with plain_vllm(snapserve, ["tiny", "--config", "vllm.yaml", *WORDS]) as plain:
            report = snapserve.json("warm", *words)
            assert report["replicas"][0]["started"] == "restored"
            url = report["url"]
            yield SimpleNamespace(snapserve=snapserve, url=url, plain=plain(), folder=folder, words=words)
    finally:
        snapserve("stop")


@pytest.mark.parametrize("case", SAME_ANSWERS)
def test_the_answer_is_plain_vllms(fleet, case):
    assert answer(fleet.url, SAME_ANSWERS[case]) == answer(fleet.plain, SAME_ANSWERS[case])


@pytest.mark.parametrize("case", SAME_STATUSES)
def test_the_status_and_headers_are_plain_vllms(fleet, case):
    assert answer(fleet.url, SAME_STATUSES[case])[:2] == answer(fleet.plain, SAME_STATUSES[case])[:2]


def test_every_route_of_plain_vllm_gives_its_status(fleet):
    closed = {"/scale_elastic_ep", "/checkpoint/prepare", "/checkpoint/restore"}
    routes = {
        path: methods for path, methods in ask(fleet.plain, "/openapi.json")["paths"].items() if path not in closed
    }
    assert len(routes) > 25
    for path, methods in routes.items():
        for method in map(str.upper, methods):
            data = raw(method, re.sub("{.*}", "x", path), PROMPT | MESSAGES if method == "POST" else None)
            assert answer(fleet.url, data)[0] == answer(fleet.plain, data)[0], (method, path)


def test_adapters_are_loaded_and_unloaded_with_plain_vllms_answers(fleet):
    adapter, use = {"lora_name": "late", "lora_path": "resolver/resolved"}, PROMPT | {"model": "late"}
    for target, body in (
        *[("/v1/load_lora_adapter", adapter), ("/v1/completions", use)] * 2,
        ("/v1/load_lora_adapter", adapter | {"lora_name": "m"}),
        ("/v1/load_lora_adapter", {"lora_name": "missing", "lora_path": "/no/such/folder"}),
        ("/v1/load_lora_adapter", adapter | {"lora_path": "static", "load_inplace": True}),
        ("/v1/completions", use),
        *[("/v1/unload_lora_adapter", {"lora_name": "late"})] * 2,
    ):
        assert answer(fleet.url, completion(body, target=target)) == answer(
            fleet.plain, completion(body, target=target)
        )
    assert status(fleet.url, "/v1/completions", use, KEY) == 404


def behaviour(fleet):
    """What the config file, the template's file and the adapters' folders decide."""
    adapted = [tokens(fleet.url, name, "t5 t6", KEY)[:8] for name in ("static", "resolved")]
    return [*adapted, ask(fleet.url, "/tokenize", MESSAGES, KEY)["tokens"], tokens(fleet.url, "m", "t5 t6", KEY)]


def test_edited_files_change_nothing_and_a_held_stream_gets_keep_alives(fleet):
    fleet.before = behaviour(fleet)
    for name in ("static", "resolver/resolved"):
        other = write_adapter(fleet.folder / f"{name}.new", seed=9)
        (other / "adapter_model.safetensors").replace(fleet.folder / name / "adapter_model.safetensors")
    (fleet.folder / "template.jinja").write_text("t2 {% for m in messages %}{{ m.content }} {% endfor %}")
    (fleet.folder / "vllm.yaml").write_text(CONFIG + "override-generation-config: {max_new_tokens: 11}\n")
    long = PROMPT | {"max_tokens": 600, "ignore_eos": True, "stream": True}
    replica = psutil.Process(fleet.snapserve.json("ps")[0]["pid"])
    with request(fleet.url, "/p/v1/completions", long, KEY) as stream:
        stream.readline()
        replica.suspend()
        for _ in range(2):
            next(line for line in stream if line == b": keep-alive\n")
        replica.kill()
        assert stream.read().endswith(b"data: [DONE]\n\n")
    assert behaviour(fleet) == fleet.before
    assert "vLLM arguments and contents in the files" in fleet.snapserve("warm", *fleet.words, code=3).stderr


def test_a_rollout_takes_the_edits_and_then_needs_none_of_the_files(fleet):
    fleet.snapserve("warm", "--replace", "tiny", "--idle-timeout", "1h", *fleet.words)
    after = behaviour(fleet)
    # The resolver's adapter was loaded at run time, and such adapters stay as they are.
    assert [new == old for new, old in zip(after, fleet.before, strict=True)] == [False, True, False, False]
    for path in fleet.folder.iterdir():
        if path.name != "resolver":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.rmtree(fleet.folder / "resolver/resolved")
    fleet.snapserve("gc")
    fleet.snapserve("scale", 0)
    assert answer(fleet.url, SAME_ANSWERS["a preflight"]) == answer(fleet.plain, SAME_ANSWERS["a preflight"])
    psutil.Process(fleet.snapserve.json("ps")[0]["pid"]).kill()
    wait_until(lambda: not fleet.snapserve.json("ps"))
    assert behaviour(fleet) == after
