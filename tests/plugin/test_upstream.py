"""Fails when vLLM moves something that `upstream.py` counts on by name alone."""

import importlib.util
import inspect
import re
import threading
from types import SimpleNamespace

import pytest

from snapserve.engine import conditions, option_files
from snapserve.engine.arguments import Arguments
from snapserve.engine.server_options import ServerOptions
from snapserve.engine.vllm_options import SPELLINGS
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


def test_a_look_at_part_of_the_loading_threads_stack_counts_as_not_over(monkeypatch):
    from snapserve_vllm import thread_stacks, upstream

    is_over = upstream.warm_up_watch()
    looks = iter([{upstream.WARM_UP}, None, set()])
    monkeypatch.setattr(thread_stacks, "functions_of", lambda thread: next(looks))
    assert [is_over(), is_over(), is_over()] == [False, False, True]


@pytest.fixture(scope="module")
def parser():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def test_our_list_of_options_is_that_of_vllms_parser(parser):
    def full_name(flag, action):
        name = next(option for option in action.option_strings if option.startswith("--"))[2:]
        return f"no-{name}" if flag in getattr(action, "negative_option_strings", ()) else name

    theirs = {flag: full_name(flag, action) for flag, action in parser._option_string_actions.items()}
    assert theirs.items() <= SPELLINGS.items()
    assert theirs == SPELLINGS or not conditions.version_of("vllm").startswith(conditions.VLLM_RELEASES[-1])


def test_vllm_reads_the_same_from_our_words_as_from_the_users(parser, tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "max_model_len: 4k\nenforce-eager: true\nenable-prefix-caching: false\ndisable-log-stats: false\nseed: 1\n"
        "served-model-name: [a, b]\nhf-overrides: {a: {b: true}}\nmiddleware: x.A\nchat-template: '- {{ a }}'\n"
    )
    words = ["--config", str(config), "--seed", "-1", "--tensor-parallel=2", "-O1", "-qfp8", "--middleware", "y.B"]
    words += ["-cc.cudagraph_capture_sizes+", "1,2", "-cc.mode=0", "--disable-chunked-prefill", "--root-path="]
    ours = Arguments(words).without()
    assert repr(parser.parse_args(ours)) == repr(parser.parse_args(words))


def test_the_gateway_has_vllms_defaults_for_cors(parser):
    ours, theirs = ServerOptions(), parser.parse_args([])
    for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
        assert list(getattr(ours, name)) == getattr(theirs, name)
    assert ours.allow_credentials == theirs.allow_credentials


def test_every_option_that_may_name_a_file_is_stored_refused_or_known_not_to_shape_answers(parser):
    names = {
        name for name in SPELLINGS.values() if re.search(r"(path|file|dir|template|plugin|model|tokenizer)$", name)
    }
    actions = parser._option_string_actions
    names = {name for name in names if f"--{name}" in actions and actions[f"--{name}"].nargs != 0}
    refused = {"model", "ssl-keyfile", "ssl-certfile"}
    of_no_answer = {"allowed-local-media-path", "download-dir", "mm-encoder-fp8-scale-save-path", "root-path"}
    assert names - option_files.KINDS.keys() == refused | of_no_answer | {"io-processor-plugin"}


def test_the_target_is_told_from_its_draft_also_where_the_method_has_no_model(tmp_path):
    from vllm.config import ParallelConfig, SpeculativeConfig

    from snapserve_vllm import upstream

    target = upstream.ModelConfig(str(write_llama(tmp_path)))
    of_target = {"target_model_config": target, "target_parallel_config": ParallelConfig(), "num_speculative_tokens": 2}

    def is_draft(speculative, model, engines_model=target):
        return upstream.is_draft(SimpleNamespace(speculative_config=speculative, model_config=engines_model), model, "")

    assert not is_draft(SpeculativeConfig(method="ngram", **of_target), target)
    with_model = SpeculativeConfig(method="draft_model", model=str(tmp_path), **of_target)
    draft = with_model.draft_model_config
    assert not is_draft(with_model, target)
    assert is_draft(with_model, draft)
    assert is_draft(with_model, draft, engines_model=draft)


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
    from vllm.entrypoints.serve.dev.sleep.api_router import router as sleep
    from vllm.entrypoints.serve.elastic_ep.api_router import router as elastic

    from snapserve_vllm import upstream

    routers = (checkpoint, elastic, sleep)
    posted = {route.path for router in routers for route in router.routes if "POST" in route.methods}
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
