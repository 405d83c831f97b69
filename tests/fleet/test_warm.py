"""`warm` and its companions, with real vLLM replicas. On a GPU they share it."""

import asyncio
import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import numpy as np
import psutil
import pytest

from snapserve.api.commands import Stop
from snapserve.engine import gpus
from snapserve.errors import SnapserveError
from snapserve.processes import criu, maps
from snapserve.rpc import channel, client, unix
from snapserve.snapshot.image import Image
from snapserve.snapshot.store import Store
from tests.checkpoints import flip_byte, llama_tensors, place_of, write_llama
from tests.command import ask, metrics, request, status, tokens, wait_until
from tests.conftest import HAS_GPU
from tests.fleet.fleets import CPU, FORKED, OPTIONS, VLLM, command_with_copy_of, default_tokens, plain_vllm
from tests.hub_models import MINILM
from tests.images import engine_names, swap_tensors
from tests.plugin import engines

pytestmark = pytest.mark.vllm

KEY, NOBODY = "s3cret", 65534
PROMPT = engines.PROMPTS[0]
LONG = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4000, "ignore_eos": True, "stream": True, "n": 4}


@pytest.fixture
def snapserve(tiny_store, tmp_path):
    with command_with_copy_of(tiny_store.store, tmp_path / "store") as command:
        yield command


def belongings(snapserve):
    """The processes of a store's replicas and agent, and the sockets and shared memory that they use."""
    (agent,) = [process for process in snapserve.processes() if "snapserve.controller.daemon" in process.cmdline()]
    processes = [agent, *agent.children(recursive=True)]
    commands = " ".join(word for process in processes for word in process.cmdline())
    paths = set(map(Path, re.findall(r'/[^" ]*/snapserve-\w{8}\b', commands)))
    paths |= {Path(m.path) for p in processes for m in p.memory_maps() if re.match(r"/dev/shm/\w+$", m.path)}
    return processes, [*paths, *snapserve.home.glob("run/*/agent.sock")]


def as_nobody(folder, check):
    if not (pid := os.fork()):
        try:
            os.chdir(folder)
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            check()
            os._exit(0)
        except BaseException as error:
            os.write(2, repr(error).encode())
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="class")
def fleet(tiny_store, tmp_path_factory):
    with command_with_copy_of(tiny_store.store, tmp_path_factory.mktemp("fleet") / "store") as snapserve:
        if HAS_GPU:  # CUDA takes the start of a UUID, and vLLM does not.
            snapserve.environment["CUDA_VISIBLE_DEVICES"] = gpus.usable_gpus()[0][:12]
        words = [tiny_store.model, "--name", "tiny", "--api-key", KEY, *OPTIONS, "--", *VLLM]
        report = snapserve.json("warm", "--replicas", 2, *words)
        yield SimpleNamespace(snapserve=snapserve, url=report["url"], report=report, words=words)


class TestTwoReplicas:
    """These share one deployment, and the last ones take it apart."""

    def test_both_are_restored_from_what_snapshot_built_and_give_the_default_loaders_tokens(self, fleet, tiny_store):
        for replica in fleet.report["replicas"]:
            assert (replica["state"], replica["weights"]) == ("serving", "engine image")
            assert list(replica["phases"]) == ["read", "processes", *["context"] * HAS_GPU, "weights", "canary"]
            assert tokens(fleet.url, "tiny", PROMPT, KEY) == tiny_store.expected

    def test_they_map_one_copy_of_the_weights(self, fleet):
        assert fleet.snapserve("logs", "agent").stdout.count("Filled and verified") == 1
        if HAS_GPU:
            assert "which is now pinned" in fleet.snapserve("logs", "agent").stdout
            return
        arenas = []
        for replica in fleet.report["replicas"]:
            for process in psutil.Process(replica["pid"]).children(recursive=True):
                smaps = Path(f"/proc/{process.pid}/smaps").read_text()
                arenas += re.findall(r"(\d+) +/memfd:snapserve-arena.*?Anonymous: +(\d+) kB", smaps, re.S)
        assert len(arenas) == 2 and arenas[0] == arenas[1] and arenas[0][1] == "0"

    def test_the_gateway_passes_on_vllms_api(self, fleet):
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "t5 t6"}], "max_tokens": 8, "temperature": 0}
        whole = ask(fleet.url, "/v1/chat/completions", chat, KEY)["choices"][0]["message"]["content"]
        with request(fleet.url, "/v1/chat/completions", chat | {"stream": True}, KEY) as response:
            *events, last = [line[6:].strip() for line in response if line.startswith(b"data: ")]
        assert last == b"[DONE]"
        assert "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events) == whole
        assert ask(fleet.url, "/tokenize", {"prompt": "t7 t9"}, KEY)["tokens"] == [7, 9]
        assert [model["max_model_len"] for model in ask(fleet.url, "/v1/models", key=KEY)["data"]] == [4096]
        assert ask(fleet.url, "/version")["version"] == importlib.metadata.version("vllm")
        assert status(fleet.url, "/v1/completions", {"model": "tiny", "prompt": "t1", "temperature": -1}, KEY) == 400
        assert status(fleet.url, "/v1/completions", {"model": "other", "prompt": "t1"}, KEY) == 404

    def test_the_key_is_needed_except_for_probes(self, fleet):
        for key in (None, "wrong"):
            assert status(fleet.url, "/v1/completions", {"model": "tiny", "prompt": "t1"}, key) == 401
            assert (
                status(fleet.url, "/v1/models", key=key) == status(fleet.url, "/tokenize", {"prompt": "t1"}, key) == 401
            )
        assert status(fleet.url, "/ready") == status(fleet.url, "/health") == 200
        assert not any(KEY in " ".join(process.cmdline()) for process in belongings(fleet.snapserve)[0])

    def test_a_busy_replica_is_passed_over_and_a_client_that_leaves_is_cancelled(self, fleet):
        def metric(name):
            with request(fleet.url, "/metrics") as page:
                return sum(map(float, re.findall(rf"^vllm:{name}{{.*replica=.*}} (\S+)$", page.read().decode(), re.M)))

        before = metric("generation_tokens_total")
        with request(fleet.url, "/v1/completions", LONG, KEY) as stream:
            stream.readline()
            busy = stream.headers["X-Snapserve-Replica"]
            for _ in range(3):
                with request(fleet.url, "/tokenize", {"prompt": "t1"}, KEY) as other:
                    assert other.headers["X-Snapserve-Replica"] != busy
            assert [replica["id"] for replica in fleet.snapserve.json("ps") if replica["running"]] == [busy]
        wait_until(
            lambda: not any(r["running"] for r in fleet.snapserve.json("ps")) and not metric("num_requests_running")
        )
        assert 0 < metric("generation_tokens_total") - before < LONG["max_tokens"] * LONG["n"]

    def test_repeating_warm_changes_nothing(self, fleet):
        before = fleet.snapserve.json("ps")
        assert fleet.snapserve("warm", "--replicas", 2, *fleet.words).stdout == fleet.url + "\n"
        assert fleet.snapserve.json("warm", *fleet.words[3:])["deployment"] == "tiny"
        assert fleet.snapserve.json("ps") == before

    def test_other_weights_under_a_running_name_are_refused(self, fleet, tmp_path):
        other = write_llama(tmp_path / "other", llama_tensors(seed=1))
        assert "running with other weights" in fleet.snapserve("warm", other, *fleet.words[1:], code=3).stderr

    def test_a_replica_that_dies_is_restarted_while_the_other_serves(self, fleet, tiny_store):
        victim = fleet.snapserve.json("ps")[0]
        processes = psutil.Process(victim["pid"]).children(recursive=True)
        psutil.Process(victim["pid"]).kill()
        for _ in range(4):
            assert tokens(fleet.url, "tiny", PROMPT, KEY) == tiny_store.expected
        (again,) = wait_until(
            lambda: [r for r in fleet.snapserve.json("ps") if r["restarts"] and r["state"] == "serving"]
        )
        assert (again["id"], again["weights"]) == (victim["id"], "engine image") and not alive(processes)
        assert fleet.snapserve("logs", victim["id"]).stdout.count("from process image") == 2

    def test_the_metrics_have_counted_all_that(self, fleet):
        found = metrics(fleet.url)
        assert (found["replicas", "tiny", "serving"], found["standbys", "tiny", "context"]) == (2, 0)
        assert (found["failures_total", "replica"], found["failures_total", "stream"]) == (1, 0)
        assert found["load_phase_seconds_count", "tiny", "start", "weights"] >= 3
        assert found["load_phase_seconds_sum", "tiny", "start", "processes"] > 0 < found["loaded_bytes_total", "store"]

    @pytest.mark.skipif(Path("/proc/self/uid_map").read_text().split()[2] == "1", reason="needs real root")
    def test_another_user_can_neither_control_the_agent_nor_read_its_memory(self, fleet):
        processes, paths = belongings(fleet.snapserve)
        home, agent = fleet.snapserve.home, paths[-1].relative_to(fleet.snapserve.home)
        private = [f"/proc/{p.pid}/{name}" for p in processes for name in ("mem", "environ", "fd/0")]
        private += [channel.log_file(Path(), "agent"), *(path for path in paths if path.name != "agent.sock")]

        def is_shut_out():
            for path in private:
                with pytest.raises(PermissionError):
                    os.open(path, os.O_RDONLY)
            with pytest.raises(SnapserveError, match="belongs to another user"):
                client.connect(Path())

        def is_hung_up_on():
            with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionError):
                connection.connect(str(agent))
                unix.send(connection, Stop(name=None))
                assert connection.recv(1) == b""

        home.chmod(0o755)
        as_nobody(home, is_shut_out)
        for path in (agent, agent.parent):
            (home / path).chmod(0o777)
        as_nobody(home, is_hung_up_on)
        assert len(fleet.snapserve.json("ps")) == 2

    def test_a_second_deployment_builds_its_image_and_is_routed_to_by_name(self, fleet, tiny_store, tmp_path):
        other = write_llama(tmp_path / "other", llama_tensors(seed=1))
        report = fleet.snapserve.json(
            "warm", other, *OPTIONS, "--name", "b", "--", *VLLM, "--served-model-name", "x", "y"
        )
        (replica,) = report["replicas"]
        assert (report["url"], replica["weights"], replica["started"]) == (fleet.url, "engine image", "restored")
        # A fine-tune shares the first model's process image.
        assert list(replica["building"]) == ["engine image"]
        assert metrics(fleet.url)["load_phase_seconds_count", "b", "start", "engine image"] == 1
        assert tokens(fleet.url, "y", PROMPT) == default_tokens(other, tmp_path) != tiny_store.expected
        assert tokens(fleet.url, "tiny", PROMPT, KEY) == tiny_store.expected
        assert [model["id"] for model in ask(fleet.url, "/v1/models")["data"]] == ["x", "y"]
        assert status(fleet.url, "/v1/completions", {"model": "tiny", "prompt": "t1"}) == 401
        assert "Several deployments" in fleet.snapserve("scale", 1, code=3).stderr
        fleet.snapserve("stop", "b")
        assert {replica["deployment"] for replica in fleet.snapserve.json("ps")} == {"tiny"}

    def test_scaling_down_lets_a_stream_finish_and_scaling_up_serves_again(self, fleet, tiny_store):
        with request(fleet.url, "/v1/completions", LONG | {"max_tokens": 1000, "n": 1}, KEY) as stream:
            stream.readline()
            with fleet.snapserve.start("scale", 0) as scaling:
                assert stream.read().endswith(b"data: [DONE]\n\n")
                scaling.communicate()
        assert scaling.returncode == 0 and fleet.snapserve.json("ps") == []
        assert status(fleet.url, "/ready") == status(fleet.url, "/v1/completions", LONG, KEY) == 503
        assert len(fleet.snapserve.json("scale", "tiny", 1)["replicas"]) == 1
        assert tokens(fleet.url, "tiny", PROMPT, KEY) == tiny_store.expected

    def test_stop_leaves_nothing_behind(self, fleet):
        processes, paths = belongings(fleet.snapserve)
        assert len(processes) > 3 and len(paths) > 1
        fleet.snapserve("stop")
        assert not alive(processes) and not any(path.exists() for path in paths)
        with pytest.raises(OSError, match="refused"):
            status(fleet.url, "/health")


def test_an_embedding_model_has_a_canary_too(snapserve, tiny_store):
    snapserve.environment |= FORKED
    report = snapserve.json("warm", tiny_store.model, "--name", "e", *OPTIONS, "--", *VLLM, "--runner", "pooling")
    (replica,) = report["replicas"]
    with Image(Store(snapserve.home), replica["image"]) as image:
        assert image.header.canary.route == "/pooling" and len(image.header.canary.values) == 256
    assert len(ask(report["url"], "/v1/embeddings", {"model": "e", "input": "t5 t6"})["data"][0]["embedding"]) == 256


@pytest.mark.skipif(HAS_GPU, reason="only on a CPU does snapserve choose the length")
def test_a_real_embedding_model_gets_its_own_length_and_a_longer_one_is_refused_with_the_cause(snapserve):
    snapserve.environment |= FORKED
    # With a deployment, the agent and its fork server outlive the start that fails.
    snapserve("warm", "tiny", "--replicas", 0, *OPTIONS, "--", *VLLM)
    said = snapserve("warm", MINILM, *OPTIONS, "--", "--max-model-len", 512, code=1).stderr
    assert "max_model_len (512) is greater than the derived" in said
    url = snapserve.json("warm", MINILM, *OPTIONS)["url"]
    snapserve("stop", "tiny")
    texts = ["A cat sleeps.", "The kitten is napping.", "Interest rates rose."]
    cat, kitten, rates = (each["embedding"] for each in ask(url, "/v1/embeddings", {"input": texts})["data"])
    assert np.dot(cat, kitten) > 0.5 > 0.2 > np.dot(cat, rates)
    assert ask(url, "/v1/models")["data"][0]["max_model_len"] == 256


@pytest.mark.gpu
def test_a_draft_model_is_stored_too_so_its_folder_can_go(snapserve, tiny_store, tmp_path):
    draft = {"model": str(write_llama(tmp_path / "draft")), "method": "draft_model", "num_speculative_tokens": 2}
    words = [tiny_store.model, "--name", "d", "--replicas", 0, *OPTIONS, "--", *VLLM, "-sc", json.dumps(draft)]
    url = snapserve.json("warm", *words)["url"]
    shutil.rmtree(tmp_path / "draft")
    snapserve("scale", 1)
    assert tokens(url, "d", PROMPT)[:2] == tiny_store.expected[:2]
    with request(url, "/metrics") as page:
        assert re.search(r"^vllm:spec_decode_num_accepted_tokens_total{.*} [1-9]", page.read().decode(), re.M)


def test_two_swapped_tensors_fail_the_canary(snapserve, tiny_store):
    store = Store(snapserve.home)
    swap_tensors(store, "model.layers.0.mlp.down_proj.weight", "model.layers.1.mlp.down_proj.weight")
    snapserve("verify")
    with snapserve.start("warm", "--json", *OPTIONS, "--", *VLLM) as warm:
        said = warm.stderr.read()
        report = json.load(warm.stdout)
    assert "the engine image failed its canary" in said
    assert report["replicas"][0]["weights"] == "source image"
    assert tokens(report["url"], "tiny", PROMPT) == tiny_store.expected
    assert "failed its canary" in snapserve.json("inspect", engine_names(store)[0])["refused"]


def test_a_flipped_byte_with_no_source_to_repair_it_fails_and_names_the_tensor(snapserve):
    store = Store(snapserve.home)
    store.set_name("tiny", store.resolve("tiny"), origin="/gone")
    tensor = "layers.1.mlp.down_proj.weight"
    # In bfloat16 the two images share this chunk, and a second flip would mend it.
    for image in {place_of(store, image, tensor): image for image in ("tiny", *engine_names(store))}.values():
        flip_byte(store, image, tensor)
    assert tensor in snapserve("warm", "tiny", *OPTIONS, "--", *VLLM, code=5).stderr
    wait_until(lambda: not snapserve.processes(), 30)


def test_a_cramped_host_serves_with_a_warning_each_and_turns_a_flood_away(snapserve, tiny_store, tmp_path):
    """An ordinary user, 64 MB of /dev/shm, no locked memory, 256 open files, and a store with no O_DIRECT."""
    (ram := tmp_path / "ram").mkdir()
    cramped = snapserve.confined(
        f"mount -t tmpfs -o size=64m none /dev/shm; mount -t ramfs none {ram}; cp -r {snapserve.home} {ram}/store; "
        "ulimit -l 0; ulimit -n 256"
    )
    cramped.environment["SNAPSERVE_HOME"] = str(ram / "store")

    async def one(session):
        body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
        async with session.post(f"{url}/completions", json=body | {"ignore_eos": True}) as response:
            answer = await response.json()
            return answer["choices"][0]["token_ids"][0] if response.ok else answer["error"]["message"]

    async def flood():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as session:
            return set(await asyncio.gather(*(one(session) for _ in range(300))))

    with cramped.start("warm", "--foreground", *OPTIONS, "--", *VLLM) as warm:
        try:
            url = warm.stdout.readline().strip()
            assert url, warm.stderr.read()
            refusal = "The gateway is at its limit of 256 open files. Try again, or raise its `ulimit -Hn`."
            assert asyncio.run(flood()) == {tiny_store.expected[0], refusal}
            assert tokens(url, "tiny", PROMPT) == tiny_store.expected
            assert not any(count for key, count in metrics(url).items() if key[0] == "failures_total")
        finally:
            warm.terminate()
        said = warm.stderr.read()
    assert re.search("serving.*restored +engine image", said)
    few_files, no_direct = re.findall("Warning: .*", said)
    assert "256 files" in few_files and "O_DIRECT" in no_direct


def test_without_criu_replicas_are_forked_from_one_import_and_one_line_says_why(snapserve, tiny_store):
    snapserve = snapserve.confined(f"mount --bind /dev/null {os.path.realpath(criu.find(os.environ['PATH']).path)}")
    said = snapserve("warm", "--replicas", 2, *OPTIONS, "--", *VLLM)
    assert said.stderr.count("starts without a process image, because CRIU 4.2 or later is not installed") == 1
    assert tokens(said.stdout.strip(), "tiny", PROMPT) == tiny_store.expected
    processes = belongings(snapserve)[0]
    (parent,) = [p for p in processes if "snapserve_vllm.fork_server" in p.cmdline() and os.getpgid(p.pid) == p.ppid()]
    libraries = {area for area in maps.read(parent.pid) if "libtorch" in area.path}
    for replica in snapserve.json("ps"):
        assert replica["started"] == "forked" and list(replica["phases"]) == ["imports", "weights", "warm-up", "canary"]
        top = psutil.Process(replica["pid"])
        (core,) = [child for child in top.children() if "EngineCore" in child.cmdline()[0]]
        for process in (top, core):
            # A process that imported torch for itself would have it at other addresses.
            assert process != parent and libraries and libraries <= set(maps.read(process.pid))

    # Forked engines end with their agent too. The gateway is stopped, or it would start another agent.
    (gateway,) = [process for process in processes if "snapserve.gateway.daemon" in process.cmdline()]
    gateway.suspend()
    processes[0].kill()
    try:
        wait_until(lambda: alive(processes) == [gateway], 30)
    finally:
        gateway.kill()


def test_when_the_agent_is_killed_its_engines_end_and_a_new_agent_takes_the_stream_over(snapserve):
    body = LONG | {"max_tokens": 600, "n": 1, "stream_options": {"include_usage": True}}
    with snapserve.start("warm", "--foreground", *OPTIONS, "--name", "tiny", "--", *VLLM) as warm:
        url = warm.stdout.readline().strip()
        processes, paths = belongings(snapserve)
        (gateway,) = [process for process in processes if "snapserve.gateway.daemon" in process.cmdline()]
        with request(url, "/v1/completions", body) as stream:
            stream.readline()
            processes[0].kill()
            *_, usage, last = [line[6:].strip() for line in stream if line.startswith(b"data: ")]
        assert (json.loads(usage)["usage"]["completion_tokens"], last) == (600, b"[DONE]")
        assert "Resumed a stream" in snapserve("logs", "gateway").stdout
        wait_until(lambda: alive(processes) == [gateway], 30)
        assert len(paths) > 1 and [path.name for path in paths if path.exists()] == ["agent.sock"]
        warm.terminate()
        assert warm.wait() == 0
    wait_until(lambda: not snapserve.processes(), 30)


@pytest.mark.parametrize(("replicas", "code"), [(0, 0), (1, 130)], ids=["when ready", "while starting"])
def test_sigterm_ends_a_foreground_deployment(snapserve, replicas, code):
    with snapserve.start("warm", "--foreground", "--replicas", replicas, *OPTIONS, "--", *VLLM) as warm:
        (warm.stderr if replicas else warm.stdout).readline()
        warm.send_signal(signal.SIGTERM)
        assert warm.wait() == code
    assert snapserve.json("ps") == []
    wait_until(lambda: not snapserve.processes(), 30)


def test_a_start_that_fails_says_why_and_leaves_nothing(snapserve):
    assert "--no-such-option" in snapserve("warm", *OPTIONS, "--", "--no-such-option", code=1).stderr
    assert "not ready after 0.5 s" in snapserve("warm", *OPTIONS, "--timeout", 0.5, code=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in snapserve("warm", "--port", taken.getsockname()[1], code=3).stderr
    wait_until(lambda: not snapserve.processes(), 30)


def test_plain_vllm_serve_restores_what_snapshot_built(snapserve, tiny_store, capfd):
    snapserve.environment["TORCHDYNAMO_DISABLE"] = "1"  # Or a CPU's sampler compiles for a minute.
    with plain_vllm(snapserve, [str(tiny_store.model), "--load-format", "snapserve", *VLLM, *CPU]) as url:
        assert tokens(url(), str(tiny_store.model), PROMPT) == tiny_store.expected
    assert "snapserve: Restored and verified rank0" in "".join(capfd.readouterr())
