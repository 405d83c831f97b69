import json

import pytest
from filelock import FileLock

from tests.fleet import fleets


@pytest.fixture
def cluster(running):
    """The test's own sockets are the head's."""
    running.let_go()
    with running.ray.head.entered():
        yield running
    running.let_go()


@pytest.fixture
def plain_tokens(running, shared_folder, tmp_path):
    """From plain vLLM, which is run once for all processes."""
    with FileLock(shared_folder / "plain.lock"):
        if not (path := shared_folder / "plain.json").exists():
            path.write_text(json.dumps(fleets.default_tokens(running.model, tmp_path)))
    return json.loads(path.read_text())
