"""Both lenses on GPT-2 small, against values that TransformerLens gave."""

import json

import numpy as np
import pytest
from folders import ROOT

import patchkit as pk

RECORDED = json.loads((ROOT / "tests/data/lenses_of_transformer_lens.json").read_text("utf-8"))
TASK = pk.Task(pk.Example(prompt, answer, foil=foil) for prompt, answer, foil in RECORDED["examples"])


def test_the_lens(gpt2):
    found = pk.logit_lens(gpt2, TASK, progress=False)["top_probability"]
    np.testing.assert_allclose(found, RECORDED["values"]["top_probability"], atol=1e-4)


@pytest.mark.parametrize("site", ["head", "neuron", "attn_out", "mlp_out"])
def test_attribution(gpt2, site):
    found = pk.logit_attribution(gpt2, TASK, site, progress=False).per_example.reshape(len(TASK), -1)
    recorded = found[:, RECORDED["neurons"]] if site == "neuron" else found
    np.testing.assert_allclose(recorded, RECORDED["values"][site], atol=1e-4)
