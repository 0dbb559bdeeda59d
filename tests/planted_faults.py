"""Faults drawn from a seed, to test `check` with. `python tests/planted_faults.py 0 44` gives the share that it finds.

Each kind is a function of a part's output `y`, its site, and a small number `n`. A multiple of it is added to `y`.
"""

import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxformer as jf


def shifted(y, n):
    """By `n` slots to the right, or to the left if it is negative."""
    return jnp.einsum("ij,...jd->...id", jnp.eye(y.shape[-2], k=-n, dtype=y.dtype), y)


def only_in_the_gradient(z):
    return z - jax.lax.stop_gradient(z)


def same_sequence(site):
    sequence = jnp.cumsum(site.starts, axis=-1)
    return (sequence[..., :, None] == sequence[..., None, :]) & site.valid[..., None, :]


def running_sum(y, site, *, restarts=True, dtype=jnp.float32):
    """A kernel of one's own, which is right with the defaults."""
    sees = same_sequence(site) & np.tri(y.shape[-2], dtype=bool)
    sums = sees.astype(jnp.float32) @ y.astype(jnp.float32)
    before = site.get_state("sum", jnp.zeros((*y.shape[:-2], y.shape[-1])))[..., None, :]
    sums += jnp.where(jnp.cumsum(site.starts, axis=-1)[..., None] == 0, before, 0) if restarts else before
    site.set_state("sum", sums[..., -1, :].astype(dtype))
    return sums


def reads_a_later_token(y, site, n):
    return shifted(y, -n)


def reads_its_own_whole_sequence(y, site, n):
    return same_sequence(site).astype(y.dtype) @ y / 4


def shifts_by_hand(y, site, n):
    return shifted(y, n)


def takes_slots_for_positions(y, site, n):
    return y * jnp.cos(jnp.arange(y.shape[-2]) / n)[:, None]


def divides_by_the_length(y, site, n):
    return 8 * y / y.shape[-2]


def mixes_rows(y, site, n):
    return y.mean(axis=tuple(range(y.ndim - 2)), keepdims=True)


def counts_axes_from_the_front(y, site, n):
    return y - y.mean(axis=2, keepdims=True)


def indexes_from_the_front(y, site, n):
    return y[:, :, 0][..., None]


def allows_one_batch_axis_or_none(y, site, n):
    return y.mean(axis=min(y.ndim - 1, 2), keepdims=True)


def is_wrong_for_one_width_of_decoding(y, site, n):
    return y * (site.has_cache and y.shape[-2] == n)


def is_wrong_for_long_prompts(y, site, n):
    return y * (site.has_cache and y.shape[-2] > n)


def is_wrong_late_in_decoding(y, site, n):
    return y * (site.has_cache and y.shape[-2] == 1) * (site.positions > 3 + n)[..., None]


def is_wrong_past_some_documents(y, site, n):
    return y * (jnp.cumsum(site.starts, axis=-1) > 4 * n)[..., None]


def keeps_state_past_a_reset(y, site, n):
    return running_sum(y, site, restarts=False)


def normalises_zeros_at_padding(y, site, n):
    k = y * site.valid[..., None]
    return k / jnp.linalg.norm(k, axis=-1, keepdims=True)


def takes_a_root_inside_where(y, site, n):
    return jnp.where(y > 0, jnp.sqrt(y), 0)


def leaks_the_gradient_between_sequences(y, site, n):
    return only_in_the_gradient(shifted(y, n))


def leaks_the_gradient_between_rows(y, site, n):
    return only_in_the_gradient(mixes_rows(y, site, n))


def leaks_the_gradient_to_later_tokens(y, site, n):
    return only_in_the_gradient(reads_its_own_whole_sequence(y, site, n))


def has_a_backward_pass_that_leaks(y, site, n):
    identity = jax.custom_vjp(lambda y: y)
    identity.defvjp(lambda y: (y, None), lambda _, d: (d + shifted(d, -n),))
    return identity(y)


def scans_in_the_activations_dtype(y, site, n):
    return site.scan(lambda s, x: (0.9 * s.astype(x.dtype) + x,) * 2, jnp.zeros(y.shape[-1]), y)


def stores_state_in_the_activations_dtype(y, site, n):
    return running_sum(y, site, dtype=y.dtype)


KINDS = [
    reads_a_later_token, reads_its_own_whole_sequence, shifts_by_hand, takes_slots_for_positions,
    divides_by_the_length, mixes_rows, counts_axes_from_the_front, indexes_from_the_front,
    allows_one_batch_axis_or_none, is_wrong_for_one_width_of_decoding, is_wrong_for_long_prompts,
    is_wrong_late_in_decoding, is_wrong_past_some_documents, keeps_state_past_a_reset, normalises_zeros_at_padding,
    takes_a_root_inside_where, leaks_the_gradient_between_sequences, leaks_the_gradient_between_rows,
    leaks_the_gradient_to_later_tokens, has_a_backward_pass_that_leaks, scans_in_the_activations_dtype,
    stores_state_in_the_activations_dtype,
]  # fmt: skip
SLOTS = ["", ".attention", ".attention_norm", ".attention.value", ".attention.out", ".ffn", ".ffn.up", ".ffn_post"]


class Planted(jf.Part):
    inner: Any
    gate: jax.Array
    kind: Any = jf.field(static=True)
    n: int = jf.field(static=True, default=1)

    def __call__(self, h, *, site):
        y = site.apply(self.inner, h)
        return y + (self.gate * self.kind(y, site, self.n)).astype(y.dtype)


def banning_a_logit(head, h, *, site):
    return site.apply(head, h).at[..., 0].add(-1e9)


class Fault(NamedTuple):
    kind: Any
    path: str
    size: float  # A gate at 0 hides the fault until the model has trained.
    n: int
    bans_a_logit: bool
    cfg: jf.Config

    @classmethod
    def draw(cls, seed):
        """Consecutive seeds go through every kind."""
        rng = np.random.default_rng(seed)
        cfg = jf.Config(
            d_model=int(rng.choice([16, 64])), num_heads=2, num_layers=int(rng.integers(1, 4)), vocab_size=13,
            causal=True, positions=str(rng.choice(["rope", "sinusoidal"])), scan_layers=bool(rng.random() < 0.3),
            norm_placement=str(rng.choice(["pre", "post"])),
        )  # fmt: skip
        path = f"stack.blocks.{rng.integers(cfg.num_layers)}{rng.choice(SLOTS)}"
        size = 0.0 if rng.random() < 0.25 else 10 ** rng.uniform(-2.5, 0)
        return cls(KINDS[seed % len(KINDS)], path, size, int(rng.integers(1, 4)), rng.random() < 0.3, cfg)

    def report(self):
        def plant(inner):
            width = inner.kernel.shape[1] if isinstance(inner, jf.Linear) else self.cfg.d_model
            return Planted(inner, np.linspace(0.5, 1.5, width, dtype=np.float32) * self.size, self.kind, self.n)

        params = jf.modify(jf.init_transformer(jax.random.key(0), self.cfg), self.path, plant)
        if self.bans_a_logit:
            params = params.replace(head=Partial(banning_a_logit, params.head))
        return jf.check(params, np.random.default_rng(0).integers(0, 13, (1, 12)), self.cfg)


def named_parts(report):
    return {result.part for result in report.results.values() if result.verdict == "FAILED"}


if __name__ == "__main__":
    seeds, caught, named = range(*map(int, sys.argv[1:])), 0, 0
    for seed in seeds:
        fault = Fault.draw(seed)
        found = named_parts(fault.report())
        caught, named = caught + bool(found), named + (found == {fault.path})
        print(seed, fault.kind.__name__, fault.path, f"{fault.size:.2g}", found == {fault.path} or found, flush=True)
        jax.clear_caches()
    print(f"Of {len(seeds)} faults, check caught {caught}, and named the right part in every failed mode for {named}.")
