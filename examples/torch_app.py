"""Any torch model in a plain Serve deployment. Run it with `serve run examples.torch_app:app`.

First store the weights on one node, with `snapserve.snapshot_module(model, "scorer")`.
"""

import torch
from ray import serve

import snapserve
import snapserve_ray


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))


@serve.deployment(num_replicas=2, max_replicas_per_node=1)
class Scorer:
    def __init__(self) -> None:
        with torch.device("meta"):
            empty = new_model()
        self.model = snapserve.load_module(snapserve_ray.fetch("scorer"), empty, "cpu")

    async def __call__(self, request) -> float:
        return self.model(torch.tensor(await request.json())).item()


app = Scorer.bind()
