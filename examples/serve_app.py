"""A `ray.serve.llm` application on snapserve. Run it with `serve run examples.serve_app:app`."""

import os

from ray.serve.llm import LLMConfig

from snapserve_ray import build_openai_app  # In place of ray.serve.llm's.

config = LLMConfig(
    model_loading_config={
        "model_id": "chat",
        "model_source": os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    },
    engine_kwargs={"max_model_len": 4096},
    deployment_config={"autoscaling_config": {"min_replicas": 1, "max_replicas": 4, "target_ongoing_requests": 32}},
)
app = build_openai_app({"llm_configs": [config]})
