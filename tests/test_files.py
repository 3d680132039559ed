"""Saving and loading."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tiny import GN, LD, STR, TASK, compare, full_disk, sweep

import patchkit as pk

DATA = Path(__file__).parent / "data"


def assert_same(loaded, original):
    for name in (
        "effect",
        "numerator",
        "denominator",
        "coords",
        "info",
        "prompts",
        "baselines",
        "ticks",
        "exact",
        "estimate",
    ):
        np.testing.assert_equal(getattr(loaded, name), getattr(original, name))
    assert (loaded.interval() == original.interval()).all()
    assert repr(loaded) == repr(original)


@pytest.fixture
def saved(model, tmp_path):
    sweep(model, TASK, STR, LD).save(path := tmp_path / "result.safetensors")
    return path


@pytest.mark.parametrize("options", [{}, {"method": "attribution", "verify": 2}])
def test_everything_survives(model, tmp_path, options):
    patcher = pk.SingleLayer("head", [1, "key.last", "last"])
    found = compare(model, TASK, {"Rauschen ü/σ": GN, "swap": STR}, [LD, pk.Probability()], patcher, **options)
    found.save(tmp_path / "new folder" / "all")
    loaded = pk.Comparison.load(tmp_path / "new folder" / "all")
    assert loaded.labels == found.labels
    assert repr(loaded.summary()) == repr(found.summary())
    assert_same(loaded[GN, LD], found[GN, LD])
    for key in found:
        found[key].save(tmp_path / "one")
        assert_same(pk.Result.load(tmp_path / "one"), found[key])
        assert_same(loaded[key], found[key])


def test_files_of_version_1_open_whole():
    expected = json.loads((DATA / "version-1.json").read_text())
    result = pk.Result.load(DATA / "result-1.safetensors")
    comparison = pk.Comparison.load(DATA / "comparison-1.safetensors")
    assert [list(key) for key in comparison] == expected["labels"]
    for loaded, values in zip([result, *(comparison[key] for key in comparison)], expected["results"], strict=True):
        for name, value in values.items():
            np.testing.assert_equal(getattr(loaded, name), value)
        assert loaded.interval().shape == (2, *loaded.effect.shape)
        assert loaded.plot().axes and "examples kept" in repr(loaded)
    assert comparison.summary().peaks.keys() == set(comparison)


def test_a_file_cut_anywhere_is_refused(saved):
    content = saved.read_bytes()
    for size in (0, 5, 100, len(content) // 2, len(content) - 1):
        saved.write_bytes(content[:size])
        with pytest.raises(pk.PatchkitError, match="truncated, damaged or not a patchkit file"):
            pk.Result.load(saved)


def test_foreign_missing_and_newer_files_are_refused(saved, tmp_path):
    with pytest.raises(pk.PatchkitError, match=r"Open it with Result\.load"):
        pk.Comparison.load(saved)
    for path in tmp_path / "absent", tmp_path:
        with pytest.raises(pk.PatchkitError, match="Check the path"):
            pk.Result.load(path)
    with safe_open(saved, "numpy") as file:
        metadata = file.metadata()
    for changed, message in ({**metadata, "version": "2"}, "Upgrade patchkit"), (None, "did not write"):
        save_file(load_file(saved), tmp_path / "other", changed)
        with pytest.raises(pk.PatchkitError, match=message):
            pk.Result.load(tmp_path / "other")


def test_a_failed_write_leaves_the_old_file(saved):
    content = saved.read_bytes()
    with full_disk(100), pytest.raises(pk.PatchkitError, match="Could not write"):
        pk.Result.load(saved).save(saved)
    assert saved.read_bytes() == content
    assert list(saved.parent.iterdir()) == [saved]
