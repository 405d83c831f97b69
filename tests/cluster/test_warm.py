"""`warm --ray`, with real Ray and vLLM. Ray's GPUs are logical. The tests share one cluster, and use it up in order."""

import pytest

from tests.cluster import clusters
from tests.cluster.clusters import MODEL
from tests.command import request, status, tokens, wait_until
from tests.migration.hosts import VLLM, chat, completion, finished, tuned, under_way, undisturbed
from tests.plugin import engines

pytestmark = pytest.mark.vllm

LOAD = [completion(240), chat(240, temperature=1, seed=7)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with clusters.cluster(tmp_path_factory.mktemp("ray"), 4) as cluster:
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
    assert (
        "from host0 to 2 nodes" in said
        and said.count(": imports") == 3
        and cluster.log("m-1").count("Wrote rank0") == 0
    )
    assert cluster.url == "http://192.0.2.1:8000/v1" and cluster.on(cluster.hosts[2]).json("ps") == replicas
    assert [tokens(cluster.url, "m", engines.PROMPTS[0]) for _ in range(2)] == [plain_tokens] * 2
    assert all(cluster.scheduled(replica["id"]) for replica in replicas)
    with request(cluster.url, "/metrics") as page:
        assert all(f'replica="{r["id"]}"' in text for text in [page.read().decode()] for r in replicas)


def test_logs_come_from_every_node(cluster):
    assert {line.split(" | ")[0] for line in cluster("logs", "-n", 1).stdout.splitlines()} == {"m-0", "m-1"}
    assert "Starting vLLM" in cluster("logs", "m-1").stdout and "agent@host2 | " in cluster("logs", "agent").stdout
    assert "no log of nothing" in cluster("logs", "nothing", code=4).stderr


def test_asking_for_more_than_the_cluster_has_says_what_is_missing(cluster):
    said = cluster("scale", 5, "--timeout", 3, code=1).stderr
    assert "lacks 1 GPU on one node for each of 3 of its 5 replicas. The cluster has 2 in all" in said
    assert "Waiting for room, or for Ray's autoscaler" in said
    wait_until(lambda: [replica["state"] for replica in cluster.ps()] == ["serving"] * 2, 20)


def test_killing_the_coordinator_fails_no_stream_and_its_successor_finds_every_replica(cluster):
    before, clients = cluster.ps(), under_way(cluster, LOAD)
    (coordinator,) = cluster.processes(cluster.ray.head, "ray::CoordinatorActor")
    coordinator.kill()
    assert status(cluster.url, "/v1/completions", completion(1, stream=False)[1]) == 200
    assert [(r["id"], r["pid"], r["state"]) for r in cluster.ps()] == [(r["id"], r["pid"], "serving") for r in before]
    assert finished(cluster, clients) == cluster.expected and cluster.free_gpus() == 0


def test_a_migrated_replica_stands_by_with_no_gpu_reserved_until_it_wakes(cluster, tmp_path):
    requests = [*LOAD, completion(240, model=tuned(cluster, tmp_path))]
    expected, clients = undisturbed(cluster, requests), under_way(cluster, requests)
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
    cluster.ray.join(new, gpus=2, labels={"snapserve/gateway": "true"})
    wait_until(lambda: {image["kind"] for image in cluster.on(new).json("ls")} == {"source", "engine"}, 60)
    # The head's gateway drains.
    assert finished(cluster, clients) == cluster.expected
    wait_until(lambda: not cluster.processes(cluster.ray.head, "snapserve.cluster.gateway"), 30)
    cluster.url = cluster.json("scale", 2)["url"]
    assert cluster.url == "http://192.0.2.4:8000/v1" and undisturbed(cluster, LOAD) == cluster.expected


def test_a_gateway_drains_on_sigterm(cluster):
    clients = under_way(cluster, LOAD)
    (gateway,) = cluster.processes(cluster.hosts[3], "snapserve.cluster.gateway")
    gateway.terminate()
    wait_until(lambda: status(cluster.url, "/ready") == 503, 4)
    assert finished(cluster, clients) == cluster.expected
    wait_until(lambda: not gateway.is_running(), 30)
    assert cluster.json("scale", 2)["url"] == cluster.url and status(cluster.url, "/ready") == 200


def test_a_node_that_ray_drains_hands_its_streams_over_with_their_kv_and_is_replaced(cluster):
    clients = under_way(cluster, LOAD * 2)
    assert [replica["running"] for replica in cluster.ps()] == [2, 2]
    cluster.let_go("scheduled *")
    cluster.drain_through_ray(cluster.hosts[1], 20)
    wait_until(lambda: "host1" not in [replica["node"] for replica in cluster.ps()], 20)
    assert "2 moved (0 of them recomputed)" in cluster.log("coordinator")
    assert finished(cluster, clients) == cluster.expected * 2 and not cluster.prefills()
    wait_until(lambda: [r["node"] for r in cluster.in_state("serving")] == ["host2", "host3"])


def test_a_lost_nodes_streams_are_resumed_and_its_replica_is_replaced(cluster):
    clients = under_way(cluster, LOAD)
    assert [replica["running"] for replica in cluster.ps()] == [1, 1]
    cluster.let_go("scheduled *")
    cluster.hosts[2].kill()
    assert finished(cluster, clients) == cluster.expected and cluster.prefills()
    wait_until(lambda: [replica["node"] for replica in cluster.in_state("serving")] == ["host3"] * 2)
    assert undisturbed(cluster, [completion(model="tuned")] * 2)


def test_scaling_down_moves_streams_and_stopping_leaves_only_the_images(cluster):
    clients, last = under_way(cluster, LOAD), cluster.hosts[3]
    cluster.let_go("scheduled *")
    assert "1 moved (0 of them recomputed)" in cluster("scale", 1).stderr
    assert finished(cluster, clients) == cluster.expected and not cluster.prefills()
    report = cluster.json("drain", "host3", "--deadline", "1s")
    assert len(report["replicas"]) == 1 and not cluster.in_state("serving")
    assert cluster.json("stop") == {"stopped": ["m"]} and cluster.json("ps") == []
    wait_until(lambda: not [p for w in ("snapserve", "Actor", "VLLM") for p in cluster.processes(last, w)], 60)
    assert cluster.free_gpus() == 2 and not any(image["damaged"] for image in cluster.on(last).json("verify"))
