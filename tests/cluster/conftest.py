import pytest


@pytest.fixture
def cluster(running):
    """The test's own sockets are the head's."""
    running.let_go()
    with running.ray.head.entered():
        yield running
    running.let_go()
