"""The circuit of Wang et al. in GPT-2 small."""

import runpy

from folders import ROOT

import patchkit as pk

SCRIPT = ROOT / "examples/ioi_circuits.py"


def test_the_default_check_passes_the_26_heads_and_fails_random_ones(gpt2):
    script = runpy.run_path(str(SCRIPT))
    task = pk.tasks.ioi(8)
    wang = pk.check_circuit(gpt2, task, script["WANG"], leave_out=0, progress=False)
    assert wang.verdict == "The circuit holds under token replacement."
    arbitrary = pk.faithfulness(gpt2, task, script["SWAP"], script["METRIC"], script["RANDOM"], progress=False)
    assert arbitrary.interval()[1] < 0.7


def test_the_26_heads_keep_most_of_the_logit_difference(gpt2):
    script, task = runpy.run_path(str(SCRIPT)), pk.tasks.ioi(32)
    ablation = pk.MeanAblation(script["three_names"](task, copies=4), by="template")
    result = pk.faithfulness(gpt2, task, ablation, pk.LogitDifference(), script["WANG"], progress=False)
    assert len({(patch.layer, patch.unit) for patch in script["WANG"]}) == 26
    whole, empty = (result.baselines[f"{run}_logit_diff"].mean() for run in ("clean", "corrupted"))
    # The paper divides by the whole model's logit difference, and does not subtract the empty circuit's.
    kept = (empty + result.effect.item() * (whole - empty)) / whole
    assert 0.70 <= kept <= 0.95
    assert abs(empty) < 0.1 * whole
