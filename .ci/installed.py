"""A sweep and a plot with an installed patchkit, run outside the checkout."""

from importlib.resources import files
from pathlib import Path

import patchkit as pk

assert "site-packages" in pk.__file__ and files("patchkit").joinpath("py.typed").is_file()
model, task = pk.load("openai-community/gpt2"), pk.tasks.facts()
result = pk.patch_sweep(model, task, pk.SymmetricTokenReplacement(), pk.LogitDifference(), pk.SingleLayer("resid_post"))
assert abs(result.effect[-1] - 1) < 1e-4, result
result.plot().savefig("plot.png")
assert Path("plot.png").stat().st_size > 10_000
print("The installed package works.")
