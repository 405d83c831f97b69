"""What the engines' parent process imports once. None of it touches CUDA."""

import importlib

for module in (
    "entrypoints.llm",
    "v1.engine.core",
    "model_executor.model_loader",
    "model_executor.models.transformers",
):
    importlib.import_module(f"vllm.{module}")
