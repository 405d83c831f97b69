"""What the engines' parent process imports once. None of it touches CUDA."""

import gc
import importlib
import os

from tests.conftest import HAS_GPU

if not HAS_GPU:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Each engine would spend seconds on compiling its logprob function.

gc.disable()
for module in (
    "entrypoints.llm",
    "entrypoints.openai.responses.protocol",
    "v1.engine.core",
    "model_executor.model_loader",
    "model_executor.models.transformers",
    "model_executor.layers.quantization.online.base",
):
    importlib.import_module(f"vllm.{module}")
gc.freeze()
gc.enable()
# vLLM unfreezes the heap as it shuts down. Collecting all of that would take longer than an engine's start.
gc.unfreeze = lambda: None
