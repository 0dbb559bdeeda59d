"""Steps of `mkdocs build` that let one set of Markdown files serve both the repository and the site.

The README becomes the front page, the scripts that pages link to become pages, equations become MathML, and each
public name in backticks links to its entry in the reference.
"""

import html
import posixpath
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent
PAGES_AT_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
SCRIPTS = ["train_toy.py", "examples/*.py", "benchmarks/*.py", "benchmarks/*.sh"]
# The manual offers these files to copy.
LAYERS = ["attention", "ffn", "gated_delta", "latent_attention", "mamba2", "short_conv"]
SCRIPTS += ["jaxformer/models/block.py", *(f"jaxformer/layers/{name}.py" for name in LAYERS)]

LINK = re.compile(r"\]\((?!https?:)([^)#]+)")
EQUATION = re.compile(r'<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', re.DOTALL)
# Links, headings, code blocks and the bold names of arguments are matched only so that they can be left alone.
NAME_IN_CODE = re.compile(r"<(a|autoref|b|h\d|pre)\b.*?</\1>|<code>(?P<name>[\w.]+)</code>", re.DOTALL)
# In prose these are more often a field or a method than the function. With `jf.` in front they are linked.
AMBIGUOUS = {"attention", "field", "linear", "rope", "save", "stack"}


def scripts() -> list[str]:
    return [path.relative_to(ROOT).as_posix() for pattern in SCRIPTS for path in sorted(ROOT.glob(pattern))]


def reference_entries() -> dict[str, str]:
    """For each way in which prose writes a public name, the identifier of its entry."""
    entries = {}
    for page in (ROOT / "docs/reference").glob("*.md"):
        for identifier in re.findall(r"^::: (\S+)", page.read_text("utf-8"), re.MULTILINE):
            name = identifier.removeprefix("jaxformer.")
            for spelling in (identifier, name, f"jf.{name}", name.removeprefix("training.")):
                if spelling not in AMBIGUOUS:
                    entries[spelling] = identifier
    return entries


def on_files(files: Files, config: MkDocsConfig) -> None:
    for file, page in PAGES_AT_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / file).read_text("utf-8")))
    for script in scripts():
        language = "python" if script.endswith(".py") else "sh"
        code = (ROOT / script).read_text("utf-8")
        content = f"---\nsearch:\n  exclude: true\n---\n# `{script}`\n\n````{language}\n{code}````\n"
        files.append(File.generated(config, f"source/{script}.md", content=content))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Turn each link between files of the repository into one between pages of the site."""
    here = page.file.src_uri
    if here.startswith("source/"):
        return markdown
    folder = "" if here in PAGES_AT_ROOT.values() else posixpath.dirname(f"docs/{here}")

    def relink(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder, link[1]))
        if target in PAGES_AT_ROOT:
            target = PAGES_AT_ROOT[target]
        elif target.startswith("docs/"):
            target = target.removeprefix("docs/")
        else:
            target = f"source/{target}.md"
        return "](" + posixpath.relpath(target, posixpath.dirname(here) or ".")

    return LINK.sub(relink, markdown)


def on_page_content(content: str, **_: object) -> str:
    return link_public_names(EQUATION.sub(render_equation, content))


def render_equation(equation: re.Match[str]) -> str:
    tag, latex = equation[1], html.unescape(equation[2])
    mathml = convert(latex, display="block" if tag == "div" else "inline")
    return f'<{tag} class="equation">{mathml}</{tag}>'


def link_public_names(content: str) -> str:
    entries = reference_entries()

    def link(match: re.Match[str]) -> str:
        name = match["name"] or ""
        if name in entries:
            return f'<autoref identifier="{entries[name]}">{match[0]}</autoref>'
        if name.startswith("site."):
            return f'<autoref identifier="jaxformer.Site.{name.removeprefix("site.")}" optional>{match[0]}</autoref>'
        return match[0]

    return NAME_IN_CODE.sub(link, content)
