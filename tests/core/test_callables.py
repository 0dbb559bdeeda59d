"""Users' functions give today's results however they are held, and their programs do not pile up."""

import dataclasses
import gc
import operator
import pickle
from typing import Any

import jax
import jax.extend
import numpy as np
import pytest
import reference
from flax import nnx, serialization
from helpers import SMALL, close, make, normal, token_ids
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer._core import programs
from jaxformer.interop import nnx as jf_nnx

Q, K, V = normal(3, 5, 1, 4)
CFG = SMALL.replace(num_layers=1)


def expected(slope):
    return reference.attention(Q, K, V, bias=slope * np.arange(5.0))


class Tilt(nnx.Module):
    def __init__(self):
        self.slope = nnx.Param(jax.numpy.float32(0.5))

    def score(self, scores, at, gain=1.0):
        return scores + gain * self.slope[...] * at.key


@dataclasses.dataclass
class PlainTilt:
    slope: Any

    def __call__(self, scores, at):
        return scores + np.sum(self.slope) * at.key


@dataclasses.dataclass(frozen=True)
class Wrapper:
    inner: Any

    def __call__(self, scores, at):
        return self.inner(scores, at)


def test_a_method_of_an_nnx_module_follows_its_weights():
    module = Tilt()
    scores = module.score, Partial(module.score, gain=1.0), Partial(Tilt.score, module)
    for slope in (0.5, -1.0):
        module.slope[...] = np.float32(slope)
        for score in scores:
            close(jf.attention(Q, K, V, score=score), expected(slope))
    gradient = jax.jit(jax.grad(lambda module: jf.attention(Q, K, V, score=module.score).sum()))(module)
    close(gradient.slope[...], (expected(-1 + 1e-6) - expected(-1 - 1e-6)).sum() / 2e-6, 1e-4)


def test_two_dataclasses_that_hold_arrays():
    for slope in (0.5, -1.0):
        close(jf.attention(Q, K, V, score=PlainTilt(np.array([slope, 0.0]))), expected(slope))


def test_a_dataclass_that_is_changed_and_a_new_one_that_equals_it():
    close(jf.attention(Q, K, V, score=(old := PlainTilt(0.5))), expected(0.5))
    old.slope = -1.0
    for score in (PlainTilt(-1.0), old):
        close(jf.attention(Q, K, V, score=score), expected(-1.0))


def test_jit_does_not_return_an_equal_dataclass_that_has_changed_since():
    identity = jax.jit(lambda mask: mask)
    identity(jf.Mask(rule=(first := PlainTilt(0.5))))
    first.slope = -1.0
    assert identity(jf.Mask(rule=PlainTilt(0.5))).rule.func.slope == 0.5


def test_a_frozen_dataclass_follows_the_weights_of_its_nnx_module():
    module = Tilt()
    score = Wrapper(module.score)
    for slope in (0.5, -1.0):
        module.slope[...] = np.float32(slope)
        close(jf.attention(Q, K, V, score=score), expected(slope))


def test_a_change_in_a_table_of_numbers_is_seen():
    mask = jf.Mask(rule=(tilt := PlainTilt({"a": 1, "b": [2.0, 3.0]})))
    before = jax.tree.structure(mask)
    tilt.slope["b"][1] = 4.0
    assert jax.tree.structure(mask) != before


def test_equal_dataclasses_share_a_program_also_after_pickling():
    mask = jf.Mask(rule=PlainTilt(0.5))
    assert jax.tree.structure(pickle.loads(pickle.dumps(mask))) == jax.tree.structure(jf.Mask(rule=PlainTilt(0.5)))
    assert jax.tree.structure(mask) != jax.tree.structure(jf.Mask(rule=PlainTilt(0.25)))


@pytest.mark.parametrize("held", [lambda fn: fn, lambda fn: fn.__call__, Partial, Wrapper])
def test_a_change_deep_inside_a_function_that_a_mask_holds_is_seen(held):
    tilt = PlainTilt(np.array([0.5, 0.0]))
    mask = jf.Mask(rule=held(tilt))
    before = jax.tree.structure(mask)
    assert jax.tree.structure(mask) == before
    tilt.slope[0] = -1.0
    assert jax.tree.structure(mask) != before


def test_a_frozen_dataclass_is_held_as_it_is():
    assert jf.Mask(rule=(rule := Wrapper(Wrapper(max)))).rule.func is rule
    assert jax.tree.structure(jf.Mask(rule=rule)) == jax.tree.structure(jf.Mask(rule=Wrapper(Wrapper(max))))


def test_a_dataclass_that_holds_itself():
    tilt = PlainTilt(0.5)
    tilt.itself = tilt
    close(jf.attention(Q, K, V, score=tilt), expected(0.5))


def test_a_changing_function_in_msgpack_and_in_an_older_pickle():
    mask = jf.Mask(rule=Partial(PlainTilt(0.5), np.float32(2)))
    stored = serialization.to_bytes(mask)
    assert serialization.from_bytes(jax.tree.map(np.zeros_like, mask), stored).rule.args == (2,)
    older = jf.Mask()
    vars(older)["rule"] = Partial(PlainTilt(0.5), np.float32(2))
    assert jax.tree.structure(pickle.loads(pickle.dumps(older))) == jax.tree.structure(mask)


@pytest.mark.slow
def test_a_dataclass_that_takes_the_site_in_an_nnx_block():
    @dataclasses.dataclass
    class Scaled:
        gain: float

        def __call__(self, h, *, site):
            return self.gain * h * site.valid[..., None]

    block = jf_nnx.Block(CFG, rngs=nnx.Rngs(0))
    block.ffn = Scaled(2.0)
    assert jax.eval_shape(lambda x: block(x), normal(3, 16)).shape == (3, 16)


def generated(process):
    return jf.generate(make(jf.init_transformer, CFG), token_ids(3), CFG, max_new_tokens=2, process=process).tolist()


def streamed(process):
    steps = jf.stream(make(jf.init_transformer, CFG), token_ids(3), CFG, max_new_tokens=2, process=process)
    return [int(token) for token in steps]


def generated_by_a_partial(process):
    return generated(Partial(operator.call, Partial(process)))


def living_programs():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


@pytest.mark.slow
@pytest.mark.parametrize("run", [generated_by_a_partial, generated, streamed])
def test_the_programs_of_new_lambdas_do_not_pile_up(run, monkeypatch):
    monkeypatch.setattr(programs, "MOST_WITH_USERS_CODE", 2 if run is streamed else 1)
    counts = []
    for token in range(3):
        assert run(lambda logits, tokens, step, token=token: logits.at[token].add(1e3)) == [token] * 2
        counts.append(living_programs())
    assert counts[2] <= counts[0]


@pytest.mark.parametrize(
    "process",
    [
        lambda logits, tokens, step: logits * int(step),
        lambda logits, tokens, step: logits if step < 1 else -logits,
        lambda logits, tokens, step: logits + tokens[:step].sum(),
    ],
)
def test_a_process_that_takes_its_step_for_a_number(process):
    with pytest.raises((TypeError, IndexError), match="process is traced"):
        generated(process)


def test_an_edit_that_takes_its_layer_for_a_number():
    params = make(jf.init_transformer, CFG)
    with pytest.raises(TypeError, match=r"edit\['z'\] is traced"):
        jf.trace(jf.transformer, params, token_ids(3), CFG, edit={"z": lambda z, layer: z if layer == 0 else 0 * z})
