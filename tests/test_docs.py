"""The code in the docs gives what it says, and the package keeps its layout."""

import ast
import contextlib
import doctest
import io
import itertools
import re

import jax
import numpy as np
import pytest
from helpers import ROOT

from jaxformer.kernels.backends.mosaic import OLDEST_JAX

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# From the bottom up. A module imports only from its own level or below.
LEVELS = [
    "_core",
    "inputs",
    "kernels",
    "site",
    "layers",
    "models",
    "decoding",
    "analysis storage",
    "training interop study plot",
]


def snippets(page):
    return re.findall(r"(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)


def marks_for(page, extra):
    if extra == "mosaic":
        return [pytest.mark.slow, pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX, reason="this JAX is too old")]
    if extra:
        return [getattr(pytest.mark, extra)]
    return [] if page.stem in ("README", "speed") else [pytest.mark.slow]


def stated_output(lines, statement):
    """What the lines of comment directly under a statement say that it prints."""
    comments = itertools.takewhile(lambda line: line.lstrip().startswith("#"), lines[statement.end_lineno :])
    return "".join(line.lstrip()[2:] + "\n" for line in comments)


def stated_shape(lines, statement):
    """The axes in a comment such as `# [batch, 32, d_model]` at the end of an assignment."""
    found = re.search(r"  # \[(.*?)\]", lines[statement.end_lineno - 1])
    return found[1].split(", ") if found else None


def has_shape(array, axes):
    """A number is an axis of that size, a name is an axis of any size, and `*name` is any number of axes."""
    patterns = [r"(\d+ )*" if axis[0] == "*" else f"{axis} " if axis.isdecimal() else r"\d+ " for axis in axes]
    return bool(re.fullmatch("".join(patterns), "".join(f"{size} " for size in array.shape)))


def run_and_check(code, names, page="a page"):
    """Run a snippet, hold it to the results that it states, and return how many it states."""
    lines, stated = code.splitlines(), 0
    for statement in ast.parse(code).body:
        where = f"{page}: {lines[statement.lineno - 1]}"
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(ast.Module([statement], []), page, "exec"), names)
        stated += isinstance(statement, ast.Assert)
        if "print(" in ast.unparse(statement) and (expected := stated_output(lines, statement)):
            fits = doctest.OutputChecker().check_output(expected, printed.getvalue(), doctest.ELLIPSIS)
            assert fits, f"{where} printed {printed.getvalue()}"
            stated += 1
        if axes := stated_shape(lines, statement):
            assert isinstance(statement, ast.Assign), f"{where} states a shape, but assigns nothing"
            array = eval(ast.unparse(statement.targets[0]), names)
            array = array[0] if isinstance(array, tuple) else array  # In `logits, cache = ...` it is the first's.
            assert has_shape(array, axes), f"{where} has shape {array.shape}"
            stated += 1
    return stated


@pytest.mark.parametrize(
    ("page", "extra"),
    [
        pytest.param(page, extra, id=f"{page.stem}-{extra}", marks=marks_for(page, extra))
        for page in PAGES
        for extra in sorted({extra for extra, _ in snippets(page)})
    ],
)
def test_the_code_on_a_page_gives_the_results_that_it_states(page, extra, tmp_path):
    names = {"__name__": "__main__"}
    with contextlib.chdir(tmp_path):
        stated = sum(run_and_check(code, names, page.name) for needs, code in snippets(page) if needs in ("", extra))
    assert stated, "state a result: an assert, a comment under a print, or a shape in a comment"


@pytest.mark.parametrize(
    ("code", "right", "wrong"),
    [
        ("print(2 + 2)\n# {}", "4", "5"),
        ("print('a long line')\n# a ... {}", "line", "word"),
        ("for i in range(2):\n    print(i)\n# 0\n# {}", "1", "2"),
        ("x = np.ones((2, 3))  # [batch, {}]", "3", "4"),
        ("x = np.ones((2, 3))  # [{}, width]", "batch", "batch, length"),
        ("x, y = np.ones((2, 3, 4)), None  # [*batch, {}]", "4", "3"),
        ("assert 2 + 2 == {}", "4", "5"),
    ],
)
def test_a_wrong_statement_in_a_snippet_fails(code, right, wrong):
    assert run_and_check(code.format(right), {"np": np}) == 1
    with pytest.raises(AssertionError):
        run_and_check(code.format(wrong), {"np": np})


def test_links_lead_somewhere():
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert ROOT / "docs/guide.md" in links
    assert [link for link in links if not link.exists()] == []


def test_imports_point_downward_and_never_to_torch():
    level = {name: index for index, names in enumerate(LEVELS) for name in names.split()}
    for path in set((ROOT / "jaxformer").rglob("*.py")) - {ROOT / "jaxformer/__init__.py"}:
        own = level[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    top, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    assert top not in ("torch", "transformers"), path
                    if top == "jaxformer" and path.parent.name == "study":  # It is written on the public API alone.
                        assert rest in ([], ["training"]) or rest[0] == "study", (path, rest)
                    elif top == "jaxformer":
                        assert level[rest[0]] <= own, (path, rest)
