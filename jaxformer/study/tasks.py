"""Synthetic tasks. Each is a pure function `task(key, batch_size, length) -> tokens, targets, weights`."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxformer.study.arguments import whole_number

Batch = tuple[Array, Array, Array]
_MOST_VOCAB = 2**24
_QUERY_POWER = -0.99  # Zoology's: a key is more often asked early than late.


@dataclasses.dataclass(frozen=True)
class Task:
    """A built-in task. It prints as the call that made it."""

    name: str
    vocab_size: int
    one_row: Callable[[Array, int], Batch] = dataclasses.field(compare=False)
    least_length: int = 1
    needs_causal: bool = False  # Later tokens show the targets.

    def __call__(self, key: Array, batch_size: int, length: int) -> Batch:
        length = whole_number(f"the length of {self.name}", length, self.least_length)
        keys = jax.random.split(key, whole_number("batch_size", batch_size))
        tokens, targets, weights = jax.vmap(lambda key: self.one_row(key, length))(keys)
        return tokens.astype(jnp.int32), targets.astype(jnp.int32), weights.astype(jnp.float32)

    def __repr__(self) -> str:
        return self.name


def copy(symbols: int = 16) -> Task:
    """Make the task of copying a string of random symbols (Jelassi et al., 2024).

    A row has `length // 2` symbols, a separator, and then the same symbols again until the row ends. The targets are
    the symbols of the copy. The first is at the separator, and each later one is at the symbol before it. With an odd
    length, the last token has no target. Each target is also the next token, so `fit` needs a causal model.

    Args:
        symbols: The size of the alphabet. The separator is the token `symbols`.

    Returns:
        A task whose `vocab_size` is `symbols + 1`.

    Examples:
        >>> import jax
        >>> from jaxformer import study
        >>> tokens, targets, weights = study.copy()(jax.random.key(0), 1, 6)
        >>> weights.tolist(), bool((targets[0, 3:] == tokens[0, :3]).all())
        ([[0.0, 0.0, 0.0, 1.0, 1.0, 1.0]], True)
    """
    symbols = whole_number("symbols", symbols, 2, _MOST_VOCAB)

    def one_row(key: Array, length: int) -> Batch:
        count, place = length // 2, np.arange(length)
        string = jax.random.randint(key, (count,), 0, symbols, jnp.int32)
        row = jnp.concatenate([string, jnp.full(1, symbols, jnp.int32), string, jnp.zeros(1, jnp.int32)])
        is_target = jnp.asarray((count <= place) & (place < 2 * count))
        return row[:length], jnp.where(is_target, row[1 : length + 1], 0), is_target

    return Task(f"copy(symbols={symbols})", symbols + 1, one_row, least_length=2, needs_causal=True)


def recall(vocab_size: int = 8192, pairs: int = 4) -> Task:
    """Make the task of multi-query associative recall, or MQAR (Arora et al., 2023, "Zoology").

    A row starts with `pairs` keys, each followed by its value. Keys lie from 1 to `vocab_size // 2 - 1`, and values
    from `vocab_size // 2` up. None comes twice. Each key is then asked once, and its value is the target there. The
    keys are asked at even offsets, and the i-th offset is drawn with a weight of i^-0.99. All other tokens are 0.
    The length must be at least `4 * pairs`.

    Args:
        vocab_size: The number of tokens, at least `2 * pairs + 2`.
        pairs: The number of keys in each row.

    Returns:
        A task with this `vocab_size`.
    """
    pairs = whole_number("pairs", pairs, 1, 2**14)
    vocab_size = whole_number("vocab_size", vocab_size, 2 * pairs + 2, _MOST_VOCAB)
    half = vocab_size // 2

    def one_row(key: Array, length: int) -> Batch:
        for_keys, for_values, for_offsets = jax.random.split(key, 3)
        keys, values = _distinct(for_keys, pairs, 1, half), _distinct(for_values, pairs, half, vocab_size)
        odds = jnp.arange(1, length // 2 - pairs + 1, dtype=jnp.float32) ** _QUERY_POWER
        asked = 2 * pairs + 2 * jax.random.choice(for_offsets, len(odds), (pairs,), replace=False, p=odds / odds.sum())
        blank = jnp.zeros(length, jnp.int32)
        tokens = blank.at[: 2 * pairs].set(jnp.stack([keys, values], axis=1).ravel()).at[asked].set(keys)
        return tokens, blank.at[asked].set(values), blank.at[asked].set(1)

    return Task(f"recall(vocab_size={vocab_size}, pairs={pairs})", vocab_size, one_row, least_length=4 * pairs)


def _distinct(key: Array, count: int, low: int, high: int) -> Array:
    """Different integers in [low, high), in random order. Floyd's algorithm spares shuffling the whole range."""
    for_draws, for_order = jax.random.split(key)
    tops = jnp.arange(high - count, high, dtype=jnp.int32)
    draws = jax.random.randint(for_draws, (count,), low, tops + 1, jnp.int32)

    def choose(index: Array, chosen: Array) -> Array:
        return chosen.at[index].set(jnp.where((chosen == draws[index]).any(), tops[index], draws[index]))

    return jax.random.permutation(for_order, lax.fori_loop(0, count, choose, jnp.full(count, -1, jnp.int32)))


def parity() -> Task:
    """Make the task of tracking whether the number of ones so far is odd.

    The tokens are random bits. The target at each is the sum of the bits up to and including it, modulo 2.

    Returns:
        A task whose `vocab_size` is 2.

    Examples:
        >>> import jax
        >>> from jaxformer import study
        >>> tokens, targets, weights = study.parity()(jax.random.key(0), 4, 10)
        >>> bool((targets[:, -1] == tokens.sum(axis=1) % 2).all())
        True
    """

    def one_row(key: Array, length: int) -> Batch:
        bits = jax.random.randint(key, (length,), 0, 2, jnp.int32)
        return bits, bits.cumsum() % 2, jnp.ones(length)

    return Task("parity()", 2, one_row)


def modular_arithmetic(modulus: int = 5) -> Task:
    """Make the task of evaluating an expression with +, − and ×, modulo a number.

    Random numbers and operators take turns, starting with a number. The tokens `modulus`, `modulus + 1` and
    `modulus + 2` are +, − and ×. The target at each number is the value of the expression so far. It is worked out
    from left to right, with no precedence, so 1 + 2 × 3 is 9. Operators have no target.

    Args:
        modulus: The numbers lie from 0 to `modulus - 1`. It may be at most 32,768.

    Returns:
        A task whose `vocab_size` is `modulus + 3`.
    """
    modulus = whole_number("modulus", modulus, 2, 2**15)

    def step(value: Array, term: tuple[Array, Array]) -> tuple[Array, Array]:
        operator, number = term
        value = jnp.stack([value + number, value - number, value * number])[operator] % modulus
        return value, value

    def one_row(key: Array, length: int) -> Batch:
        (for_numbers, for_operators), count = jax.random.split(key), (length + 1) // 2
        numbers = jax.random.randint(for_numbers, (count,), 0, modulus, jnp.int32)
        operators = jax.random.randint(for_operators, (count,), 0, 3, jnp.int32)
        later_values = lax.scan(step, numbers[0], (operators[:-1], numbers[1:]))[1]
        values, zeros = jnp.concatenate([numbers[:1], later_values]), jnp.zeros_like(numbers)

        def in_turns(at_numbers: Array, at_operators: Array) -> Array:
            return jnp.stack([at_numbers, at_operators], axis=1).ravel()[:length]

        return in_turns(numbers, modulus + operators), in_turns(values, zeros), in_turns(zeros + 1, zeros)

    return Task(f"modular_arithmetic(modulus={modulus})", modulus + 3, one_row)


def permutations(n: int = 5) -> Task:
    """Make the task of composing permutations, which is the word problem of the group Sₙ (Merrill et al., 2024).

    Each token is a random permutation of `n` items, numbered in the order of `itertools.permutations(range(n))`. The
    items start in order, and a token `p` rearranges them to `[items[i] for i in p]`. The target at each token is the
    number of the arrangement after it.

    Args:
        n: The number of items, from 2 to 8.

    Returns:
        A task whose `vocab_size` is n!.
    """
    n = whole_number("n", n, 2, 8)
    table = np.array(list(itertools.permutations(range(n))), np.int32)
    place_values = np.array([math.factorial(n - 1 - place) for place in range(n)], np.int32)

    def step(items: Array, permutation: Array) -> tuple[Array, Array]:
        items = items[permutation]
        smaller_after = jnp.triu(items[:, None] > items[None, :]).sum(axis=1, dtype=jnp.int32)  # The Lehmer code.
        return items, (smaller_after * place_values).sum()

    def one_row(key: Array, length: int) -> Batch:
        tokens = jax.random.randint(key, (length,), 0, len(table), jnp.int32)
        return tokens, lax.scan(step, jnp.asarray(table[0]), jnp.asarray(table)[tokens])[1], jnp.ones(length)

    return Task(f"permutations(n={n})", len(table), one_row)
