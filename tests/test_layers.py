"""The import rules of the architecture page. Imports inside functions and under TYPE_CHECKING count."""

import ast
import functools
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHARED = ["errors", "units", "settings", "metrics", "notifier", "tasks", "buffers"]
"""Modules that any package may import."""
LAYERS = [
    *SHARED,
    *("memory", "snapshot", "processes", "rpc", "multicast", "migration", "engine", "api", "gateway", "node"),
    *("controller", "doctor", "snapserve_vllm", "snapserve_ray", "_api", "snapserve", "cli", "__main__"),
]
"""Each imports only those before it. `snapserve` is the package's own `__init__.py`, with the Python API."""


@functools.cache
def sources():
    paths = [*ROOT.glob("snapserve/**/*.py"), *ROOT.glob("integrations/*/**/*.py")]
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {
        name.removeprefix("integrations.").removesuffix(".__init__"): path.read_text()
        for name, path in zip(names, paths, strict=True)
    }


def imports(modules):
    """Pairs of a module and one that it imports."""
    for module, text in modules.items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import."
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield module, name if name in modules else node.module


def layer(module):
    return LAYERS.index(module.removeprefix("snapserve.").split(".")[0])


def upward_imports(modules):
    return sorted(
        {(module, name) for module, name in imports(modules) if name in modules and layer(name) > layer(module)}
    )


def cycle(modules):
    graph = graphlib.TopologicalSorter()
    for module, name in imports(modules):
        graph.add(module, name)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_packages_import_one_way():
    assert upward_imports(sources()) == []


def test_no_modules_import_each_other_in_a_cycle():
    assert cycle(sources()) == []


def test_imports_inside_functions_and_for_type_checking_are_found():
    modules = {
        "snapserve.node.a": "def f():\n    from snapserve.controller import b",
        "snapserve.controller.b": "if TYPE_CHECKING:\n    from snapserve.controller.c import C",
        "snapserve.controller.c": "import snapserve.node.a",
    }
    assert upward_imports(modules) == [("snapserve.node.a", "snapserve.controller.b")]
    assert set(cycle(modules)) == set(modules)


def test_only_the_upstream_files_import_vllm():
    modules = {module for module, name in imports(sources()) if name.split(".")[0] == "vllm"}
    parts = ("", "_kv_layout", "_lora", "_pause", "_requests", "_responses", "_scheduler", "_speech", "_unsupported")
    assert modules == {f"snapserve_vllm.upstream{part}" for part in parts}


def test_only_the_ray_integration_imports_ray_and_only_its_upstream_files_what_is_private():
    found = [(module, name) for module, name in imports(sources()) if name.split(".")[0] == "ray"]
    assert {module.split(".")[0] for module, _ in found} == {"snapserve_ray"}
    assert {module for module, name in found if "._" in name} == {f"snapserve_ray.upstream{p}" for p in ("", "_llm")}
