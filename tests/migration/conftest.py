import shutil

import pytest
from filelock import FileLock

from tests.migration.hosts import VLLM, Host, write_byte_llama


@pytest.fixture(scope="session")
def new_host(tmp_path_factory, shared_folder):
    """Makes hosts whose stores have the engine image. That is built once, whichever process needs it first."""
    shared = shared_folder
    with FileLock(shared / "bytes.lock"):
        if not (built := shared / "bytes-store").exists():
            builder = Host(tmp_path_factory.mktemp("built"))
            builder("snapshot", write_byte_llama(shared / "bytes"))
            builder.levers.mkdir()
            builder("snapshot", shared / "bytes", "--engine", "--", *VLLM)
            shutil.copytree(builder.home, built, ignore=shutil.ignore_patterns("run", "levers"))
    return lambda: Host(shutil.copytree(built, tmp_path_factory.mktemp("host") / "store"))
