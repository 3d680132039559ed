"""The notebooks, scripts and GPU benchmarks, each at a small size."""

import os
import runpy
import shutil
import sys

import nbformat
import numpy as np
import pytest
from folders import ROOT
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

import patchkit as pk

SMALL = "N, COUNTRIES, DRAWS, LEAVE_OUT = 2, 3, 2, 1"


@pytest.fixture(scope="module")
def kernel():
    """One for all notebooks, since importing the libraries takes longer than most of them."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(env={name: value for name, value in os.environ.items() if name != "MPLBACKEND"})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.example
@pytest.mark.hub
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, kernel, tmp_path):
    notebook = nbformat.read(path, 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\n{SMALL}"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd -q {tmp_path}"))
    shutil.copy(ROOT / "examples/agreement.csv", tmp_path)
    client = NotebookClient(notebook, kernel, timeout=300)
    client.execute()
    client.kc.stop_channels()
    pictures = [sum("image/png" in out.get("data", ()) for out in cell.get("outputs", ())) for cell in notebook.cells]
    assert max(pictures) == 1, "each figure shows, and once"


def run_script(path, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [path.name, *map(str, arguments)])
    monkeypatch.syspath_prepend(path.parent)
    return runpy.run_path(str(path), run_name="__main__")


@pytest.mark.example
@pytest.mark.hub
def test_the_appendix_writes_its_figure_and_table(tmp_path, monkeypatch, capsys):
    script = run_script(ROOT / "examples/arithmetic_appendix.py", ["--n", 4, "--out", tmp_path], monkeypatch)
    saved = {op: pk.Comparison.load(tmp_path / f"{name}.safetensors") for op, name in script["OPERATORS"].items()}
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[2:11]]
    for op, _, _, metric, _, layer, _, _, ratio in rows:
        swap, noise = (saved[op][corruption, metric].effect for corruption in ("STR", "GN"))
        assert int(layer) == np.abs(swap).argmax()
        assert abs(float(ratio.replace(",", ""))) == pytest.approx(np.abs(swap).max() / np.abs(noise).max(), rel=0.01)
    assert "0.285 / 0.165" in script["table"](saved, with_paper=True)
    assert (tmp_path / "arithmetic.png").stat().st_size > 10_000


def test_the_pairs_of_causal_gym_are_mirrored_and_held_out():
    script = runpy.run_path(str(ROOT / "examples/causal_gym.py"))
    for name in script["FRAMES"]:
        train, test = ({(e.prompt, e.counterfactual) for e in task} for task in script["tasks"](name))
        assert (len(train), len(test)) == (400, 100) and not train & test
        assert {(other, own) for own, other in train} == train


@pytest.mark.example
@pytest.mark.parametrize("name", ["gpt2", "llama", "writing", "edges", "appendix", "tracing"])
def test_gpu_benchmarks_run_at_a_small_shape(name, monkeypatch, capsys):
    run_script(ROOT / "benchmarks/gpu.py", [name, "--small", "--n", 3, "--runs", 1, "--no-peers"], monkeypatch)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    tiers = {row.rsplit("|", 2)[1].strip() for row in rows} - {"tier", "---", ""}
    assert tiers == {"stream"} or (name, tiers) == ("appendix", {"rows"})  # GPT-J has its own attention in 5.23
