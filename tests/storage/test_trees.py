"""Saving any tree, and the format that each gets."""

import enum
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
from flax import nnx, struct
from helpers import SMALL, make, normal
from jax.tree_util import Partial

import jaxformer as jf


class Adapter(struct.PyTreeNode):
    down: jax.Array
    alpha: float = struct.field(pytree_node=False, default=1.0)


def round_trip(path, tree, cfg=SMALL, **options):
    jf.save(path / "file", tree, cfg)
    loaded, loaded_cfg = jf.load(path / "file", **options)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree) and loaded_cfg == cfg
    chex.assert_trees_all_equal(loaded, tree)


def test_dicts_lists_arrays_and_keys(tmp_path):
    tree = {"a.b": normal(2), "a": {"b": normal(3)}, "type": [None, (1.5, "x")], "rows": {3: jax.random.key(1)}}
    tree["empty"] = np.zeros((3, 0), np.float32)
    round_trip(tmp_path, tree)
    round_trip(tmp_path, np.arange(3, dtype="i"))


def test_absent_parts_settings_and_a_layer_pattern(tmp_path):
    params = make(jf.init_block, SMALL).replace(ffn_norm=None, ffn_post=jf.Scale(normal(16)))
    head = jf.TaskHead(jf.Linear(normal(4, 2)), pooling="last", pad_id=0)
    pattern = ({"window": 2, "rope_scaling": jf.RopeScaling(factor=2, original_len=8)}, {})
    round_trip(tmp_path, (params, head, jf.Routing()), SMALL.replace(layer_pattern=pattern, head_activation="gelu"))
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata()["format_version"] == "4"


def test_a_users_class_comes_from_like_alone(tmp_path):
    tree = {"model": make(jf.init_block, SMALL), "adapter": Adapter(normal(4, 2), alpha=2.0)}
    round_trip(tmp_path, tree, like={"adapter": Adapter(0, alpha=2.0)})
    for like, message in [(None, "pass like="), ({"adapter": Adapter(0)}, "alpha was 2.0"), ({"adapter": [0]}, "list")]:
        with pytest.raises(ValueError, match=message):
            jf.load(tmp_path / "file", like=like)
    jf.save(tmp_path / "file", {"f": jax.nn.relu}, SMALL)
    assert jf.load(tmp_path / "file", like={"f": jax.nn.relu})[0] == {"f": jax.nn.relu}
    for like in (None, {"f": jax.nn.gelu}):
        with pytest.raises(ValueError, match=r"params\.f is the function relu"):
            jf.load(tmp_path / "file", like=like)


class Gate(struct.PyTreeNode):
    weight: jax.Array
    setting: object = struct.field(pytree_node=False)


@jax.tree_util.register_pytree_node_class
class ByHand:
    def __init__(self, weight, setting):
        self.weight, self.setting = weight, setting

    def tree_flatten(self):
        return (self.weight,), self.setting

    @classmethod
    def tree_unflatten(cls, setting, children):
        return cls(*children, setting)


class InNnx(nnx.Module):
    def __init__(self, weight, setting):
        self.weight, self.setting = nnx.Param(weight), setting


Level = enum.IntEnum("Level", ["LOW", "HIGH"])


@pytest.mark.parametrize("kind", [Gate, ByHand, InNnx])
@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (jax.nn.relu, jax.nn.relu, jnp.tanh),
        (partial(jax.nn.gelu, approximate=True), partial(jax.nn.gelu, approximate=True), jax.nn.gelu),
        ((1, 2), (1.0, 2.0), (1, 3)),
        (None, None, 4),
        (jnp.bfloat16, jnp.dtype("bfloat16"), jnp.float32),
        (SMALL.replace(causal=None), SMALL.replace(causal=False, remat=True, backend="tiled"), SMALL),
        (SMALL.replace(backend=print), SMALL.replace(backend=print), SMALL),
        (Level.LOW, 1, Level.HIGH),
    ],
)
def test_every_setting_in_like_must_match(tmp_path, kind, saved, same, other):
    jf.save(tmp_path / "file", kind(normal(2), saved), SMALL)
    assert jf.load(tmp_path / "file", like=kind(0, same))[0].setting is same
    with pytest.raises(ValueError, match="but in like= it is"):
        jf.load(tmp_path / "file", like=kind(0, other))


def test_the_function_of_a_partial_in_like_must_match(tmp_path):
    round_trip(tmp_path, {"f": Partial(jax.nn.relu)}, like={"f": Partial(jax.nn.relu)})
    with pytest.raises(ValueError, match=r"params\.f\.func was 'relu', but in like= it is 'tanh'"):
        jf.load(tmp_path / "file", like={"f": Partial(jnp.tanh)})


def test_every_narrow_dtype_that_is_saved_loads(tmp_path):
    names = [name for name in dir(ml_dtypes) if re.fullmatch(r"(float[468]_\w+|u?int[24])", name)]
    arrays = {name: np.array([1.0, 0.5]).astype(getattr(ml_dtypes, name)) for name in names}
    arrays = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.number)}
    assert "float6_e2m3fn" in arrays
    jf.save(tmp_path / "file", arrays, SMALL)
    for name, x in jf.load(tmp_path / "file")[0].items():
        np.testing.assert_array_equal(np.asarray(x), arrays[name], strict=True)


def test_a_config_that_does_not_state_causal_stays_so(tmp_path):
    for causal in (None, False, True):
        jf.save(tmp_path / "file", normal(2), SMALL.replace(causal=causal))
        assert jf.load(tmp_path / "file")[1].causal is causal
