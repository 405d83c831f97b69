"""On a vLLM release that the plugin is not made for, the load format is vLLM's own, with a warning.

vLLM loads every plugin at every start, so this uses only its oldest public names.
"""

import dataclasses
import functools
import logging
from typing import Any


def register(reason: str) -> None:
    log = logging.getLogger("vllm.snapserve")
    try:
        from vllm.model_executor.model_loader import register_model_loader
        from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    except ImportError:
        return log.warning("snapserve: %s", reason)

    warn_once = functools.cache(log.warning)  # A GPU worker makes two loaders.

    class Loader(DefaultModelLoader):
        def __init__(self, load_config: Any) -> None:
            warn_once("snapserve: No image is used. %s", reason)
            super().__init__(dataclasses.replace(load_config, load_format="auto"))

    register_model_loader("snapserve")(Loader)
    return None
