"""`Mask(bidirectional=)` against the pairs that it stands for."""

import functools

import jax
import numpy as np
import pytest
import reference
from helpers import SMALL, close, make, mesh_of, normal, token_ids

import jaxformer as jf
from jaxformer import training

slow = pytest.mark.slow
CFG = SMALL.replace(positions="rope", num_layers=1)


def pairs_of(marked, valid=True):
    """[batch, 1, T, S]: earlier tokens, and those that no real, unmarked token parts from the query."""
    run = np.cumsum(~marked & valid, axis=-1)
    together = marked[:, :, None] & marked[:, None] & (run[:, :, None] == run[:, None])
    return (np.tri(marked.shape[-1], dtype=bool) | together)[:, None]


@pytest.mark.parametrize(
    ("backend", "length", "queries", "window"),
    [
        ("dense", 40, 40, None),
        pytest.param("dense", 40, 13, 9, marks=slow),
        pytest.param("tiled", 1100, 1100, None, marks=slow),
        pytest.param("tiled", 1100, 700, 300, marks=slow),
        pytest.param(functools.partial(jf.attention, backend="dense"), 40, 40, 9, marks=slow),
    ],
)
def test_runs_with_padding_and_packing(backend, length, queries, window):
    at = np.arange(length) / length
    marked = np.stack([(at < 0.2) | ((at > 0.3) & (at < 0.9)), at > 0.6])
    valid = np.stack([(at < 0.4) | (at > 0.45), at < 0.95])
    marked, segments = marked & valid, np.stack([at > 0.8, at > 2]).astype(int)
    q, k, v = normal(2, queries, 2, 8), normal(2, length, 2, 8, seed=1), normal(2, length, 2, 8, seed=2)
    mask, pairs = jf.Mask(valid, segments, bidirectional=marked), pairs_of(marked, valid)[:, :, -queries:]
    found = jf.attention(q, k, v, causal=True, window=window, mask=mask, backend=backend)
    close(found, reference.batched_attention(q, k, v, valid, segments, pairs, window=window))


@slow
def test_the_fixed_schedule_of_accelerators_keeps_the_tiles_above_the_diagonal():
    from jaxformer.kernels.backends import tiled
    from jaxformer.kernels.grid import Grid
    from jaxformer.kernels.protocol import Call
    from jaxformer.kernels.scoring import make_scoring
    from jaxformer.kernels.tiles import Tile

    q, marked = normal(1, 64, 1, 8), (np.arange(64) < 50)[None]
    scoring = make_scoring((1, 1, 64, 64), jf.Mask(bidirectional=marked), causal=True, scale=8**-0.5)
    found, _ = tiled.forward_on(Grid(Call(q, q, q, scoring), Tile(1, 1, 16, 16), fixed_loops=True))
    close(found, reference.batched_attention(q, q, q, pairs=pairs_of(marked)))


@slow
@pytest.mark.parametrize("changes", [{}, {"window": 4, "positions": "sinusoidal"}, {"positions": "alibi"}], ids=str)
def test_a_prefix_language_model_generates_what_it_predicts(changes):
    params = make(jf.init_transformer, cfg := CFG.replace(num_layers=2, **changes))
    prompts, valid = token_ids(2, 9), np.arange(9) >= np.array([[0], [2]])
    marked = np.array([[1, 1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 0, 1, 1, 0, 1, 1, 1]], bool)
    options = {"mask": jf.Mask(valid, bidirectional=marked), "max_new_tokens": 3, "return_details": True}
    first = jf.generate(params, prompts, cfg, **options)
    second = jf.generate(params, prompts, cfg, cache=first.cache, **options)
    for row in range(2):
        prompt, marks = prompts[row, valid[row]], [*marked[row, valid[row]], False, False, False]
        tokens = np.concatenate([prompt, first.tokens[row], prompt, second.tokens[row]])
        mask = jf.Mask(pairs=pairs_of(np.array([marks * 2]))[0, 0])
        log_probs = jax.nn.log_softmax(jf.transformer(params, tokens, cfg.replace(causal=False), mask=mask))
        of_next = np.asarray(log_probs)[np.arange(len(tokens) - 1), tokens[1:]]
        close((first.log_probs[row], second.log_probs[row]), (of_next[len(prompt) - 1 :][:3], of_next[-3:]), 1e-4)


@slow
def test_the_loss_its_gradient_a_split_length_and_check():
    params, tokens, marked = make(jf.init_transformer, CFG), token_ids(2, 16), np.arange(16) < np.array([[11], [3]])

    def ours(params, tokens):
        return training.model_loss(params, tokens, CFG, mask=jf.Mask(bidirectional=marked))

    def by_pairs(params, tokens):
        mask = jf.Mask(pairs=pairs_of(marked))
        return training.model_loss(params, tokens, CFG.replace(causal=False), mask=mask, weights=~marked)

    expected = jax.value_and_grad(by_pairs, has_aux=True)(params, tokens)
    close(jax.value_and_grad(ours, has_aux=True)(params, tokens), expected, 1e-4)
    with jax.set_mesh(mesh_of((2, 2))):
        params, split = jax.device_put(params, jax.P()), jax.device_put(tokens, jax.P("model", "data"))
        close(jax.jit(jax.value_and_grad(ours, has_aux=True))(params, split), expected, 1e-4)
    report = jf.check(params, tokens, CFG, mask=jf.Mask(bidirectional=marked))
    assert report and "mask.bidirectional" in str(report)


def test_refusals():
    q = normal(4, 1, 2)
    with pytest.raises(ValueError, match="bidirectional must hold only 0 and 1"):
        jf.attention(q, q, q, causal=True, mask=jf.Mask(bidirectional=np.array([1, 1, 2, 2])))
    with pytest.raises(ValueError, match="bidirectional must have one entry per token"):
        jf.attention(q, q, q, causal=True, mask=jf.Mask(bidirectional=np.ones(3, bool)))
    with pytest.raises(ValueError, match=r"nor mask\.bidirectional"):
        jf.linear_attention(q, q, q, mask=jf.Mask(bidirectional=np.ones(4, bool)))
