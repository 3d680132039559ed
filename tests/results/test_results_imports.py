"""Results open with no model at hand, so their code stands apart from what runs one."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import patchkit as pk

ROOT = Path(pk.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in ROOT.rglob("*.py")
}
RESULTS = [module for module in SOURCES if module.startswith("patchkit.results.")]
RUNNING = {"jobs", "methods", "runtime"}


def imports(module, source):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (origin, *(f"{origin}.{name.name}" for name in node.names))
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def running_code_reached(sources):
    """From results/, through any number of modules."""
    reached = set(RESULTS)
    waiting = list(RESULTS)
    while waiting:
        module = waiting.pop()
        new = set(imports(module, sources.get(module, ""))) - reached
        reached |= new
        waiting += new
    return {module for module in reached if module.startswith("patchkit.") and module.split(".")[1] in RUNNING}


def test_results_reach_nothing_that_runs_a_model():
    assert not running_code_reached(SOURCES)


@pytest.mark.parametrize(
    "line",
    [
        "from patchkit.runtime.engine import Engine",
        "import patchkit.runtime.engine",
        "from ..runtime import engine",
        "from patchkit import verbs",
    ],
)
def test_an_import_of_the_engine_would_be_seen(line):
    assert "patchkit.runtime.engine" in running_code_reached(SOURCES | {"patchkit.results.dataframes": line})


def test_results_have_no_cycle():
    graph = {module: set(imports(module, SOURCES[module])) for module in RESULTS}
    assert set(TopologicalSorter(graph).static_order()) >= set(RESULTS)
