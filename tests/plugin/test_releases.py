"""The older of the two supported vLLM releases, which `scripts/test` has put beside the default one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import check_vllm
from snapserve.engine import conditions
from tests.conftest import HAS_GPU
from tests.fleet.fleets import FORKED

OLDER = Path(sys.prefix, f"vllm-{conditions.VLLM_RELEASES[0]}")
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(HAS_GPU or str(OLDER) in sys.path, reason="it takes the CPU's build of both releases"),
]
# Those that cover the most of the upstream files in the least time. docs/porting.md says how to run all.
ON_BOTH = (
    *("plugin/test_upstream.py", "plugin/test_restore.py", "migration/test_positions.py"),
    "plugin/test_loader.py::test_a_flipped_byte_is_named_and_repaired_and_never_served",
    "migration/test_migrate.py::test_no_client_notices_a_batch_going_there_and_back",
    "migration/test_migrate.py::test_a_stored_response_outlives_its_replica",
)


def test_the_plugin_and_migration_work_on_it():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider"]
    path = os.pathsep.join(filter(None, [str(OLDER), os.environ.get("PYTHONPATH")]))
    assert (OLDER / "vllm").is_dir()
    result = subprocess.run(
        [*command, *(f"tests/{name}" for name in ON_BOTH)],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if "PYTEST" not in name} | {"PYTHONPATH": path} | FORKED,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_check_of_a_release_finds_what_differs_and_watches_every_private_name():
    old, new = check_vllm.surface(OLDER), check_vllm.surface(check_vllm.installed())
    found = check_vllm.changes(old, new)
    assert "gone: vllm.v1.engine.EngineCoreOutput.new_logprobs" in found
    assert any(re.match(r"changed: .*process_outputs.*packed_logprobs", line) for line in found)
    source = "".join(path.read_text() for path in check_vllm.UPSTREAM_FILES)
    private = set(re.findall(r"(?<!self)\.(_[A-Za-z]\w+)", source)) - {"_inductor"}
    assert private <= {name.rpartition(".")[2] for name in new}
