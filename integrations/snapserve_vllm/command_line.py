"""Pointing `vllm serve MODEL` at a view of the model that other hosts hold, so that it needs no hub."""

import logging
import os

from snapserve import settings
from snapserve.errors import SnapserveError
from snapserve.fleet.arguments import Arguments
from snapserve.multicast import remote
from snapserve.snapshot.store import Store

logger = logging.getLogger("snapserve")


def redirect(words: list[str]) -> None:
    """vLLM loads plugins before it parses `words`, and reads the model's config long before it calls a loader."""
    if not settings.remotes() or words[1:2] != ["serve"] or len(words) < 3 or words[2].startswith("-"):
        return
    try:
        model, arguments = words[2], Arguments(words[3:])
        if arguments.value("load-format") != "snapserve" or os.path.exists(model):
            return
        revision = arguments.value("revision")
        view = remote.fetch_view(Store(), f"{model}@{revision}" if revision else model)
    except (SnapserveError, OSError) as error:
        logger.warning("%s cannot be taken from SNAPSERVE_REMOTE: %s", words[2], error)
        return
    if view:
        logger.info("%s is image %s on the hosts of SNAPSERVE_REMOTE.", model, view.name[:12])
        words[2] = str(view)
        words += [] if arguments.has("served-model-name") else [f"--served-model-name={model}"]
