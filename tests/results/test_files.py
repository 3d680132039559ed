"""Saving and loading."""

import hashlib
import json

import numpy as np
import pytest
from folders import DATA
from made_up import result
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tiny import GN, LD, STR, TASK, compare, full_disk, sweep

import patchkit as pk
from patchkit.files import read_file, write_file


def assert_same(loaded, original):
    for name in (
        "effect",
        "numerator",
        "denominator",
        "coords",
        "info",
        "prompts",
        "baselines",
        "meta",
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


@pytest.mark.parametrize("version", [1, 2])
def test_sample_files_open_whole(version):
    """Both versions hold the same sweep."""
    expected = json.loads((DATA / "version-1.json").read_text())
    result = pk.Result.load(DATA / f"result-{version}.safetensors")
    comparison = pk.Comparison.load(DATA / f"comparison-{version}.safetensors")
    assert [list(key) for key in comparison] == expected["labels"]
    for loaded, values in zip([result, *(comparison[key] for key in comparison)], expected["results"], strict=True):
        is_probability = loaded.info["metric"] == "Probability()"
        divides_by = "nothing" if is_probability else "mean gap"
        quantity = "probability" if is_probability else "logit difference"
        traits = {"is_probability": is_probability, "divides_by": divides_by, "quantity": quantity}
        assert loaded.info["metric_traits"].items() >= traits.items()
        for name, value in values.items():
            found = {key: loaded.info[key] for key in value} if name == "info" else getattr(loaded, name)
            np.testing.assert_equal(found, value)
        assert loaded.interval().shape == (2, *loaded.effect.shape)
        assert loaded.plot().axes and "examples kept" in repr(loaded)
    assert comparison.summary().peaks.keys() == set(comparison)


def write_version_1(path, kind, header, arrays):
    save_file(arrays, path, {"format": "patchkit", "version": "1", "kind": kind, "header": json.dumps(header)})


@pytest.mark.parametrize(
    ("metric", "divides_by"),
    [
        ("LogitDifference(normalize='example')", "gap"),
        ("LogitDifference(normalize=None)", "nothing"),
        ("StolfoRelative()", "probability"),
        ("KLDivergence()", "nothing"),
        ("my_metric", "unknown"),
    ],
)
def test_a_result_of_version_1_gets_its_metrics_traits(tmp_path, metric, divides_by):
    header, arrays = read_file(DATA / "result-1.safetensors", "Result")
    header["info"]["metric"] = metric
    write_version_1(tmp_path / "old", "Result", header, arrays)
    traits = pk.Result.load(tmp_path / "old").info["metric_traits"]
    assert (traits["is_probability"], traits["divides_by"]) == (False, divides_by)


@pytest.mark.parametrize("write", [write_version_1, write_file])
@pytest.mark.parametrize("arrays", [{}, {"none": np.zeros((0, 3)), "one": np.array(True), "header": np.arange(3)}])
def test_a_checkpoints_files_read_in_both_versions(tmp_path, write, arrays):
    header = {"text": "中 \ud83d \n"}
    write(tmp_path / "piece", "piece", header, arrays)
    np.testing.assert_equal(read_file(tmp_path / "piece", "piece"), (header, arrays))


def test_the_checksum_is_as_documented():
    with safe_open(DATA / "result-2.safetensors", "numpy") as file:
        metadata = file.metadata()
    content = b"Result\n"
    for name, array in sorted(load_file(DATA / "result-2.safetensors").items()):
        content += f"{name} {array.dtype} [{', '.join(map(str, array.shape))}]\n".encode() + array.tobytes()
    assert metadata["sha256"] == hashlib.sha256(content).hexdigest()


def test_a_bit_flipped_anywhere_is_refused(tmp_path):
    write_file(path := tmp_path / "small", "piece", {"seed": 0}, {"values": np.arange(6.0).reshape(2, 3)})
    content = path.read_bytes()
    for index in range(len(content)):
        for bit in 1, 2, 64:
            path.write_bytes(content[:index] + bytes([content[index] ^ bit]) + content[index + 1 :])
            with pytest.raises(pk.PatchkitError):
                read_file(path, "piece")


@pytest.mark.parametrize("damage", ["zeros", "prompt", "type", "shape"])
def test_damage_that_leaves_a_valid_safetensors_file_is_refused(tmp_path, damage):
    original = result(np.arange(1.0, 7).reshape(2, 3))
    original.save(path := tmp_path / "result")
    before, after = {
        "zeros": (original.numerator.tobytes(), bytes(48)),
        "prompt": (b"prompt 1", b"prompt 7"),
        "type": (b"F64", b"I64"),
        "shape": (b"[2,3]", b"[3,2]"),
    }[damage]
    path.write_bytes(path.read_bytes().replace(before, after))
    assert load_file(path)
    with pytest.raises(pk.PatchkitError, match=r"damaged.*checksum"):
        pk.Result.load(path)


def test_long_chinese_prompts_are_saved(tmp_path):
    prompts = [chr(0x4E00 + index) * 8000 for index in range(2000)]
    long = result(np.ones((2000, 2)), prompts=prompts)
    long.save(tmp_path / "one")
    assert pk.Result.load(tmp_path / "one").prompts == prompts
    pk.Comparison({("noise", metric): long for metric in "abc"}).save(tmp_path / "over 100 MB")
    assert pk.Comparison.load(tmp_path / "over 100 MB")["noise", "c"].prompts == prompts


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
    for changed, message in ({**metadata, "version": "3"}, "Upgrade patchkit"), (None, "did not write"):
        save_file(load_file(saved), tmp_path / "other", changed)
        with pytest.raises(pk.PatchkitError, match=message):
            pk.Result.load(tmp_path / "other")


def test_a_failed_write_leaves_the_old_file(saved):
    content = saved.read_bytes()
    with full_disk(100), pytest.raises(pk.PatchkitError, match="Could not write"):
        pk.Result.load(saved).save(saved)
    assert saved.read_bytes() == content
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("shortcuts", "tier"),
    [(["batch", "layers", "tokens"], "stream"), (["batch", "layers"], "rows"), (["batch"], "batches"), ([], "plain")],
)
def test_an_old_file_gets_its_tier_and_keeps_its_shortcuts(tmp_path, shortcuts, tier):
    header, arrays = read_file(DATA / "result-2.safetensors", "Result")
    header["info"]["shortcuts"] = shortcuts
    write_file(tmp_path / "old", "Result", header, arrays)
    info = pk.Result.load(tmp_path / "old").info
    assert (info["tier"], info["shortcuts"]) == (tier, shortcuts)
