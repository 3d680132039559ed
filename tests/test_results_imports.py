"""Results open with no model at hand, so their code stands apart from what runs one."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import patchkit as pk

RUNNING = {"engine", "jobs", "methods", "runtime", "planning"}


def imports(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{name.name}" for name in node.names))
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_results_import_nothing_that_runs_a_model_and_have_no_cycle():
    files = Path(pk.__file__).parent.glob("results/*.py")
    graph = {f"patchkit.results.{path.stem}": set(imports(path)) for path in files}
    assert not set().union(*graph.values()) & {f"patchkit.{package}" for package in RUNNING}
    TopologicalSorter(graph).prepare()
