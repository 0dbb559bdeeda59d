"""Scanned layers that differ, in everything that takes params without running them."""

import json
import pickle
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx, serialization, struct
from helpers import SMALL, mesh_of, normal, shapes_of
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx
from jaxformer.models.stacked_layers import UnlikeLayers, read_layers

CFG = SMALL.replace(num_layers=3, scan_layers=True)
PATTERN = CFG.replace(layer_pattern=({}, {"d_ff": 32}))
MESH = jax.sharding.AbstractMesh((2, 2), ("data", "model"))


class Gated(struct.PyTreeNode):
    gate: Any
    inner: Any = None

    def __call__(self, x, *, site):
        return x * self.gate


def identity(x):
    return x


def norm_block(scale):
    return jf.BlockParams(None, None, None, jf.Norm(scale))


def shapes(cfg=PATTERN):
    return shapes_of(jf.init_stack, cfg, False)


def unlike(order=(0, 1, 0)):
    """Two layers of ours and one of a user's, stacked by hand."""
    return jf.StackParams(UnlikeLayers((norm_block(normal(2, 16)), Gated(normal(1, 16))), order))


def test_layers_are_grouped_by_kind_and_come_back_in_order():
    a, b, c, d = normal(4, 16)
    layers = (Gated(a), norm_block(b), Partial(identity), norm_block(c), Gated(d))
    stacked = jf.stack_layers(layers)
    kinds = (Gated(np.stack([a, d])), norm_block(np.stack([b, c])), Partial(identity))
    chex.assert_trees_all_equal(stacked, UnlikeLayers(kinds, (0, 1, 2, 1, 0)))
    chex.assert_trees_all_equal(jf.unstack_layers(jax.device_get(stacked)), layers)
    assert stacked.order == (0, 1, 2, 1, 0)


def test_dtypes_are_promoted_only_if_nothing_else_differs():
    half, full, wide = (Gated(jax.ShapeDtypeStruct((n,), dtype)) for n, dtype in ((4, "f2"), (4, "f4"), (5, "f4")))
    assert jf.stack_layers([half, full]) == Gated(jax.ShapeDtypeStruct((2, 4), "f4"))
    assert jf.unstack_layers(jf.stack_layers([half, full, wide])) == (half, full, wide)


def test_layers_with_no_arrays_keep_their_depth():
    stacked = jf.stack_layers([identity] * 3)
    assert stacked.order == (0, 0, 0) and [layer.func for layer in jf.unstack_layers(stacked)] == [identity] * 3
    read_layers(stacked, CFG)


def test_shapes_unstack_with_their_shardings():
    x = jax.ShapeDtypeStruct((2, 16), "f4", sharding=jax.NamedSharding(MESH, P(None, "data")))
    assert [(y.gate.shape, y.gate.sharding.spec) for y in jf.unstack_layers(Gated(x))] == [((16,), P("data"))] * 2
    assert jf.unstack_layers(shapes().blocks) == shapes(PATTERN.replace(scan_layers=False)).blocks


@pytest.mark.parametrize(
    ("blocks", "cfg", "message"),
    [
        (unlike().blocks, CFG.replace(num_layers=4), "hold 3 layers"),
        (unlike().blocks, CFG.replace(scan_layers=False), "use unstack_layers"),
        (unlike((0, 1, 1)).blocks, CFG, r"kinds\.0 holds 2 layers, but blocks\.order has 1"),
        (unlike((0, 2, 0)).blocks, CFG, "each of the 2 kinds"),
        (Partial(identity), CFG, "no array with a layer axis"),
    ],
)
def test_layers_that_do_not_fit_are_refused(blocks, cfg, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_layers(blocks, cfg)


@pytest.mark.parametrize("path", ["blocks.1.ffn", "blocks.2.ffn.up.bias", "blocks.*.ffn"])
@pytest.mark.parametrize("cfg", [CFG, PATTERN], ids=["alike", "unlike"])
def test_modify_acts_as_on_a_looped_stack(cfg, path):
    expected = jf.modify(shapes(cfg.replace(scan_layers=False)), path, lambda _: None)
    found = jf.modify(shapes(cfg), path, lambda _: None)
    assert jf.unstack_layers(found.blocks) == expected.blocks
    assert isinstance(found.blocks, UnlikeLayers) == ("*" not in path)


def test_modify_reaches_every_kind_one_kind_and_a_users_layer():
    for path, expected in (("blocks.ffn.up.bias", [(2, 64), (1, 32)]), ("blocks.kinds.1.ffn.up.bias", [(1, 32)])):
        seen = []
        changed = jf.modify(shapes(), path, seen.append)
        assert [x.shape for x in seen] == expected and changed.blocks.kinds[1].ffn.up.bias is None
    assert jf.modify(unlike(), "blocks.gate", np.shape).blocks.kinds[1].gate == (1, 16)
    with pytest.raises(ValueError, match="blocks has attention, "):
        jf.modify(shapes(), "blocks.fnn", identity)
    users = jf.StackParams(Gated(jax.ShapeDtypeStruct((3, 16), "f4")))
    assert jf.modify(users, "blocks.2.gate", lambda _: None).blocks.order == (0, 0, 1)


def test_a_stacked_named_tuple_is_one_part():
    class Scaled(NamedTuple):
        gain: Any

        def __call__(self, x):
            return x * self.gain

    params = jf.StackParams(Scaled(jax.ShapeDtypeStruct((3, 16), "f4")))
    assert training.weight_decay_mask(params).blocks.gain is False
    assert jf.modify(params, "blocks.1.gain", lambda _: None).blocks.order == (0, 1, 0)
    assert type(jf_nnx.Stack(CFG, params=params).to_params().blocks) is Scaled


def test_they_print_and_are_summarised():
    assert "Gated(gate=float32[1, 16])), order=(0, 1, 0))" in repr(unlike())
    assert [" ".join(line.split()) for line in jf.summary(unlike()).splitlines()[1:]] == [
        "blocks.kinds.0.ffn_norm.scale Norm float32[2, 16] 32 128",
        "blocks.kinds.1.gate Gated float32[1, 16] 16 64",
        "total 48 192",
    ]


def test_a_file_that_holds_them(tmp_path):
    params = unlike().replace(final_norm=jf.Scale(normal(16)))
    jf.save(path := tmp_path / "model.safetensors", params, PATTERN)
    with safetensors.safe_open(path, "np") as file:
        assert [x["value"] for x in json.loads(file.metadata()["tree"])["blocks"]["order"]] == [0, 1, 0]
        np.testing.assert_array_equal(file.get_tensor("blocks.kinds.1.gate"), normal(1, 16))
    chex.assert_trees_all_equal(jf.load(path, like=jax.tree.map(np.zeros_like, unlike((0, 0, 1))))[0], params)
    with pytest.raises(ValueError, match=r"blocks\.kinds\.1 is a Gated.*like="):
        jf.load(path)


def test_pickle_msgpack_and_export():
    params = unlike()
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(params)), params)
    target = jax.tree.map(np.zeros_like, params)
    chex.assert_trees_all_equal(serialization.from_bytes(target, serialization.to_bytes(params)), params)
    ours = jf.modify(params, "blocks.kinds.1", lambda _: norm_block(None))
    exported = jax.export.deserialize(jax.export.export(jax.jit(identity))(ours).serialize())
    assert exported.out_tree == jax.tree.structure(ours)


def test_specs_and_decay():
    blocks = shapes().blocks
    blocks = blocks.replace(kinds=(blocks.kinds[0], Gated(normal(1, 16), (blocks.kinds[1], normal(1, 16, 16)))))
    for tree, get in ((blocks, identity), (jf.StackParams(blocks), lambda stack: stack.blocks)):
        ours, users = get(jf.partition_specs(tree, PATTERN, MESH, fsdp="data", tensor="model")).kinds
        assert ours.ffn.up.kernel == users.inner[0].ffn.up.kernel == P(None, "data", "model")
        ours, users = get(training.weight_decay_mask(tree)).kinds
        assert (ours.ffn.up.kernel, ours.ffn.up.bias, users.gate, users.inner[1]) == (True, False, False, True)


def test_nnx_holds_them_and_linen_refuses():
    module = jf_nnx.Stack(CFG, params=unlike())
    chex.assert_trees_all_equal(nnx.merge(*nnx.split(module)).to_params(), unlike())
    assert jax.tree.leaves(training.weight_decay_mask(nnx.state(module))) == [False, False]
    state = nnx.state(jf_nnx.Stack(PATTERN, params=shapes()))
    specs = jf.partition_specs(state, PATTERN, MESH, fsdp="data", tensor="model")
    assert specs["blocks"]["kinds"][1]["ffn"]["down"]["kernel"].get_value() == P(None, "model", "data")
    with pytest.raises(TypeError, match="use scan_layers=False"):
        jf_linen.Stack.from_params(unlike())


@pytest.mark.slow
def test_to_torch_state_gives_each_layer_its_weights_and_refuses_a_users():
    cfg = jf.Config(d_model=16, num_heads=4, num_layers=3, scan_layers=True)
    layers = [jf.init_block(jax.random.key(i), cfg.replace(d_ff=units)) for i, units in enumerate((8, 4, 8))]
    state = jf.to_torch_state(params := jf.StackParams(jf.stack_layers(layers)), cfg)
    for index, layer in enumerate(layers):
        np.testing.assert_array_equal(state[f"layers.{index}.linear1.weight"], layer.ffn.up.kernel.T)
    with pytest.raises(TypeError, match="custom layer"):
        jf.to_torch_state(jf.modify(params, "blocks.1", lambda block: Gated(jnp.ones(16), block)), cfg)


@pytest.mark.slow
def test_init_sharded_gives_the_looped_stacks_weights():
    params = jf.init_sharded(jf.init_stack, jax.random.key(0), PATTERN, mesh_of((2, 2)), fsdp="data", tensor="model")
    assert params.blocks.kinds[1].ffn.up.kernel.sharding.spec == P(None, "data", "model")
    expected = jf.init_stack(jax.random.key(0), PATTERN.replace(scan_layers=False))
    chex.assert_trees_all_close(jax.device_get(jf.unstack_layers(params.blocks)), expected.blocks, atol=1e-6)


@pytest.mark.slow
def test_a_checkpoint_restores_them_and_refuses_another_order(tmp_path):
    from checkpoint_helpers import fresh, resume, write

    def model(*order):
        return jf.StackParams(UnlikeLayers((*unlike().blocks.kinds, Partial(identity)), order))

    write(tmp_path, state := fresh(1, model(0, 1, 0, 2)))
    chex.assert_trees_all_equal(resume(tmp_path, fresh(0, jax.tree.map(np.zeros_like, model(0, 1, 0, 2)))), state)
    with pytest.raises(ValueError, match=r"params\.blocks\.order was \(0, 1, 0, 2\) and is now \(0, 0, 1, 2\)"):
        resume(tmp_path, fresh(0, model(0, 0, 1, 2)))


@pytest.mark.torch
def test_a_published_model_whose_layers_differ_goes_back_scanned(tmp_path):
    from interop.hub.tiny_models import MODERN, tiny
    from safetensors.numpy import load_file

    tiny("ModernBertForMaskedLM", MODERN, tmp_path / "in")
    params, cfg = jf.from_pretrained(tmp_path / "in")
    scanned = jf.modify(params, "stack.blocks", jf.stack_layers)
    assert scanned.stack.blocks.order == (0,) + (1,) * (cfg.num_layers - 1)  # Its first layer has no attention norm.
    jf.save_pretrained(tmp_path / "out", scanned, cfg.replace(scan_layers=True), like=tmp_path / "in")
    chex.assert_trees_all_equal(*(load_file(tmp_path / name / "model.safetensors") for name in ("in", "out")))
