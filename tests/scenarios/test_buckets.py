"""A model that is only in a bucket. Replicas start while it arrives."""

import json
import re
import threading

import pytest

from tests import bucket_mock
from tests.command import Command
from tests.scenarios.clients import wait_until

URL = "s3://models/prod"
PACKS = r"GET .*\.pack$"


@pytest.fixture
def bucket(snapserve, monkeypatch):
    with snapserve.entered(), bucket_mock.serving(monkeypatch) as mock:
        monkeypatch.setattr(snapserve, "environment", snapserve.environment | mock.variables())
        yield mock


def publish(snapserve, weights, folder):
    """Returns the words with which `warm` serves it."""
    publisher = Command(folder)
    publisher("snapshot", snapserve.model(weights))
    publisher("push", weights, "--to", URL)
    snapserve.will_stop("chat")
    return ["warm", f"{URL}/{weights}", "--name", "chat", *snapserve.timeout]


def test_replicas_are_started_before_the_image_has_come_and_the_bucket_is_read_once(snapserve, bucket, tmp_path):
    warm = publish(snapserve, "remote", tmp_path / "publisher")
    bucket.fail(PACKS, allowed := threading.Event())
    with snapserve.start(*warm, "--replicas", 2, "--json") as command:
        try:
            wait_until(lambda: snapserve.ps("starting"))
        finally:
            allowed.set()
        out, err = command.communicate()
    assert command.returncode == 0, err
    assert [replica["state"] for replica in json.loads(out)["replicas"]] == ["serving"] * 2
    assert snapserve.answer() == "remote"
    assert len([each for each in bucket.requests if re.search(PACKS, each)]) == 1


def test_a_fetch_that_fails_under_a_starting_replica_gives_its_own_cause_and_leaves_nothing(
    snapserve, bucket, tmp_path
):
    warm = publish(snapserve, "damaged", tmp_path / "publisher")
    bucket.fail(PACKS, "flip", times=2)
    assert f"is damaged in {URL}" in snapserve(*warm, code=5).stderr
    assert snapserve.ps() == []
    snapserve(*warm)
    assert snapserve.answer() == "damaged"
