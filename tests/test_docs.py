"""The code in the docs runs, the reference is whole, and the package keeps its layout."""

import ast
import dataclasses
import inspect
import re

import pytest
from helpers import ROOT

import jaxformer as jf
from jaxformer import plot, training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# From the bottom up. A module imports only from its own level or below.
LEVELS = [
    "_core", "config masks rope_scaling sharding", "kernels", "layers", "blocks embedding heads stacking", "stacks",
    "model", "decoding", "analysis storage plot", "training interop",
]  # fmt: skip


def snippets(page):
    return re.findall(r"(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)


def marks_for(page, extra):
    if extra:
        return [getattr(pytest.mark, extra)]
    return [] if page.stem in ("README", "guide", "accelerators") else [pytest.mark.slow]


@pytest.mark.parametrize(
    ("page", "extra"),
    [
        pytest.param(page, extra, id=f"{page.stem}-{extra}", marks=marks_for(page, extra))
        for page in PAGES
        for extra in sorted({extra for extra, _ in snippets(page)})
    ],
)
def test_the_code_on_a_page_runs(page, extra, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for needs, code in snippets(page):
        if needs in ("", extra):
            exec(compile(code, page.name, "exec"), names)
    assert names["jf"] is jf


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_name_and_argument():
    text = (ROOT / "docs/api.md").read_text()
    for field in dataclasses.fields(jf.Config):
        assert f"`{field.name}`" in text
    for module, prefix in [(jf, ""), (training, ""), (plot, r"plot\.")]:
        for name in set(module.__all__) - {"Config", "Cache", "Site"}:
            listed = re.search(rf"`{prefix}{name}\((.*?)\)`", text)
            assert listed, name
            assert re.findall(r"\b[a-z]\w*", listed[1]) == list(inspect.signature(getattr(module, name)).parameters), (
                name
            )


def test_imports_point_downward_and_never_to_torch():
    level = {name: index for index, names in enumerate(LEVELS) for name in names.split()}
    for path in set((ROOT / "jaxformer").rglob("*.py")) - {ROOT / "jaxformer/__init__.py"}:
        own = level[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    top, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    assert top not in ("torch", "transformers"), path
                    assert top != "jaxformer" or level[rest[0]] <= own, (path, rest)
