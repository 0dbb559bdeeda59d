"""A compiled program is used again exactly while the user's code would compute the same."""

import argparse
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from flax import struct
from helpers import SMALL, close, make, normal, token_ids

import jaxformer as jf

Q, K, V = normal(3, 6, 1, 4)
ZEROS = np.zeros((1, 16), np.float32)
AMOUNT = 0
MY_SETTINGS = types.ModuleType("my_settings")


def through_a_helper():
    return AMOUNT


def ways_to_read_an_amount():
    """For each way, a part that adds the amount, and what sets it."""
    amount, table, array, options = 0, {}, np.zeros(1), argparse.Namespace()

    nested = argparse.Namespace(model=types.SimpleNamespace(ffn=argparse.Namespace(gate=argparse.Namespace())))

    def set_variable(value):
        nonlocal amount
        amount = value

    class Adding(jf.Part):
        def __call__(self, h):
            return h + self.amount

    return {
        "closure": (lambda h: h + amount, set_variable),
        "global": (lambda h: h + through_a_helper(), lambda value: globals().update(AMOUNT=value)),
        "module": (lambda h: h + MY_SETTINGS.amount, lambda value: setattr(MY_SETTINGS, "amount", value)),
        "dict": (lambda h: h + table["amount"], lambda value: table.update(amount=value)),
        "array": (lambda h: h + float(array[0]), array.fill),
        "object": (lambda h: h + options.amount, lambda value: setattr(options, "amount", value)),
        "nested": (
            lambda h: h + nested.model.ffn.gate.amount,
            lambda value: setattr(nested.model.ffn.gate, "amount", value),
        ),
        "class": (Adding(), lambda value: setattr(Adding, "amount", value)),
        "method": (Adding(), lambda value: setattr(Adding, "__call__", lambda self, h: h + value)),
    }


@pytest.mark.parametrize("way", ways_to_read_an_amount())
def test_a_part_sees_a_new_value(way):
    part, set_amount = ways_to_read_an_amount()[way]
    for amount in (1, 4, 1):
        set_amount(amount)
        assert np.asarray(jf.block(part, ZEROS, SMALL))[0, 0] == amount


def test_a_global_with_the_name_of_an_attribute_is_not_read(monkeypatch):
    traces = []

    def part(h, *, site):
        traces.append(site.key)
        return h

    for seed in range(3):
        monkeypatch.setitem(globals(), "key", seed)
        jf.block(part, ZEROS, SMALL)
    assert len(traces) == 1


def test_code_that_has_not_changed_is_traced_once_for_each_call_that_differs():
    traces = []

    def part(h):
        traces.append(h.shape)
        return h

    for _ in range(3):
        jf.block(part, ZEROS, SMALL), jf.block(part, ZEROS[None], SMALL), jf.feed_forward(part, ZEROS, SMALL)
    assert len(traces) == 3


@pytest.mark.parametrize("backend", ["auto", pytest.param("tiled", marks=pytest.mark.slow)])
def test_a_rule_in_a_loop_over_widths(backend):
    """Inside one `jit`, a kernel calls the rule only once the loop has ended."""

    def for_each_width(q):
        def rule(at):
            return at.query - at.key < width

        found = []
        for width in (1, 4):  # noqa: B007
            found.append(jf.attention(q, K, V, causal=True, mask=jf.Mask(rule=rule), backend=backend))
        return found

    expected = [reference.attention(Q, K, V, causal=True, window=width) for width in (1, 4)]
    close(for_each_width(Q), expected)
    close(jax.jit(for_each_width)(Q), expected)


@pytest.mark.slow
def test_a_process_and_a_back_end_in_a_loop():
    def process(logits, tokens, step):
        return logits.at[value].add(1e3)

    def backend(q, k, v, **options):
        return jnp.full_like(q, value)

    params = make(jf.init_transformer, SMALL)
    for value in (1, 4):
        assert jf.generate(params, token_ids(3), SMALL, max_new_tokens=2, process=process).tolist() == [value] * 2
        assert (jf.attention(Q, K, V, backend=backend) == value).all()


@pytest.mark.slow
def test_classes_with_the_same_fields_in_unembed_and_linear():
    def adding(n):
        members = {"__annotations__": {"unused": jax.Array}, "__call__": lambda self, x: x + n}
        return type(f"Add{n}", (struct.PyTreeNode,), members)(np.zeros((), np.float32))

    params = make(jf.init_transformer, SMALL)
    for n, part in enumerate(map(adding, range(40))):
        assert jf.unembed(params.replace(head=part), ZEROS, SMALL)[0, 0] == jf.linear(part, ZEROS)[0, 0] == n
