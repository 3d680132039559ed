"""A mkdocs hook: run each page's Python blocks in order, and put what they print and draw below them.

A block that raises fails the build, so building the site is also the test of its examples. As in a notebook, a
figure is shown if it is the value of a block's last line.
"""

import ast
import base64
import io
import re
from contextlib import chdir, redirect_stderr, redirect_stdout
from html import escape
from importlib.util import find_spec
from tempfile import TemporaryDirectory

from matplotlib import pyplot as plt
from matplotlib.figure import Figure

# A block may follow "<!-- not run: why -->", or "<!-- needs: module -->" for an optional one.
BLOCK = re.compile(r"(?:<!-- (not run|needs): (.*) -->\n)?```python\n((?s:.*?))```")


def on_page_markdown(markdown, page, **_):
    plt.switch_backend("agg")
    return with_output(markdown, page.file.abs_src_path)


def with_output(markdown, path):
    names = {"__name__": "docs"}

    def run(block):
        marker, module, source = block.groups()
        lines_above = "\n" * markdown.count("\n", 0, block.start(3))  # so that a traceback points into the page
        tree = ast.parse(lines_above + source, path)
        if marker == "not run" or (marker == "needs" and not find_spec(module)):
            return block[0]
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):  # progress bars
            value = last_value(tree, path, names)
        shown = [block[0]]
        if text := printed.getvalue().rstrip():
            shown.append(f'<pre class="output"><samp>{escape(text)}</samp></pre>')
        if isinstance(value, Figure):
            shown.append(image(value))
        plt.close("all")
        return "\n\n".join(shown)

    with TemporaryDirectory() as scratch, chdir(scratch):
        return BLOCK.sub(run, markdown)


def last_value(tree, path, names):
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, path, "exec"), names)
    return eval(compile(ast.Expression(last), path, "eval"), names) if last else None


def image(figure):
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    alt = escape(figure.get_suptitle() or figure.axes[0].get_title() or "The figure that the code above draws")
    return f'<p><img alt="{alt}" width="{figure.get_figwidth() * 100:.0f}" src="{source}"></p>'
