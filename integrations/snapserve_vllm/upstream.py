"""Every name that snapserve uses inside vLLM. `tests/plugin/test_upstream.py` fails when one moves."""

import contextlib
import dataclasses
import importlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from transformers import PretrainedConfig
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.device_allocator import get_mem_allocator_instance
from vllm.device_allocator.sleep_mode_backend import CuMemBackend, SleepModeBackendFactory
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import bind_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models import registry
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from snapserve.memory import torch_memory
from snapserve_vllm import forks, thread_stacks
from snapserve_vllm.meta_tensors import LargeTensorsOnMeta

__all__ = ["CuMemBackend", "LoadConfig", "ModelConfig", "VllmConfig"]

NAME = "snapserve"
VERSION: str = vllm.__version__
WeightsIterator = Iterator[tuple[str, torch.Tensor]]
WARM_UP = "compile_or_warm_up_model"
SERVING = {"EngineCoreProc.run_busy_loop", "Worker.execute_model"}
FREE_MEMORY_CHECK = "Memory usage increased after sleeping."
STOPPING_ROUTES = (
    *("/checkpoint/prepare", "/checkpoint/restore", "/scale_elastic_ep"),
    *("/sleep", "/wake_up", "/release_kv_cache_memory"),
)
"""With these a client could stop an engine behind the agent's back. Sleep mode brings the first two."""
_WEIGHT_ROUTES = (
    "/collective_rpc",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/weight_checker",
)
_INSPECTION_SECONDS = 30
ABORT_ROUTE = "/abort_requests"
_FOR_EVERY_ENGINE = (
    *("entrypoints.cli.serve", "entrypoints.cli.benchmark.main", "entrypoints.cli.launch", "entrypoints.cli.run_batch"),
    *("entrypoints.cli.openai", "entrypoints.cli.preload", "entrypoints.cli.snapshot", "v1.engine.async_llm"),
    *("v1.engine.core", "v1.executor.multiproc_executor", "model_executor.models.transformers"),
    *("model_executor.layers.quantization.online.base", "entrypoints.launchers.run_batch"),
    *("entrypoints.generate.structured_decisions.api_router", "entrypoints.openai.responses.api_router"),
)
_ON_A_GPU = ("v1.worker.gpu_worker", "v1.worker.gpu.model_runner", "compilation.backends")
_RELOAD_RECORDS = (
    "load_weights",
    "_loaded_params",
    "_required_params",
    "_ckpt_owner",
    "_ckpt_param_names",
    "_ckpt_modules",
)
_SHARED_WITH_THE_ENGINE = ("vllm.config", "vllm.distributed", "vllm.compilation", "vllm.multimodal", "vllm.tokenizers")
_NOT_OF_THE_MODEL = (*_SHARED_WITH_THE_ENGINE, "torch.", "triton.", "threading", "transformers.tokenization")


class _ToVllmLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log = logging.getLogger("vllm.snapserve")
        if log.isEnabledFor(record.levelno):
            record.msg = f"snapserve: {record.msg}"
            log.handle(record)


def register(loader: type, backend_module: str, backend_class: str) -> None:
    log = logging.getLogger("snapserve")
    log.addHandler(_ToVllmLog())
    log.setLevel(logging.INFO)
    log.propagate = False
    register_model_loader(NAME)(loader)
    SleepModeBackendFactory.register_backend(NAME, backend_module, backend_class)


class StockLoader(DefaultModelLoader):
    """vLLM's default loader, with a way to feed it the model's tensors from elsewhere."""

    counter_before_loading_weights: float

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="auto"))

    def tensors_of(self, model: str) -> WeightsIterator | None:
        """Override to replace the checkpoint at `model`."""
        return None

    def checkpoint_files(self, model_config: ModelConfig) -> tuple[Path, list[Path]]:
        """The folder and the files that the default loader would read, downloaded if need be."""
        folder, files, *_ = self._prepare_weights(model_config.model, None, model_config.revision, True, None)
        return Path(folder), [Path(file) for file in files]

    def _get_weights_iterator(self, source: Any) -> WeightsIterator:
        whole = source.subfolder is None and source.allow_patterns_overrides is None
        tensors = self.tensors_of(source.model_or_path) if whole else None
        if tensors is None:
            stock: WeightsIterator = super()._get_weights_iterator(source)
            return stock
        self.counter_before_loading_weights = self.counter_before_loading_weights or time.perf_counter()
        return ((source.prefix + name, tensor) for name, tensor in tensors)

    def build_empty(self, config: VllmConfig, model_config: ModelConfig, prefix: str) -> torch.nn.Module:
        with set_default_torch_dtype(model_config.dtype), device_of(config), LargeTensorsOnMeta():
            model: torch.nn.Module = self.create_model(config, model_config, prefix)
        return model

    def finish_restored(self, model: torch.nn.Module, model_config: ModelConfig, device: torch.device) -> None:
        """Rebuild the state that processing leaves beside the tensors."""
        with set_default_torch_dtype(model_config.dtype), weights_already_processed():
            process_weights_after_loading(model, model_config, device)
        for module in model.modules():
            # Layers that quantise on load would otherwise go on waiting for their weights.
            get_layerwise_info(module).reset()
        bind_model_loader(model.eval(), self)


def device_of(config: VllmConfig) -> torch.device:
    return torch_memory.resolve(config.load_config.device or config.device_config.device)


def is_opaque(value: object) -> bool:
    """Settings and services that a model refers to but does not own."""
    return isinstance(value, PretrainedConfig | QuantizationConfig) or type(value).__module__.startswith(
        _NOT_OF_THE_MODEL
    )


@contextlib.contextmanager
def without_reload_records(model: torch.nn.Module) -> Iterator[None]:
    """Hide what vLLM 0.36 notes on a model for reloading it in place. Without those notes it reloads layer by layer."""
    hidden = {name: vars(model).pop(name) for name in _RELOAD_RECORDS if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(hidden)


@contextlib.contextmanager
def returning_freed_memory(config: VllmConfig) -> Iterator[None]:
    """Give the GPU back what is freed within. Sleep mode's pool would keep it until every model is loaded."""
    is_on_gpu = device_of(config).type == "cuda"
    has_pool = is_on_gpu and config.model_config.enable_cumem_allocator
    with get_mem_allocator_instance().use_memory_pool(tag="weights") if has_pool else contextlib.nullcontext():
        yield
    if is_on_gpu:
        torch.cuda.empty_cache()


def is_draft(config: VllmConfig, model_config: ModelConfig, prefix: str) -> bool:
    """Whether the model that is being loaded is the draft of speculative decoding."""
    speculative = config.speculative_config
    if speculative is None:
        return False
    if prefix or model_config is not config.model_config:
        return True
    # A method without a model, such as n-gram, names the target as its draft.
    return model_config is speculative.draft_model_config and model_config is not speculative.target_model_config


def engine_unsupported_reason(config: VllmConfig) -> str | None:
    """Why no engine with these settings can use an engine image."""
    parallel = config.parallel_config
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size or config.engram_config:
        return "weights are offloaded to the host"
    if parallel.enable_eplb or parallel.enable_elastic_ep:
        return "experts move between ranks at run time"
    if config.weight_transfer_config:
        return "weights are replaced at run time"
    if config.model_config.is_moe and max(parallel.data_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "experts are spread over several engines"
    return None


def model_unsupported_reason(model: torch.nn.Module) -> str | None:
    """Why this model can have no engine image."""
    if getattr(model, "secondary_weights", None) or getattr(model, "allow_patterns_overrides", None):
        return "the model picks weight files of its own"
    return None


def why_loading_is_needed(model: torch.nn.Module) -> str | None:
    """Why this model cannot be built empty and then given its processed weights."""
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, QuantizeMethodBase) and not method.supports_pre_processed_weights:
            return f"vLLM's {type(method).__name__}, in {name}, cannot take weights that are already processed"
    return None


def all_ranks(agree: bool) -> bool:
    """Do all tensor-parallel ranks agree? They must load the same way, because quantising on load uses collectives."""
    group = get_tp_group()
    if group.world_size == 1:
        return agree
    vote = torch.tensor([int(agree)], device="cpu")
    torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return bool(vote.item())


def undo_for_building(config: VllmConfig) -> Callable[[], None]:
    """Returns a function that takes a model's layers out of the shared tables that building it registers them in."""
    compilation = config.compilation_config
    tables = [compilation.static_forward_context, rotary_embedding._ROPE_DICT]
    before = [dict(table) for table in tables]
    moe_layers = len(compilation.static_all_moe_layers)

    def undo() -> None:
        for table, old in zip(tables, before, strict=True):
            table.clear()
            table.update(old)
        del compilation.static_all_moe_layers[moe_layers:]

    return undo


def warm_up_watch() -> Callable[[], bool]:
    """Returns a function that says whether warm-up has ended. Call this on the loading thread.

    vLLM has no hook for that moment, so the function looks at what the thread is doing, and must be polled.
    """
    thread = threading.get_ident()
    seen = False

    def is_over() -> bool:
        nonlocal seen
        functions = thread_stacks.functions_of(thread)
        if functions is None:
            return False
        warming = any(function.endswith(WARM_UP) for function in functions)
        seen = seen or warming
        return not warming and (seen or bool(functions & SERVING))

    return is_over


def forget_default_cache_folders() -> None:
    """Unset TORCHINDUCTOR_CACHE_DIR if it has its default value.

    Importing torch's compiler writes its default into the environment, where it looks like the user's choice.
    """
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") == default_cache_dir():
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def numa_binding(program: str) -> str | None:
    """The options of `numactl`, if this is the wrapper through which vLLM starts our own Python."""
    python = os.environ.get("_VLLM_INTERNAL_NUMACTL_PYTHON_EXECUTABLE")
    is_wrapped = os.path.basename(program) == "numa_wrapper.sh" and python == sys.executable
    return os.environ.get("_VLLM_INTERNAL_NUMACTL_ARGS") if is_wrapped else None


def modules_to_preload(on_gpu: bool) -> list[str]:
    return [f"vllm.{name}" for name in (*_FOR_EVERY_ENGINE, *(_ON_A_GPU if on_gpu else ()))]


def inspect_models_in_a_fork() -> None:
    """Have vLLM inspect a model's class in a fork of this process, and not in one that imports vLLM again.

    The fork leaves its findings in vLLM's own cache. If it fails, vLLM finds nothing there, and does as it would have.
    """
    inspect = registry._LazyRegisteredModel.inspect_model_cls

    def fill_cache(model: Any) -> None:
        registry._run_in_subprocess = lambda function: function()
        inspect(model)

    def inspect_model_cls(model: Any) -> Any:
        module_hash = model._get_module_hash()
        if module_hash and not model._load_modelinfo_from_cache(module_hash):
            forks.run(lambda: fill_cache(model), _INSPECTION_SECONDS)
        return inspect(model)

    registry._LazyRegisteredModel.inspect_model_cls = inspect_model_cls


def run_command_line() -> None:
    from vllm.entrypoints.cli.main import main

    main()


def stock_worker(on_gpu: bool) -> type:
    """vLLM's own worker class.

    Importing the CPU's worker changes torch for the whole process, so neither is imported before it is needed.
    """
    module, name = ("gpu_worker", "Worker") if on_gpu else ("cpu_worker", "CPUWorker")
    worker: type = getattr(importlib.import_module(f"vllm.v1.worker.{module}"), name)
    return worker


def model_of(worker: Any) -> torch.nn.Module:
    model: torch.nn.Module = worker.get_model()
    return model


def kv_caches(worker: Any) -> list[torch.Tensor]:
    return list(worker.model_runner.kv_caches)


def updates_weights(path: str) -> bool:
    """Could a request to this path change weights in place? Only vLLM's development mode has such routes."""
    return bool(envs.VLLM_SERVER_DEV_MODE) and path.endswith(_WEIGHT_ROUTES)


class PortableModelConfig(ModelConfig):
    """Keys compile caches by the view's name, which is its image's id, and not by where the store lies."""

    def compile_factors(self) -> dict[str, object]:
        return {**super().compile_factors(), "model": Path(self.model).name}


class Frontend:
    """An API server's handle on its engine."""

    def __init__(self, app: Any) -> None:
        self._engine = app.state.engine_client
        self._models = app.state.openai_serving_models
        self._responses = getattr(app.state, "openai_serving_responses", None)

    @property
    def has_worker_extension(self) -> bool:
        return bool(self._engine.vllm_config.parallel_config.worker_extension_cls)

    def is_dead(self) -> bool:
        return bool(self._engine.errored)

    async def ping(self) -> None:
        """Wait for the core to reply, which it does between two steps, and without its workers."""
        await self._engine.is_paused()

    async def sleep(self) -> None:
        """Put the engine to sleep. This also empties the prefix cache."""
        await self._engine.sleep(level=1)

    async def wake(self) -> None:
        await self._engine.wake_up()

    async def call_workers(self, method: str, *arguments: object) -> list[Any]:
        return list(await self._engine.collective_rpc(method, args=arguments))

    def rename(self, names: list[str]) -> None:
        # In place, because every route's handler holds this list.
        paths = self._models.base_model_paths
        paths[:] = [dataclasses.replace(paths[0], name=name) for name in names]

    def drop_stored_responses(self) -> None:
        if self._responses:
            for stored in (self._responses.response_store, self._responses.msg_store, self._responses.event_store):
                stored.clear()
