"""Fails when vLLM moves something that `upstream.py` counts on by name alone."""

import importlib.util
import inspect
import threading

import pytest

from tests.checkpoints import write_llama

pytestmark = pytest.mark.vllm


def test_the_functions_that_mark_warm_up_exist():
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.worker.gpu_worker import Worker

    from snapserve_vllm import upstream

    classes = {"EngineCoreProc": EngineCoreProc, "Worker": Worker}
    for name in (*upstream.SERVING, f"Worker.{upstream.WARM_UP}"):
        owner, method = name.split(".")
        assert f"    def {method}(" in inspect.getsource(classes[owner])


def test_the_methods_that_the_loader_overrides_and_calls_keep_their_signatures():
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    expected = {
        "_prepare_weights": "model_name_or_path subfolder revision fall_back_to_pt allow_patterns_overrides",
        "_get_weights_iterator": "source",
        "create_model": "vllm_config model_config prefix",
        "load_model": "vllm_config model_config prefix",
        "get_external_weight_memory": "vllm_config",
        "on_sleep": "level",
    }
    found = {
        name: " ".join(list(inspect.signature(getattr(DefaultModelLoader, name)).parameters)[1:]) for name in expected
    }
    assert found == expected


def test_warm_up_counts_as_over_only_once_it_has_begun_and_ended():
    from snapserve_vllm import upstream

    is_over, answers = upstream.warm_up_watch(), []

    def ask():
        thread = threading.Thread(target=lambda: answers.append(is_over()))
        thread.start()
        thread.join()

    def compile_or_warm_up_model():
        ask()

    ask()
    compile_or_warm_up_model()
    ask()
    assert answers == [False, False, True]


def test_registering_twice_is_harmless():
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    import snapserve_vllm

    snapserve_vllm.register()
    snapserve_vllm.register()
    assert type(get_model_loader(LoadConfig(load_format="snapserve"))).__name__ == "SnapserveLoader"


def test_what_the_gpu_worker_and_the_parent_count_on_is_there():
    from vllm.v1.worker.gpu_worker import Worker

    from snapserve_vllm import upstream, worker

    source = inspect.getsource(Worker.sleep)
    assert source.index("sleep_mode_backend.suspend(") < source.index(upstream.FREE_MEMORY_CHECK)
    assert issubclass(worker.GpuWorker, Worker)
    assert all(map(importlib.util.find_spec, upstream.modules_to_preload(on_gpu=True)))


def test_the_routes_that_clients_must_not_reach_keep_their_names():
    from vllm.entrypoints.serve.checkpoint.api_router import router as checkpoint
    from vllm.entrypoints.serve.elastic_ep.api_router import router as elastic

    from snapserve_vllm import upstream

    posted = {route.path for router in (checkpoint, elastic) for route in router.routes if "POST" in route.methods}
    assert posted == {*upstream.STOPPING_ROUTES, "/is_scaling_elastic_ep"}


def test_the_key_of_a_compile_cache_does_not_depend_on_where_the_store_lies(tmp_path):
    from snapserve_vllm import upstream

    def factors(folder, kind):
        config = upstream.ModelConfig(str(write_llama(tmp_path / folder)))
        object.__setattr__(config, "__class__", kind)
        return config.compile_factors()

    assert factors("a/id", upstream.ModelConfig) != factors("b/id", upstream.ModelConfig)
    here, there, other = (factors(folder, upstream.PortableModelConfig) for folder in ("c/id", "d/id", "d/other"))
    assert here == there != other
