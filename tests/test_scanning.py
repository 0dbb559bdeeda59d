"""Layers that differ are scanned, run by run."""

import chex
import jax
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, normal, token_ids

import jaxformer as jf
from jaxformer.models.scan import find_runs

EXPERTS, WIDE = {"num_experts": 4, "active_experts": 2}, {"num_kv_heads": 4, "d_ff": 8}


@pytest.mark.parametrize(
    ("layers", "runs"),
    [
        ("a" * 3 + "b" * 58, [(0, 1, 3), (3, 1, 58)]),
        ("aaab" * 12, [(0, 4, 12)]),
        ("c" + "ab" * 5 + "a", [(0, 1, 1), (1, 2, 5), (11, 1, 1)]),
        ("abc", [(0, 1, 1), (1, 1, 1), (2, 1, 1)]),
    ],
)
def test_runs(layers, runs):
    assert find_runs(layers) == runs


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", [lambda depth: (WIDE, WIDE, WIDE, {}), lambda depth: ({},) * 3 + (EXPERTS,) * (depth - 3)]
)
def test_the_program_follows_the_pattern_and_not_the_depth(pattern):
    def lines(depth):
        cfg = SMALL.replace(num_layers=depth, scan_layers=True, layer_pattern=pattern(depth))
        params = jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)
        gradient = jax.jit(jax.grad(lambda params: jf.transformer(params, token_ids(2, 4), cfg).sum()))
        generate = jax.jit(lambda params: jf.generate(params, token_ids(2, 4), cfg, max_new_tokens=2))
        return [fn.lower(params).as_text().count("\n") for fn in (gradient, generate)]

    assert lines(8) == lines(32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "depth", "with_params"),
    [
        (({}, EXPERTS, {"window": 2}, EXPERTS, {"window": 2}, {}), 7, False),
        ((WIDE | {"window": 3}, WIDE | {"window": 2}, {"positions": "rope"}), 7, True),
    ],
)
def test_unlike_layers_whole_traced_and_decoded(pattern, depth, with_params):
    cfg = SMALL.replace(num_layers=depth, layer_pattern=pattern, cross_attention=True)
    looped, x, context = make(jf.init_stack, cfg), normal(6, 16), normal(3, 16)
    looped = jf.modify(looped, "blocks.3.cross_attention", lambda _: None)
    expected = reference.stack(looped, x, cfg, context=context)
    _, states = jf.trace(jf.stack, looped, x, cfg, context=context, capture="resid_mid")

    params, cfg = jf.modify(looped, "blocks", jf.stack_layers), cfg.replace(scan_layers=True)
    close(jf.trace(jf.stack, params, x, cfg, context=context, capture="resid_mid"), (expected, states), 1e-4)
    cache = jf.init_cache(cfg, (), 6, rolling=True, params=params if with_params else None)
    cache, outputs = jf.cache_context(params, context, cfg, cache), []
    for chunk in (x[:4], x[4:5], x[5:]):
        y, cache = jf.decode_stack(params, chunk, cfg, cache)
        outputs.append(y)
    close(np.concatenate(outputs), expected, 1e-4)


def test_unlike_layers_give_what_looped_ones_do():
    cfg = SMALL.replace(num_layers=3)
    looped = jf.modify(make(jf.init_stack, cfg), "blocks.0.attention", lambda _: None)
    y = jf.stack(jf.modify(looped, "blocks", jf.stack_layers), normal(4, 16), cfg.replace(scan_layers=True))
    close(y, reference.stack(looped, normal(4, 16), cfg))


@pytest.mark.slow
def test_a_key_gives_the_same_weights_and_dropout_in_both_layouts():
    cfg, key = SMALL.replace(num_layers=5, layer_pattern=(WIDE, {}), dropout=0.5), jax.random.key(0)
    looped, scanned = (jf.init_stack(key, cfg.replace(scan_layers=scan)) for scan in (False, True))
    chex.assert_trees_all_equal(jf.unstack_layers(scanned.blocks), looped.blocks)
    x = normal(4, 16)
    close(jf.stack(scanned, x, cfg.replace(scan_layers=True), key=key), jf.stack(looped, x, cfg, key=key))


def test_scanned_layers_with_other_heads_need_params_for_their_cache():
    with pytest.raises(ValueError, match="give init_cache params="):
        jf.init_cache(SMALL.replace(scan_layers=True, layer_pattern=(WIDE, {})), 1, 8)
