import pytest

from snapserve.errors import InputError
from snapserve.fleet.arguments import Arguments, fit_cpu, with_defaults
from snapserve.units import GIB

CONFIG = {"num_hidden_layers": 30, "hidden_size": 576, "num_attention_heads": 9, "max_position_embeddings": 131072}


@pytest.mark.parametrize(
    "words", [["-tp", "2", "-pp=3"], ["--tensor_parallel_size=2", "--seed", "-1", "--pipeline-parallel-size", "3"]]
)
def test_every_spelling_of_the_layout_is_read(words):
    assert Arguments(words).ranks == 6 and Arguments(words).without() == words


def test_a_config_file_counts_and_the_command_line_wins(tmp_path):
    (tmp_path / "c.yaml").write_text("tensor_parallel_size: 4\ndtype: half\napi-key: [a, b]\n")
    given = Arguments(["--config", "c.yaml", "-tp", "2"], tmp_path)
    assert (given.ranks, given.values("api-key")) == (2, ["a", "b"])
    assert with_defaults(given, {"dtype": "float32", "block-size": 32}) == ["--block-size=32"]


def test_a_default_gives_way_to_the_users_opposite():
    assert with_defaults(Arguments(["--no-enforce-eager"]), {"enforce-eager": True}) == []


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--port", "1"], "before the `--`"),
        (["--load-format", "auto"], "load from the image"),
        (["-dp", "2"], "Use --replicas"),
        (["stray"], "not a vLLM option"),
        (["-dp", "two"], "whole number"),
        (["--config", "/no/such.yaml"], "cannot be read"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(words, advice):
    with pytest.raises(InputError, match=advice):
        Arguments(words).check()


@pytest.mark.parametrize(("words", "length"), [([], 4096), (["--max-model-len", "16K"], 16384)])
def test_cpu_settings_hold_a_full_sequence_and_fit_the_host(words, length):
    settings = fit_cpu(Arguments(words), CONFIG, 135_000_000, 12 * GIB, replicas=2)
    assert (settings["dtype"], settings["max-model-len"]) == ("float32", 4096)
    assert length * 2 * 30 * 576 * 4 < settings["kv-cache-memory-bytes"] < 5 * GIB


def test_a_large_model_gets_a_narrow_type_and_a_larger_one_is_refused():
    assert fit_cpu(Arguments([]), CONFIG, 8 * 10**9, 24 * GIB, 1)["dtype"] == "bfloat16"
    with pytest.raises(InputError, match=r"too little for 140\.00 GB of weights"):
        fit_cpu(Arguments([]), CONFIG, 70 * 10**9, 24 * GIB, 1)
