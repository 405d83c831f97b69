"""`warm --ray`, with real Ray and vLLM. Ray's GPUs are logical. The tests share one cluster, and use it up in order."""

import http.client
import os
import shutil

import psutil
import pytest

from tests import buckets
from tests.checkpoints import llama_tensors
from tests.cluster import clusters
from tests.cluster.clusters import MODEL
from tests.command import Command, ask, request, samples, status, tokens, wait_until
from tests.fleet.fleets import FORKED
from tests.migration.hosts import (
    TEXT,
    VLLM,
    Client,
    chat,
    completion,
    finished,
    tuned,
    under_way,
    undisturbed,
    write_byte_llama,
)
from tests.plugin import engines

pytestmark = pytest.mark.vllm

GATEWAY, OTHER_URL = {"snapserve/gateway": "true"}, "http://192.0.2.5:8000/v1"
LOAD = [completion(240), chat(240, temperature=1, seed=7)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with clusters.cluster(tmp_path_factory.mktemp("ray"), 5) as cluster:
        cluster.hosts[2].entry += ["prlimit", "--nofile=4000"]
        cluster.ray.join(*cluster.hosts[1:3], gpus=1)
        cluster.show_model(cluster.ray.head)
        words = ["warm", MODEL, "--name", "m", "--replicas", 2, "--ray", "auto", "--host", "0.0.0.0", "--", *VLLM]
        cluster.environment = cluster.environment | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        cluster.started = cluster(*words)
        cluster.url = cluster.started.stdout.strip()
        with cluster.ray.head.entered():
            cluster.expected = undisturbed(cluster, LOAD)
        yield cluster


def test_replicas_on_several_nodes_give_plain_vllms_tokens_and_the_model_was_read_and_built_once(cluster, plain_tokens):
    replicas, said = cluster.ps(), cluster.started.stderr
    assert [(r["node"], r["state"], r["weights"]) for r in replicas] == [
        (f"host{n}", "serving", "engine image") for n in (1, 2)
    ]
    assert said.count(f"Reading {MODEL}") == 1 and cluster.free_gpus() == 0
    assert "from host0 to 2 nodes" in said and said.count(": imports") == 2
    assert [replica["started"] for replica in replicas] == ["restored"] * 2
    assert cluster.url == "http://192.0.2.1:8000/v1"
    # A node reports that its last request has ended only with its next heartbeat.
    wait_until(lambda: cluster.on(cluster.hosts[2]).json("ps") == cluster.ps())
    assert [tokens(cluster.url, "m", engines.PROMPTS[0]) for _ in range(2)] == [plain_tokens] * 2
    assert all(cluster.scheduled(replica["id"]) for replica in replicas)
    with request(cluster.url, "/metrics") as page:
        text = page.read().decode()
    assert all(f'replica="{r["id"]}"' in text for r in replicas) and samples(text)["failures_total", "start"] == 0
    assert samples(cluster.on(cluster.hosts[2])("metrics").stdout)["received_bytes_total", "image", "tcp"] > 0
    with request(cluster.url, "/metrics?scope=cluster") as page:
        of_all = samples(page.read().decode())
    assert [of_all["node_up", f"host{n}"] for n in range(3)] == [1] * 3
    assert of_all["received_bytes_total", "image", "host2", "tcp"] > 0 == of_all["queue_depth", "m", "host0"]


def test_a_node_with_a_low_limit_warns_once(cluster):
    (warning,) = [line for line in cluster.started.stderr.splitlines() if "may open" in line]
    assert "Warning, on host2: A process may open 4000 files" in warning


def test_logs_come_from_every_node(cluster):
    assert {line.split(" | ")[0] for line in cluster("logs", "-n", 1).stdout.splitlines()} == {"m-0", "m-1"}
    assert "Restored m-1" in cluster("logs", "m-1").stdout and "agent@host2 | " in cluster("logs", "agent").stdout
    assert "no log of nothing" in cluster("logs", "nothing", code=4).stderr


def test_asking_for_more_than_the_cluster_has_says_what_is_missing(cluster):
    said = cluster("scale", 5, "--timeout", 3, code=1).stderr
    assert "lacks 1 GPU on one node for each of 3 of its 5 replicas. The cluster has 2 in all" in said
    assert "Waiting for room, or for Ray's autoscaler" in said
    wait_until(lambda: [replica["state"] for replica in cluster.ps()] == ["serving"] * 2, 20)


def test_killing_the_controller_fails_no_stream_and_its_successor_finds_every_replica(cluster):
    before, clients = cluster.ps(), under_way(cluster, LOAD)
    (controller,) = cluster.processes(cluster.ray.head, "ray::ControllerActor")
    controller.kill()
    assert status(cluster.url, "/v1/completions", completion(1, stream=False)[1]) == 200
    assert [(r["id"], r["pid"], r["state"]) for r in cluster.ps()] == [(r["id"], r["pid"], "serving") for r in before]
    assert finished(cluster, clients) == cluster.expected and cluster.free_gpus() == 0


def test_a_migrated_replica_stands_by_with_no_gpu_reserved_until_it_wakes(cluster, tmp_path):
    requests = [*LOAD, completion(240, model=tuned(cluster, tmp_path))]
    shutil.rmtree(tmp_path / "adapter")
    expected = undisturbed(cluster, requests)
    assert undisturbed(cluster, requests[-1:] * 4) == expected[-1:] * 4 != expected[:1] * 4
    # The counts are up to a second old.
    wait_until(lambda: not any(replica["running"] for replica in cluster.ps()), 20)
    clients = under_way(cluster, requests)
    wait_until(lambda: sum(replica["running"] for replica in cluster.ps()) == len(requests), 20)
    source = max(cluster.ps(), key=lambda replica: replica["running"])
    cluster.let_go("scheduled *")
    report = cluster.json("migrate", source["id"])
    assert (report["requests"], report["recomputed_tokens"]) == (source["running"], 0) and report["bytes"]
    assert finished(cluster, clients) == expected and not cluster.prefills()
    assert [r["id"] for r in cluster.in_state("standby")] == [source["id"]] and cluster.free_gpus() == 1
    assert source["pid"] in [r["pid"] for r in cluster.json("scale", 2)["replicas"] if r["id"] == source["id"]]
    assert cluster.free_gpus() == 0


def test_a_node_that_joins_gets_the_image_from_its_peers_and_takes_over_as_a_labelled_gateway(cluster):
    clients, new = under_way(cluster, LOAD), cluster.hosts[3]
    cluster.ray.join(new, gpus=2, labels=GATEWAY)
    cluster.ray.join(cluster.hosts[4], labels=GATEWAY)
    kinds = {"source", "engine", "process", "files"}
    wait_until(lambda: {image["kind"] for image in cluster.on(new).json("ls")} == kinds, 60)
    # The head's gateway drains.
    assert finished(cluster, clients) == cluster.expected
    wait_until(lambda: not cluster.processes(cluster.ray.head, "snapserve.gateway.daemon"), 30)
    cluster.url = cluster.json("scale", 2)["url"]
    assert cluster.url == "http://192.0.2.4:8000/v1" and undisturbed(cluster, LOAD) == cluster.expected


def test_a_gateway_drains_on_sigterm(cluster):
    clients = under_way(cluster, LOAD)
    (gateway,) = cluster.processes(cluster.hosts[3], "snapserve.gateway.daemon")
    gateway.terminate()
    wait_until(lambda: status(cluster.url, "/ready") == 503, 4)
    assert finished(cluster, clients) == cluster.expected
    wait_until(lambda: not gateway.is_running(), 30)
    assert cluster.json("scale", 2)["url"] == cluster.url and status(cluster.url, "/ready") == 200


def test_a_node_that_ray_drains_hands_every_gateways_streams_over_with_their_kv_and_is_replaced(cluster):
    long = [completion(900)] * 2  # Or they would be left to finish.
    clients = under_way(cluster, long) + [Client(OTHER_URL, *each) for each in long]
    wait_until(lambda: all(each.events for each in clients) and [r["running"] for r in cluster.ps()] == [2, 2])
    cluster.let_go("scheduled *")
    cluster.drain_through_ray(cluster.hosts[1], 20)
    wait_until(lambda: "host1" not in [replica["node"] for replica in cluster.ps()], 20)
    assert "2 moved (0 of them recomputed)" in cluster.log("coordinator")
    # Two of them have not moved.
    first, *others = finished(cluster, clients)
    assert others == [first] * 3 and not cluster.prefills()
    wait_until(lambda: [r["node"] for r in cluster.in_state("serving")] == ["host2", "host3"])


def test_a_lost_gateway_loses_only_its_own_connections(cluster):
    clients, lost = under_way(cluster, LOAD), Client(OTHER_URL, *LOAD[0])
    wait_until(lambda: lost.events)
    (gateway,) = cluster.processes(cluster.hosts[4], "snapserve.gateway.daemon")
    gateway.kill()
    assert finished(cluster, clients) == cluster.expected
    with pytest.raises((AssertionError, OSError, http.client.HTTPException)):
        lost.answer()
    wait_until(lambda: not any(replica["running"] for replica in cluster.ps()), 20)


def test_a_lost_nodes_streams_are_resumed_and_its_replica_is_replaced(cluster):
    clients = under_way(cluster, LOAD)
    wait_until(lambda: [replica["running"] for replica in cluster.ps()] == [1, 1], 5)
    cluster.let_go("scheduled *")
    cluster.hosts[2].kill()
    assert finished(cluster, clients) == cluster.expected and cluster.prefills()
    wait_until(lambda: [replica["node"] for replica in cluster.in_state("serving")] == ["host3"] * 2)
    assert undisturbed(cluster, [completion(model="tuned")] * 2)


def test_scaling_down_moves_streams(cluster):
    clients = under_way(cluster, LOAD)
    cluster.let_go("scheduled *")
    assert "Moved 1 request" in cluster("scale", 1).stderr
    assert finished(cluster, clients) == cluster.expected and not cluster.prefills()


def test_restore_adds_a_replica_with_the_checkpoints_cache_on_the_node_that_has_it(cluster):
    written = cluster.json("checkpoint", cluster.serving["id"], "--name", "saved")
    report = cluster.on(cluster.hosts[3]).json("restore", "saved")
    assert (report["deployment"], report["blocks_left_out"]) == ("m", 0)
    assert report["blocks"] == written["blocks"] > 0
    assert [replica["node"] for replica in cluster.in_state("serving")] == ["host3"] * 2
    assert undisturbed(cluster, LOAD) == cluster.expected


def test_a_standbys_own_gpu_is_reserved_again_though_ray_would_give_another(cluster):
    cluster("scale", 0)
    source = """
import asyncio
from snapserve_ray.reservations import Reservations
async def main(node, held=Reservations()):
    found = [await held.reserve_slots(name, {"GPU": 1}, node, ["1"]) for name in ("first", "second")]
    print(json.dumps([*found, await held.slots("first")]))
    await held.release("first")
asyncio.run(main(next(n["NodeID"] for n in ray.nodes() if n["NodeManagerHostname"] == "host3")))
"""
    assert cluster.ray.python(source) == [True, False, ["1"]]


def test_a_rollout_serves_new_weights_and_files_without_migration_and_an_idle_deployment_wakes(cluster, tmp_path):
    before, other = cluster.json("scale", 1)["replicas"], write_byte_llama(tmp_path / "other", llama_tensors(seed=1))
    clients = under_way(cluster, LOAD)
    (template := tmp_path / "template.jinja").write_text("abc")
    words = ["--no-migration", "--idle-timeout", "1s", "--", *VLLM, "--chat-template", template]
    (head := cluster.on(cluster.ray.head)).environment = cluster.environment | FORKED
    with head.start("warm", other, "--replace", "m", *words) as rollout:
        wait_until(lambda: [replica["id"] for replica in cluster.in_state("draining")] == [before[0]["id"]])
        assert finished(cluster, clients) == cluster.expected
        assert "Traceback" not in rollout.communicate()[1] and rollout.returncode == 0
    (standby,) = wait_until(lambda: cluster.in_state("standby"), 30)
    assert undisturbed(cluster, LOAD[:1]) != cluster.expected[:1] and [r["pid"] for r in cluster.ps()] == [
        standby["pid"]
    ]
    assert ask(cluster.url, "/tokenize", {"messages": [{"role": "user", "content": TEXT}]})["count"] == len("abc")
    assert undisturbed(cluster, [completion(8, model="tuned")])


def test_a_model_in_a_bucket_is_fetched_with_the_commands_keys(cluster, tmp_path, monkeypatch):
    """No node has them in its own environment."""
    with buckets.server(tmp_path, monkeypatch):
        publisher, asker = Command(tmp_path / "store"), cluster.on(cluster.ray.head)
        asker.environment = asker.environment | {n: v for n, v in os.environ.items() if n.startswith("AWS_")}
        for seed, (name, model) in enumerate({"far": "s3://models/prod/far", "near": "near"}.items(), 2):
            image = publisher.json("snapshot", write_byte_llama(tmp_path / name, llama_tensors(seed)))["id"]
            publisher("push", name, "--to", "s3://models/prod")
            assert asker.json("warm", model, "--replicas", 0)["deployment"] == name
            assert asker.json("stop", name) == {"stopped": [name]} and image in asker("ls", "--json").stdout
            asker.environment["SNAPSERVE_REMOTE"] = "s3://models/prod"
        assert "has no image 'none'" in asker("warm", "s3://models/prod/none", "--name", "x", code=4).stderr


def test_a_drained_node_is_left_empty_and_stopping_or_sigterm_to_a_foreground_warm_leaves_only_the_images(cluster):
    last = cluster.hosts[3]
    wait_until(lambda: [replica["state"] for replica in cluster.ps()] == ["standby"], 30)
    assert cluster.on(last).json("drain", "--deadline", "1s")["replicas"] == []
    assert cluster.ps() == []
    assert "has no node elsewhere" in cluster("drain", "elsewhere", code=4).stderr
    assert cluster.json("stop") == {"stopped": ["m"]} and cluster.json("ps") == []
    with cluster.start("warm", "bytes", "--ray", "auto", "--replicas", 0, "--foreground") as foreground:
        assert foreground.stdout.readline().startswith("http://127.0.0.1:8000")
        psutil.Process(foreground.pid).children()[0].terminate()
        assert foreground.wait(60) == 0
    wait_until(
        lambda: not [p for w in ("snapserve.", "snapserve_", "Actor", "VLLM") for p in cluster.processes(last, w)], 60
    )
    assert cluster.free_gpus() == 2 and not any(image["damaged"] for image in cluster.on(last).json("verify"))
