"""Each loader, as a function from a model to its tensors in GPU memory, with the settings worth trying."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fastsafetensors
import instanttensor
import runai_model_streamer
import safetensors.torch
import torch
from fastsafetensors.parallel_loader import ParallelLoader

import snapserve
import snapserve._api  # Imports stay outside the timing, for every loader.
import snapserve.memory.cuda
import snapserve.snapshot.tensors

MIB = 1 << 20
GPU = "cuda:0"
Loaded = Iterator[dict[str, torch.Tensor]]
"""The clock stops at the first yield, so no loader pays for closing."""


def _files(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def with_snapserve(store: Path, image: str = "model") -> Loaded:
    yield snapserve.load_tensors(image, GPU, store=store)


def with_instanttensor(folder: Path, whole: bool = False, **settings: Any) -> Loaded:
    """With a buffer as large as the `whole` model, it need not copy each tensor a second time."""
    if whole:
        settings |= {"copy": False, "buffer_size": sum(map(os.path.getsize, _files(folder))), "max_free_mem_usage": 0.9}
    with instanttensor.safe_open(_files(folder), framework="pt", device=GPU, **settings) as file:
        yield dict(file.tensors())


def with_fastsafetensors(folder: Path, pipelined: bool = False, block: int = 16 << 30, **settings: Any) -> Loaded:
    if pipelined:
        loader = ParallelLoader(None, _files(folder), device=GPU, nogds=True, use_tqdm_on_load=False, **settings)
        yield dict(loader.iterate_weights())
        return
    loader = fastsafetensors.SafeTensorsFileLoader(None, GPU, nogds=True, **settings)
    loader.add_filenames({0: _files(folder)})
    buffers = loader.copy_files_to_device(max_copy_block_size=block)
    yield {name: buffers.get_tensor(name) for name in loader.get_keys()}


def with_runai(folder: Path, concurrency: int = 16, device: str = GPU) -> Loaded:
    os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(concurrency)
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_files(_files(folder), device=device)
        yield {name: tensor.to(GPU) for name, tensor in streamer.get_tensors()}


def with_safetensors(folder: Path, threads: int = 1, **settings: Any) -> Loaded:
    with ThreadPoolExecutor(threads) as pool:
        shards = pool.map(lambda file: safetensors.torch.load_file(file, GPU, **settings), _files(folder))
        yield {name: tensor for shard in shards for name, tensor in shard.items()}


PEERS: dict[str, tuple[Callable[..., Loaded], list[dict[str, Any]]]] = {
    "InstantTensor": (
        with_instanttensor,
        [
            {},
            {"whole": True},
            {"whole": True, "concurrency": 8},
            {"whole": True, "concurrency": 15},
            {"whole": True, "chunk_size": 4 * MIB},
        ],
    ),
    "fastsafetensors": (
        with_fastsafetensors,
        [
            {},
            {"block": 256 * MIB},
            {"block": 256 * MIB, "bbuf_size_kb": 64 * 1024},
            {"pipelined": True, "queue_size": 2},
        ],
    ),
    "Run:ai streamer": (with_runai, [{}, {"device": "cpu"}]),
    "safetensors": (with_safetensors, [{"threads": 5}, {"threads": 5, "backend": "pread"}]),
}
