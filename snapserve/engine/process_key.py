"""A process image's key, and what rules an image out."""

import functools
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from snapserve import settings
from snapserve.engine import gpus, variables
from snapserve.engine.config import digest
from snapserve.engine.placement import Placement
from snapserve.engine.revision import Revision
from snapserve.processes import privileges
from snapserve.processes.criu import Criu

SWITCH = "SNAPSERVE_PROCESS_IMAGES"
_UNSUPPORTED_OPTIONS = (
    *("kv-transfer-config", "kv-events-config", "kv-offloading-size", "ec-transfer-config", "ec-events-config"),
    *("otlp-traces-endpoint", "profiler-config", "tool-server", "numa-bind", "numa-bind-nodes", "numa-bind-cpus"),
)
"""With these options an engine holds connections, an identity or host resources that a copy could not take over."""
_MAX_HASHED_BYTES = 1 << 20


def is_switched_off(environment: Mapping[str, str]) -> bool:
    return settings.is_off(environment.get(SWITCH))


def unsupported_reason(revision: Revision) -> str | None:
    """Why no engine of this revision can be dumped."""
    config = revision.config
    arguments = config.arguments
    if config.no_sleep_reason:
        return config.no_sleep_reason
    if config.spec.gpus and arguments.ranks > 1:
        return "its ranks share GPU memory, which the driver cannot checkpoint"
    for option in _UNSUPPORTED_OPTIONS:
        if arguments.is_on(option):
            return f"vLLM's --{option} is given"
    if arguments.count("api-server-count") > 1:
        return "vLLM's --api-server-count is given"
    if arguments.value("distributed-executor-backend") not in (None, "uni", "mp"):
        return "vLLM's --distributed-executor-backend is given"
    if not (revision.weights and revision.maps_all):
        return "its replicas load from the source image"
    return None


def key(revision: Revision, placement: Placement | None, program: Criu) -> dict[str, str]:
    """The key of a process image, made of all that is known before an engine starts.

    The files and variables that the engine reads are listed in the image itself.
    """
    config = revision.config
    environment = config.environment("", placement, revision.most_replicas)
    fields = {
        name: value
        for name, value in variables.key_variables(environment).items()
        if not Path(value).is_relative_to(config.caches)
    }
    if "PYTHONPATH" in fields:
        folders = fields["PYTHONPATH"].split(os.pathsep)
        fields["PYTHONPATH"] = os.pathsep.join(str(Path(config.spec.folder, folder)) for folder in folders)
    named = [*config.named_paths, *filter(os.path.isabs, fields.values())]
    fields |= {path: _file_fingerprint(path) for path in named if os.path.isfile(path)}
    fields |= {f"layout of {role} {part}": outline for (role, part), outline in revision.outlines.items()}
    fields |= config.settings(placement) | _host_fingerprint() | {"Python": config.spec.python, "CRIU": program.version}
    if placement:
        fields |= gpus.fingerprint(placement.gpus[0])
    return fields


def _file_fingerprint(path: str) -> str:
    status = os.stat(path)
    if status.st_size > _MAX_HASHED_BYTES or not os.access(path, os.R_OK):
        return f"{status.st_size} bytes of {status.st_mtime_ns}"
    return digest(Path(path).read_bytes())


@functools.cache
def _host_fingerprint() -> dict[str, str]:
    with open("/proc/cpuinfo") as cpus:
        features = next((line for line in cpus if re.match(r"flags\s", line)), "")
    rights = privileges.current()
    fields = {"kernel": platform.release(), "CPU features": digest(sorted(features.split())), "privileges": rights}
    # In a user namespace everyone is root, and only the number of other groups shows.
    is_mapped = rights == privileges.USER_NAMESPACE
    groups = [int(group == os.getegid()) if is_mapped else group for group in os.getgroups()]
    fields["user"] = str(groups if is_mapped else [os.geteuid(), os.getegid(), *groups])
    fields["capabilities"] = "all" if is_mapped else privileges.capabilities()
    return fields if privileges.can_set_clocks() else fields | {"boot": privileges.boot_id()}
