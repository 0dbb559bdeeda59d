"""The reference has every public name, and each docstring describes every argument."""

import dataclasses
import functools
import importlib
import inspect
import re
import types

import pytest
from helpers import ROOT

MODULES = [
    "jaxformer",
    "jaxformer.training",
    "jaxformer.study",
    "jaxformer.plot",
    "jaxformer.interop.nnx",
    "jaxformer.interop.linen",
]
PUBLIC = {
    f"{module}.{name}": getattr(importlib.import_module(module), name)
    for module in MODULES
    for name in importlib.import_module(module).__all__
}


def names_in_section(doc, title):
    """The names that start the items of a section, such as `Args`, of a Google-style docstring."""
    section = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", doc + "\n", re.MULTILINE)
    return re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []


def faults_of_function(function):
    doc, function = inspect.getdoc(function) or "", inspect.unwrap(function)
    # A bare copy has the signature of the source, which the reference shows, whatever `__signature__` says.
    signature = inspect.signature(types.FunctionType(function.__code__, {}, closure=function.__closure__))
    arguments = [name for name in signature.parameters if name not in ("self", "cls")]
    faults = faults_of_first_line(doc)
    if names_in_section(doc, "Args") != arguments:
        faults.append(f"Args should list {arguments}")
    has_result = function.__annotations__.get("return", "unstated") not in (None, "None")
    if has_result and not re.search(r"^(Returns|Yields):$", doc, re.MULTILINE):
        faults.append("it has no Returns section")
    return faults


def faults_of_class(cls):
    doc = inspect.cleandoc(cls.__doc__ or "")
    faults = faults_of_first_line(doc)
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    described = [*names_in_section(doc, "Attributes"), "parent", "name"]  # Flax adds these two to a Linen module.
    faults += [f"Attributes lacks {name}" for name in fields if name not in described and not name.startswith("_")]
    for name, member in vars(cls).items():
        if name.startswith("_") or name in ("replace", "setup"):  # Flax's own names
            continue
        if inspect.isfunction(member):
            faults += [f"{name}: {fault}" for fault in faults_of_function(member)]
        elif isinstance(member, property | functools.cached_property):
            faults += [f"{name}: {fault}" for fault in faults_of_first_line(member.__doc__ or "")]
    return faults


def faults_of_first_line(doc):
    summary = doc.split("\n\n")[0].strip()
    return [] if summary.endswith(".") and "\n" not in summary else ["it does not open with one line of its own"]


def test_the_reference_has_every_public_name_once():
    pages = (ROOT / "docs/reference").glob("*.md")
    entries = [name for page in pages for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)]
    assert sorted(entries) == sorted(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_full_docstring(name):
    public = PUBLIC[name]
    assert (faults_of_class(public) if inspect.isclass(public) else faults_of_function(public)) == []
