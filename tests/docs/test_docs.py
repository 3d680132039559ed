"""The docs against the product. The pages' Python blocks run when the site is built, and not here."""

import re
import runpy

import families
import pytest
import torch
from folders import ROOT
from shrink import tiny_model

import patchkit as pk
from patchkit.models.families import FAMILIES
from patchkit.models.inspection import inspect_model
from patchkit.sites import SITES

with_output = runpy.run_path(str(ROOT / "scripts/run_blocks.py"))["with_output"]


@pytest.mark.hub
def test_the_readme_runs():
    text = (ROOT / "README.md").read_text("utf-8")
    assert with_output(text + "\n```python\nprint(pk.__version__)\n```", "README.md").endswith(
        f"<samp>{pk.__version__}</samp></pre>"
    )


def test_a_page_shows_what_its_blocks_print_and_draw():
    page = """```python
from matplotlib.figure import Figure
tag = "<b>"
```
<!-- not run: it would fail -->
```python
1 / 0
```
```python
print(tag)
Figure().add_subplot(title="a title").figure
```"""
    shown = with_output(page, "page.md").removeprefix(page)
    assert shown.startswith('\n\n<pre class="output"><samp>&lt;b&gt;</samp></pre>\n\n<p><img alt="a title"')


def test_a_failing_block_fails_its_page():
    with pytest.raises(ZeroDivisionError):
        with_output("```python\n1 / 0\n```", "page.md")


def test_the_table_of_families_is_true():
    documented = families.documented()
    assert documented.keys() >= FAMILIES.keys()
    for family in FAMILIES:
        with torch.no_grad():
            found = {tap.site for tap in inspect_model(tiny_model(family), None, [(2, 3, 4)]).places}
        assert {site: "✓" if site in found else "–" for site in SITES} == documented[family], family


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: patchkit\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert {*pk.__all__, "metrics"} <= set(listed)
