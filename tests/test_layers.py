"""The import rules of the architecture page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "snapserve.memory",
    "snapserve.snapshot",
    "snapserve.processes",
    "snapserve.multicast",
    "snapserve.migration",
    "snapserve.fleet",
    "snapserve.cluster",
    "snapserve_vllm",
    "snapserve_ray",
    "snapserve.cli",
]


def imports():
    for path in [*ROOT.glob("snapserve/*/*.py"), *ROOT.glob("integrations/*/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("integrations.")
        yield from ((module, name) for name in re.findall(r"^ *(?:from|import) ([\w.]+)", path.read_text(), re.M))


def layer(module):
    return next((number for number, name in enumerate(LAYERS) if module.startswith(name)), -1)


def test_imports_run_one_way():
    assert [(module, name) for module, name in imports() if layer(name) > layer(module)] == []


def test_only_the_upstream_files_import_vllm():
    modules = {module for module, name in imports() if name.split(".")[0] == "vllm"}
    parts = ("", "_lora", "_requests", "_scheduler", "_unsupported")
    assert modules == {f"snapserve_vllm.upstream{part}" for part in parts}


def test_only_the_ray_integration_imports_ray_and_only_its_upstream_files_what_is_private():
    found = [(module, name) for module, name in imports() if name.split(".")[0] == "ray"]
    assert {module.split(".")[0] for module, _ in found} == {"snapserve_ray"}
    assert {module for module, name in found if "._" in name} == {f"snapserve_ray.upstream{p}" for p in ("", "_llm")}
