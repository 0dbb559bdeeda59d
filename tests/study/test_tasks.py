"""Each task against a plain Python definition."""

import collections
import itertools
import operator

import jax
import numpy as np
import pytest

from jaxformer import study

KEY = jax.random.key(0)


def rows(task, length, count=50):
    """Each row's tokens, and its targets by their places."""
    tokens, targets, weights = jax.device_get(jax.jit(task, static_argnums=(1, 2))(KEY, count, length))
    assert tokens.shape == targets.shape == weights.shape == (count, length) and set(weights.ravel()) <= {0, 1}
    assert min(tokens.min(), targets.min()) >= 0 and max(tokens.max(), targets.max()) < task.vocab_size
    assert len(np.unique(tokens, axis=0)) > count / 2
    return [
        (row.tolist(), {t: y[t] for t in np.flatnonzero(w)}) for row, y, w in zip(tokens, targets, weights, strict=True)
    ]


@pytest.mark.parametrize("length", [12, 13])
def test_copy(length):
    for tokens, targets in rows(study.copy(5), length):
        assert tokens == [*tokens[:6], 5, *tokens[:6]][:length] and 5 not in tokens[:6]
        assert targets == dict(enumerate(tokens[:6], 6))


def test_parity():
    for tokens, targets in rows(study.parity(), 13):
        assert targets == dict(enumerate(itertools.accumulate(tokens, operator.xor)))


@pytest.mark.parametrize(("modulus", "length"), [(5, 13), (2**15, 12)])
def test_modular_arithmetic(modulus, length):
    for tokens, targets in rows(study.modular_arithmetic(modulus), length):
        value, expected = tokens[0], {0: tokens[0]}
        for t in range(2, length, 2):
            value = [operator.add, operator.sub, operator.mul][tokens[t - 1] - modulus](value, tokens[t])
            expected[t] = value % modulus
        assert targets == expected and max(tokens[::2]) < modulus <= min(tokens[1::2])


def test_permutations():
    table = list(itertools.permutations(range(5)))
    for tokens, targets in rows(study.permutations(), 13):
        items = range(5)
        for t, token in enumerate(tokens):
            items = tuple(items[i] for i in table[token])
            assert targets[t] == table.index(items)


@pytest.mark.parametrize(("vocab", "length"), [(8192, 64), (10, 17)])
def test_recall(vocab, length):
    for tokens, targets in rows(study.recall(vocab), length):
        stored = dict(zip(tokens[0:8:2], tokens[1:8:2], strict=True))
        assert len(stored) == len(set(stored.values())) == 4
        assert all(1 <= key < vocab // 2 <= value for key, value in stored.items())
        asked = {t: tokens[t] for t in range(8, length) if tokens[t]}
        assert sorted(asked.values()) == sorted(stored) and all(t % 2 == 0 for t in asked)
        assert targets == {t: stored[key] for t, key in asked.items()}


def test_recall_draws_by_zoologys_laws():
    drawn, odds = rows(study.recall(40, pairs=2), 12, 8000), np.arange(1, 5) ** -0.99
    places = collections.Counter(t for tokens, targets in drawn for t in targets if tokens[t] == tokens[0])
    np.testing.assert_allclose([places[t] / 8000 for t in (4, 6, 8, 10)], odds / odds.sum(), atol=0.02)
    np.testing.assert_allclose(
        np.bincount([tokens[0] for tokens, _ in drawn])[1:] / 8000, np.full(19, 1 / 19), atol=0.01
    )


def test_bad_sizes():
    with pytest.raises(ValueError, match=r"length of recall\(vocab_size=8192, pairs=4\) must lie between 16"):
        study.recall()(KEY, 1, 15)
    with pytest.raises(ValueError, match="n must lie between 2 and 8"):
        study.permutations(20)
    with pytest.raises(TypeError, match="symbols must be an integer"):
        study.copy(4.0)
