"""Real models against log-probabilities from an independent implementation."""

import json
from math import exp

import numpy as np
import pytest
from folders import DATA
from tiny import LD, STR, answer, foil

import patchkit as pk

LINES = [json.loads(line) for line in (DATA / "golden.jsonl").read_text().splitlines()]


def name(line):
    return f"{line['model'].split('/')[1]}-{line['site']}-{line['at']}-{line['width']}"


def compare(pretrained, line, metrics, engine="auto", layers=None):
    example = pk.Example(line["prompt"], line["answer"], counterfactual=line["counterfactual"], foil=line["foil"])
    patcher = pk.SlidingWindow(line["width"], line["site"], line["at"], layers=layers)
    return pk.compare(pretrained(line["model"]), pk.Task([example]), [STR], metrics, patcher, engine=engine)


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize("line", LINES, ids=name)
def test_log_probabilities(pretrained, line, engine):
    depth = len(line["patched_logprob"])
    layers = [0, depth - 2] if engine == "plain" else [*range(depth)]  # there a cell is a whole pass
    found = compare(pretrained, line, [answer, foil], engine, layers)
    allowed = 5e-3 if "pythia" in line["model"] else 1e-3
    for metric, name in (answer, "patched_logprob"), (foil, "patched_foil_logprob"):
        np.testing.assert_allclose(found[STR, metric].effect, np.array(line[name])[layers], atol=allowed, rtol=0)
    info = found[STR, answer].info
    for run in ("clean", "corrupted"):
        assert info[f"{run}_logprob"] == pytest.approx(line[run][0], abs=allowed)
    assert info["tier"] == ("stream" if engine == "auto" else "plain")
    assert not info["audits_failed"]


@pytest.mark.parametrize("line", [x for x in LINES if (x["site"], x["at"]) == ("mlp_out", "last")], ids=name)
def test_metrics_by_hand(pretrained, line):
    raw = pk.LogitDifference(None)
    found = compare(pretrained, line, [pk.Probability(), LD, raw, pk.StolfoRelative()])
    (clean, clean_foil), (bad, bad_foil) = line["clean"], line["corrupted"]
    allowed = 5e-3 if "pythia" in line["model"] else 1e-3
    for layer, (r, other) in enumerate(zip(line["patched_logprob"], line["patched_foil_logprob"], strict=True)):
        gain, gap = (r - other) - (bad - bad_foil), (clean - clean_foil) - (bad - bad_foil)
        stolfo = ((exp(r) - exp(bad)) / exp(bad) + (exp(bad_foil) - exp(other)) / exp(other)) / 2
        assert found[STR, pk.Probability()].effect[layer] == pytest.approx(exp(r) - exp(bad), abs=2 * allowed * exp(r))
        assert found[STR, raw].effect[layer] == pytest.approx(gain, abs=allowed)
        assert found[STR, LD].effect[layer] == pytest.approx(gain / gap, abs=allowed / abs(gap))
        assert found[STR, pk.StolfoRelative()].effect[layer] == pytest.approx(stolfo, abs=allowed, rel=allowed)
