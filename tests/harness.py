"""One answer per token, for any model: each way of running it is compared with a twin that takes one whole sequence.

A `Case` has looped params, and `twin(stack, x, cfg)` in float64 NumPy. Each function in `MODES` takes a case.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from helpers import SMALL, close, compile_fully, mesh_of, normal, pieces, token_ids
from jax.sharding import AxisType
from reference import f64

import jaxformer as jf

CFG = SMALL.replace(num_layers=4, positions="rope", norm_placement="pre", qk_norm=True, activation="gelu")
TOLERANCE = 5e-5


class Case(NamedTuple):
    params: jf.TransformerParams
    twin: Any
    cfg: jf.Config = CFG
    cond: Any = None  # A function from the input to `cond=`. Such a case cannot run in beams.

    def scanned(self):
        params = jf.modify(self.params, "stack.blocks", jf.stack_layers)
        return params, self.cfg.replace(scan_layers=True, remat=True)

    def expected(self, x, sequences, stack=None):
        """The twin on each sequence of `x` [batch, length, d_model], which `sequences` numbers. Padding is -1 there."""
        out = np.zeros(x.shape)
        for row, number in {(row, number) for row, ids in enumerate(sequences) for number in ids if number >= 0}:
            where = sequences[row] == number
            out[row, where] = self.twin(stack or self.params.stack, f64(x[row, where]), self.cfg)
        return out

    def log_probabilities(self, tokens):
        head = self.params.head
        states = self.twin(self.params.stack, f64(self.params.embedding.tokens)[tokens], self.cfg)
        logits = states @ f64(head.kernel) + f64(head.bias)
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def cond_of(function, x):
    return None if function is None else function(x)


def layout(*rows):
    """Each token's sequence, from a string for each row in which a dot is padding."""
    return np.array([[-1 if letter == "." else int(letter) for letter in row] for row in rows])


PADDED = layout("00000000", "...00000", "000.....", ".0..00.0")
PACKED = layout("00012222", ".00.1.22", "01234555", "........")  # Some sequences are shorter than a part looks back.
EPISODES = layout("000000011111", "00.011..2222", "012333334445", ".00000.1.1.1")


def inputs(sequences):
    return np.where(sequences[..., None] >= 0, normal(*sequences.shape, CFG.d_model), np.nan).astype(np.float32)


def packing(sequences):
    """Only two ids, which come back."""
    return jf.Mask(valid=sequences >= 0, segments=sequences % 2)


def alone(case):
    x = normal(8, CFG.d_model)
    y = jf.stack(case.params.stack, x, case.cfg, cond=cond_of(case.cond, x))
    close(y, case.twin(case.params.stack, f64(x), case.cfg), TOLERANCE)


def batched(case):
    """With two batch axes, inside a `vmap`."""
    x = normal(4, 8, CFG.d_model)
    run = jax.vmap(lambda x: jf.stack(case.params.stack, x, case.cfg, cond=cond_of(case.cond, x)))
    y = run(x.reshape(2, 1, 2, 8, -1))
    close(np.reshape(y, x.shape), case.expected(x, np.zeros((4, 8), int)), TOLERANCE)


def padded(case):
    x = inputs(PADDED)
    y = jf.stack(case.params.stack, x, case.cfg, mask=jf.Mask(PADDED >= 0), cond=cond_of(case.cond, x))
    close(y, case.expected(x, PADDED), TOLERANCE)


def packed(case):
    """Also traced: captures must not change the result, and the last one must be what the final norm takes."""
    x, stack = inputs(PACKED), case.params.stack
    keywords = {"mask": packing(PACKED), "cond": cond_of(case.cond, x)}
    y, seen = jf.trace(jf.stack, stack, x, case.cfg, **keywords, capture="resid_post")
    close(y, case.expected(x, PACKED), TOLERANCE)
    close(seen["resid_post"][-1], case.expected(x, PACKED, stack.replace(final_norm=None)), TOLERANCE)


def decoded(case):
    """Chunks of 4, 1 and 3 tokens. Some rows have one real token in a chunk, and some have none."""
    x, stack, outputs = inputs(PADDED), case.params.stack, []
    cache = jf.init_cache(case.cfg, 4, 8, params=stack, rolling=True, cond=cond_of(case.cond, x[:, :1]))
    for chunk in (slice(0, 4), slice(4, 5), slice(5, 8)):
        keywords = {"mask": jf.Mask(PADDED[:, chunk] >= 0), "cond": cond_of(case.cond, x[:, chunk])}
        y, cache = jf.decode_stack(stack, x[:, chunk], case.cfg, cache, **keywords)
        outputs.append(y)
    close(np.concatenate(outputs, axis=1), case.expected(x, PADDED), TOLERANCE)


def with_resets(case, put=lambda x: x):
    """Three segments, in which episodes end anywhere. Each starts from the cache that the one before has left."""
    x, stack, outputs = inputs(EPISODES), case.params.stack, []
    latest = np.maximum.accumulate(EPISODES, axis=1)
    reset = np.diff(latest, axis=1, prepend=0) > 0
    reset[1, 6:9] = True, False, False  # At padding, after a segment's last token.
    cache = jf.init_cache(case.cfg, 4, 7, params=stack, rolling=True, cond=cond_of(case.cond, x[:, :1]))
    for chunk in (slice(0, 4), slice(4, 8), slice(8, 12)):
        keywords = {"mask": jf.Mask(EPISODES[:, chunk] >= 0), "cond": cond_of(case.cond, x[:, chunk])}
        y, cache = jf.decode_stack(stack, put(x[:, chunk]), case.cfg, cache, reset=reset[:, chunk], **keywords)
        outputs.append(y)
    close(np.concatenate(outputs, axis=1), case.expected(x, EPISODES), TOLERANCE)
    assert cache.length.tolist() == [5, 4, 1, 3]


def _beams(case, params, cfg, put=lambda x: x):
    prompt, valid = token_ids(2, 3), np.array([[1, 1, 1], [0, 1, 1]], bool)
    found = jf.beam_search(params, put(prompt), cfg, beams=3, max_new_tokens=4, mask=jf.Mask(valid))
    tokens, scores = jax.device_get(found)
    for row, beam in np.ndindex(2, 3):
        whole = np.concatenate([prompt[row, valid[row]], tokens[row, beam]])
        expected = case.log_probabilities(whole)[np.arange(-5, -1), tokens[row, beam]].mean()
        close(scores[row, beam], expected, TOLERANCE)


def in_beams(case):
    """Scanned, so that the cache has a layer axis."""
    _beams(case, *case.scanned())


@functools.partial(jax.jit, static_argnums=0)
def _output_and_gradients(cond, stack, x, cfg, mask, cotangent):
    y, pull_back = jax.vjp(lambda stack, x: jf.stack(stack, x, cfg, mask=mask, cond=cond_of(cond, x)), stack, x)
    return y, pull_back(cotangent.astype(y.dtype) + 0 * y)


def _check_gradients(case, stack, cfg, put=lambda x: x):
    """Along one random direction of all the weights, and one of x, against differences of the twin."""
    x, cotangent = inputs(PACKED), normal(4, 8, CFG.d_model, seed=1)
    found = _output_and_gradients(case.cond, stack, put(x), cfg, packing(PACKED), put(cotangent))
    y, (d_stack, d_x) = jax.device_get(found)
    close(y, case.expected(x, PACKED), TOLERANCE)
    d_stack = d_stack.replace(blocks=jf.unstack_layers(d_stack.blocks))
    rng = np.random.default_rng(0)
    along = jax.tree.map(lambda x: rng.normal(size=x.shape), (case.params.stack, x))
    for size, slopes, direction in zip(np.eye(2) * 1e-6, (d_stack, d_x), along, strict=True):

        def moved(sign, size=size):
            stack = jax.tree.map(lambda w, d: f64(w) + sign * size[0] * d, case.params.stack, along[0])
            return (case.expected(f64(x) + sign * size[1] * along[1], PACKED, stack) * cotangent).sum()

        terms = np.concatenate(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).ravel(), slopes, direction)))
        assert abs(terms.sum() - (moved(1) - moved(-1)) / 2e-6) < 1e-4 * np.linalg.norm(terms)


def scanned_with_remat(case):
    params, cfg = case.scanned()
    _check_gradients(case, params.stack, cfg)


def saved(case):
    params, cfg = case.scanned()
    with tempfile.TemporaryDirectory() as folder:
        jf.save(Path(folder, "model.safetensors"), params, cfg)
        loaded = jf.load(Path(folder, "model.safetensors"), like=jax.eval_shape(lambda: params))
    chex.assert_trees_all_equal(loaded[0], params)
    assert loaded[1] == cfg


def on_a_mesh(kind, split, case):
    """With FSDP and a tensor axis. The tokens are split by their batch or by their length."""
    params, cfg = case.scanned()
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        _check_gradients(case, params.stack, cfg, lambda x: jax.device_put(x, split))
        if split == jax.P("data") and kind == AxisType.Explicit and case.cond is None:
            _beams(case, params, cfg, lambda x: jax.device_put(x, split))


def _noisy_loss(case, stack, x, cfg):
    return jnp.sin(jf.stack(stack, x, cfg, key=jax.random.key(0), cond=cond_of(case.cond, x))).sum()


def twice_differentiated(case):
    """With a key, under `vmap`, against differences in float64. A twin knows no dropout."""
    params, cfg = case.scanned()
    with jax.enable_x64():
        stack, x, direction = jax.tree.map(f64, (params.stack, normal(3, 16), normal(3, 16, seed=1)))

        def loss(step):
            return _noisy_loss(case, stack, x + step * direction, cfg)

        def orders(step):
            return loss(step), *jax.value_and_grad(lambda step: jax.jvp(loss, (step,), (1.0,))[1])(step)

        values, slopes, curves = jax.device_get(jax.jit(jax.vmap(orders))(np.array([-1e-5, 0, 1e-5])))
    close([slopes[1], curves[1]], [(values[2] - values[0]) / 2e-5, (slopes[2] - slopes[0]) / 2e-5])


def sharing_the_work(kind, case):
    """With a key, four devices give what one does, and each does under half of the arithmetic."""
    (params, cfg), x = case.scanned(), normal(2, 4, 16)
    step = jax.jit(jax.value_and_grad(functools.partial(_noisy_loss, case)))
    on_one = compile_fully(step.lower(params.stack, x, cfg))
    expected = on_one(params.stack, x, cfg)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        specs = jf.partition_specs(params.stack, cfg, mesh, fsdp="data", tensor="model")
        stack, x = jax.device_put((params.stack, x), (specs, jax.P("data")))
        on_four = compile_fully(step.lower(stack, x, cfg))
        found = on_four(stack, x, cfg)
    close(found, expected, 1e-4)
    assert max(map(pieces, jax.tree.leaves(stack))) == 4
    assert on_four.cost_analysis()["flops"] < 0.5 * on_one.cost_analysis()["flops"]
    if kind == AxisType.Explicit:  # On Auto axes, the compiler chooses the layout of a result.
        assert max(map(pieces, jax.tree.leaves(found))) == 4


_PLAIN = alone, batched, padded, packed, decoded, with_resets, in_beams, scanned_with_remat, twice_differentiated, saved
MODES = {mode.__name__: mode for mode in _PLAIN}
for _kind in (AxisType.Explicit, AxisType.Auto):
    MODES[f"{_kind.name} work"] = functools.partial(sharing_the_work, _kind)
    for _axis, _split in (("batch", jax.P("data")), ("length", jax.P(None, "data"))):
        MODES[f"{_kind.name} {_axis}"] = functools.partial(on_a_mesh, _kind, _split)
