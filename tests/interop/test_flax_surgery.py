"""What Flax's users do to modules: swap parts, adapt, freeze, shard and box them."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import reference
from flax import nnx
from helpers import SMALL, close, make, normal, pieces

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx

CFG, X = SMALL.replace(gated=True, activation="silu"), normal(5, 16)


class Frozen(nnx.Variable):
    pass


@pytest.mark.slow
def test_equal_modules_and_other_variable_types_give_the_same_output():
    block, rngs = jf_nnx.Block(CFG, params=(params := make(jf.init_block, CFG))), nnx.Rngs(0)
    gate, norm = nnx.Linear(16, 64, rngs=rngs), nnx.LayerNorm(16, epsilon=1e-5, rngs=rngs)
    gate.kernel, gate.bias = block.ffn.gate.kernel, block.ffn.gate.bias
    norm.scale, norm.bias = block.ffn_norm.scale, block.ffn_norm.bias
    block.ffn.gate, block.ffn_norm = gate, norm
    block.ffn.up.bias = Frozen(params.ffn.up.bias)
    block.ffn.down.bias = params.ffn.down.bias
    again = jf_nnx.Block(CFG, params=block.to_params())
    close([block(X), nnx.jit(lambda block: block(X))(block), again(X)], [reference.block(params, X, CFG)] * 3)

    grads = nnx.grad(lambda block: (block(X) ** 3).sum())(block)
    expected = jax.grad(lambda params: (jf.block(params, X, CFG) ** 3).sum())(params)
    close(grads.ffn.gate.kernel[...], expected.ffn.gate.kernel)
    close(grads.ffn_norm.scale[...], expected.ffn_norm.scale)
    assert "bias" not in grads.ffn.up


@pytest.mark.slow
def test_lora_trains_alone_and_equals_its_merged_weights():
    stack = jf_nnx.Stack(CFG, params=(params := make(jf.init_stack, CFG)))
    attention = stack.blocks[1].attention
    attention.value = lora = nnx.LoRA(16, 2, 8, base_module=attention.value, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(stack, optax.sgd(1.0), wrt=nnx.LoRAParam)
    optimizer.update(stack, nnx.grad(lambda m: m(X)[:, 0].sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(stack))
    update = lora.lora_a[...] @ lora.lora_b[...]
    merged = jax.tree.map(lambda x: x + update if x is params.blocks[1].attention.value.kernel else x, params)
    assert abs(update).max() > 0.01
    close(stack(X), reference.stack(merged, X, CFG))


@pytest.mark.slow
def test_surgery_that_cannot_take_effect_says_so():
    block = jf_nnx.Block(CFG, rngs=nnx.Rngs(0))
    block.ffn_norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="BatchNorm changed its mean"):
        block(X)
    block.eval()
    block.attn_norm = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="attn_norm would never be applied"):
        block(X)
    model = jf_nnx.Transformer(CFG, rngs=nnx.Rngs(0))
    model.embedding.tokens = nnx.Embed(13, 16, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="tokens must be an array"):
        model([1, 2])


def test_a_subclass_inside_a_stack_is_refused_and_a_wrapper_runs():
    class Doubled(jf_nnx.Block):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Wrapper(nnx.Module):
        def __init__(self, block):
            self.block = block

        def __call__(self, x, *, site):
            return 2 * site.apply(self.block, x)

    params = make(jf.init_stack, cfg := CFG.replace(num_layers=1))
    stack = jf_nnx.Stack(cfg, params=params)
    stack.blocks[0] = Doubled(cfg, params=params.blocks[0])
    with pytest.raises(TypeError, match=r"Doubled\.__call__ would never run"):
        stack(X)
    stack.blocks[0] = Wrapper(jf_nnx.Block(cfg, params=params.blocks[0]))
    close(stack(X), 2 * reference.block(params.blocks[0], X, cfg))


@pytest.mark.parametrize("scan", [False, True])
def test_specs_and_decay_are_those_of_plain_params(scan):
    cfg = CFG.replace(scan_layers=scan, qk_norm=True, positions="learned")
    params, mesh = make(jf.init_transformer, cfg), jax.sharding.AbstractMesh((2, 2), ("data", "model"))
    variables, module = jf_linen.Transformer.from_params(params), jf_nnx.Transformer(cfg, params=params)
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), variables)

    def by_name(tree):
        names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree))
        names = (name.removeprefix("params/").removesuffix("/value") for name in names)
        return dict(zip(names, jax.tree.leaves(tree), strict=True))

    for fn in (training.weight_decay_mask, lambda p: jf.partition_specs(p, cfg, mesh, fsdp="data", tensor="model")):
        for tree in (variables, boxed, nnx.state(module, nnx.Param)):
            assert by_name(fn(tree)) == by_name(fn(params))
    assert by_name(fn(variables))["stack/blocks/" + "0/" * (not scan) + "ffn/down/kernel"][scan:] == ("model", "data")


def test_flaxs_own_attention_is_not_taken_for_ours():
    theirs = jax.eval_shape(nn.MultiHeadAttention(4).init, jax.random.key(0), X)
    specs = jf.partition_specs(theirs, CFG, jax.sharding.AbstractMesh((8,), ("data",)), fsdp="data")
    assert not any(specs["params"]["query"]["kernel"]) and not any(specs["params"]["out"]["kernel"][:1])


def test_linen_unboxes_weights_and_checks_their_sizes():
    variables = jf_linen.Block.from_params(params := make(jf.init_block, CFG))
    boxed = jax.tree.map(lambda x: nn.Partitioned(np.asarray(x), (None,) * x.ndim), variables)
    close(jf_linen.Block(CFG).apply(boxed, X), reference.block(params, X, CFG))
    with pytest.raises(ValueError, match=r"ffn\.up\.kernel has shape \(16, 64\).*\(16, 32\)"):
        jf_linen.Block(CFG.replace(d_ff=32)).apply(variables, X)


def test_a_users_modules_with_the_names_of_a_mixers_fields_are_left_alone():
    tree = {
        "conv": {"kernel": np.zeros((3, 16, 16))},
        "block": {"scale": np.zeros((4, 16))},
        "projection": {"kernel": np.zeros((16, 16))},
        "shared": {"bias": np.zeros((4, 16))},
        "head": {"skip": np.zeros((16, 16)), "sinks": np.zeros((4, 16)), "down_bias": np.zeros((4, 16))},
    }
    mesh, cfg = jax.sharding.AbstractMesh((2, 2), ("data", "model")), jf.Config(d_model=16, num_heads=4)
    specs = jf.partition_specs(tree, cfg, mesh, fsdp="data", tensor="model")
    assert not any(any(spec) for spec in jax.tree.leaves(specs))
    assert all(jax.tree.leaves(training.weight_decay_mask(tree)))


def test_a_users_dicts_with_our_names_are_left_alone():
    tree = {"value": {"kernel": np.ones((16, 1))}, "blocks": {"ffn": {"w1": np.ones((16, 4))}}}
    specs = jf.partition_specs(tree, CFG, jax.sharding.AbstractMesh((2,), ("model",)), tensor="model")
    assert not any(specs["value"]["kernel"]) and all(jax.tree.leaves(training.weight_decay_mask(tree)))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_own_modules_run_under_fsdp_with_tensor_parallelism():
    block, rngs, x = jf_nnx.Block(CFG, rngs=nnx.Rngs(0)), nnx.Rngs(1), normal(2, 5, 16)
    block.ffn_norm, block.ffn.down = nnx.LayerNorm(16, rngs=rngs), nnx.Linear(64, 16, rngs=rngs)
    expected, (graph, state) = block(x), nnx.split(block)
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])):
        state = jax.device_put(state, jf.partition_specs(state, CFG, mesh, fsdp="data", tensor="model"))
        found = nnx.merge(graph, state)(jax.device_put(x, jax.P("data")))
    close(found, expected)
    assert (pieces(state.ffn.up.kernel.get_value()), pieces(found)) == (4, 2)
