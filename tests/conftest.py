import logging
import os
import secrets
import signal

import pytest
from filelock import FileLock

from snapserve.snapshot.store import Store

HAS_GPU = os.path.exists("/dev/nvidiactl")
os.environ["TRITON_F32_DEFAULT"] = "ieee"  # So that in float32 the batch does not change the tokens.
STARTING_ENVIRONMENT = dict(os.environ)
# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if item.get_closest_marker("vllm") or "s3" in item.fixturenames:
        item.add_marker("slow")
    item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def _group_of(item):
    """One worker runs a group. A file's tests share engines, and two Ray clusters starve each other on two cores."""
    file = item.nodeid.partition("::")[0]
    if file.startswith("tests/scenarios/"):
        is_on_ray = hasattr(item, "callspec") and item.callspec.params.get("snapserve") == "ray"
        return "ray" if is_on_ray else "one-host"
    return "ray" if file.startswith("tests/cluster/") else file


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("vllm") and os.environ.get("VLLM_NO_USAGE_STATS") != "1":
        pytest.fail("vLLM contacts outside addresses by default. Run the tests with scripts/test.")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAPSERVE_HOME", str(tmp_path / "store"))
    return Store()


@pytest.fixture(autouse=True)
def plain_log():
    """An earlier test may have registered the plugin. That sends our log to vLLM's, and `caplog` then has it twice."""
    log = logging.getLogger("snapserve")
    log.propagate = True
    for handler in [each for each in log.handlers if type(each).__module__.startswith("snapserve_vllm")]:
        log.removeHandler(handler)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """The same for all processes of a test run."""
    return tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent


@pytest.fixture(scope="session")
def tiny_store(shared_folder):
    """Tests copy it, and never change it. It is built once, whichever process needs it first."""
    from tests.fleet import fleets

    with FileLock(shared_folder / "tiny.lock"):
        return fleets.build_tiny_store(shared_folder / "tiny")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests import buckets

    with pytest.MonkeyPatch.context() as patch, buckets.server(tmp_path_factory.mktemp("s3"), patch):
        yield


@pytest.fixture
def url(s3):
    """An empty folder in a bucket."""
    return f"s3://models/{secrets.token_hex(4)}/images"
