"""The docs against the product. A page's Python blocks run in order, as one script."""

import re
from importlib.util import find_spec
from pathlib import Path

import families
import pytest
import torch
from shrink import tiny_model

import patchkit as pk
from patchkit.models.families import FAMILIES
from patchkit.models.inspection import inspect_model
from patchkit.planning.taps import SITES

ROOT = Path(__file__).parent.parent
# A block may follow "<!-- not run: why -->", or "<!-- needs: module -->" for an optional one.
BLOCK = re.compile(r"(?:<!-- (not run|needs): (.*) -->\n)?```python\n((?s:.*?))```")
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.hub
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {"__name__": "docs"}
    for block in BLOCK.finditer(text):
        marker, module, source = block.groups()
        code = compile("\n" * text.count("\n", 0, block.start(3)) + source, page, "exec")
        if marker is None or (marker == "needs" and find_spec(module)):
            exec(code, names)
    assert names["pk"] is pk


def test_the_table_of_families_is_true():
    documented = families.documented()
    assert documented.keys() >= FAMILIES.keys()
    for family in FAMILIES:
        with torch.no_grad():
            found = {tap.site for tap in inspect_model(tiny_model(family), None, [(2, 3, 4)]).places}
        assert {site: "✓" if site in found else "–" for site in SITES} == documented[family], family


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: patchkit\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(pk.__all__) <= set(listed)
