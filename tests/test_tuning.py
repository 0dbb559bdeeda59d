"""LoRA and quantized weights are ordinary parts."""

import functools

import chex
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
import todays_blocks
from flax import nnx
from harness import CFG, MODES, Case
from helpers import close, compile_fully, make, mesh_of, normal, pieces, strict, token_ids
from jax.sharding import AxisType
from reference import f64

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import nnx as jf_nnx

slow, KEY = pytest.mark.slow, jax.random.key(0)
WIDE = CFG.replace(num_layers=2, d_model=64, d_ff=128, gated=True)
MIXED = WIDE.replace(layer_pattern=({"num_experts": 4, "active_experts": 2}, {"num_experts": 3, "active_experts": 2}))


def in_float64(params):
    """Plain weights, from the formulas in the docstrings of the two classes."""

    def plain(node):
        if isinstance(node, jf.LoRA):
            base = plain(node.base)
            return jf.Linear(f64(base.kernel) + node.scale * f64(node.down) @ f64(node.up), base.bias)
        if isinstance(node, jf.Experts):
            kernels = {name: getattr(node, name) for name in ("up", "down", "gate")}
            return node.replace(**{name: getattr(plain(x), "kernel", x) for name, x in kernels.items()})
        if not isinstance(node, jf.Quantized):
            return node
        values = f64(node.values)
        if node.bits == 4:
            values = np.stack([values % 16, values // 16], axis=-1).reshape(*values.shape[:-1], -1) - 8
        scales = np.repeat(f64(node.scales), values.shape[-1] // node.scales.shape[-1], axis=-1)
        return jf.Linear((values * scales).swapaxes(-1, -2), node.bias)

    return jax.tree.map(plain, params, is_leaf=lambda node: isinstance(node, jf.LoRA | jf.Quantized | jf.Experts))


def adapted(params, path="stack"):
    """With adapters that do something."""

    def moved(node):
        return node.replace(up=0.3 * normal(*node.up.shape)) if isinstance(node, jf.LoRA) else node

    params = jf.add_lora(KEY, params, path, rank=3, scale=0.7)
    return jax.device_put(jax.tree.map(moved, params, is_leaf=lambda node: isinstance(node, jf.LoRA)))


@functools.cache
def case(name):
    if name == "lora":
        return Case(adapted(make(jf.init_transformer, CFG)), lambda p, *rest: reference.stack(in_float64(p), *rest))
    params = adapted(jf.quantize(make(todays_blocks.init_hybrid, todays_blocks.HYBRID)))
    return Case(params, lambda p, *rest: todays_blocks.twin(in_float64(p), *rest), todays_blocks.HYBRID)


@slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [("lora", mode) for mode in ("batched", "decoded", "scanned_with_remat", "saved", "Explicit batch", "Auto length")]
    + [("quantized hybrid", mode) for mode in ("packed", "decoded", "in_beams", "saved")],
)
def test_against_a_twin(name, mode):
    MODES[mode](case(name))


@slow
def test_an_adapter_starts_as_nothing_and_merges():
    params, tokens = make(jf.init_transformer, CFG), token_ids(2, 6)
    fresh = jf.add_lora(KEY, params, ["stack.blocks.*.attention.query", "stack.blocks.1.ffn"], rank=2)
    np.testing.assert_array_equal(jf.transformer(fresh, tokens, CFG), jf.transformer(params, tokens, CFG))
    downs = [block.attention.query.down for block in fresh.stack.blocks]
    assert len({float(x[0, 0]) for x in downs}) == 4 and np.var(downs) == pytest.approx(1 / 16, rel=0.3)
    assert [type(block.ffn.up) for block in fresh.stack.blocks] == [jf.Linear, jf.LoRA, jf.Linear, jf.Linear]
    for tuned in (adapted(params), adapted(jf.quantize(params, bits=4)), jf.quantize(adapted(params))):
        assert jax.tree.structure(jf.merge_lora(tuned)) == jax.tree.structure(params)
        close(jf.merge_lora(tuned), in_float64(tuned))
    scanned = adapted(jf.modify(params, "stack.blocks", jf.stack_layers))
    close(jf.merge_lora(scanned), in_float64(scanned))
    query, x = tuned.stack.blocks[0].attention.query, normal(3, 16)
    close(jf.linear(query, x), reference.linear(in_float64(query), x))
    logits, seen = jf.trace(jf.transformer, tuned, tokens, CFG, capture="result")
    close(logits[0], reference.transformer(in_float64(tuned), tokens[0], CFG), 1e-4)
    assert seen["result"].shape == (4, 2, 6, 4, 16)


@pytest.mark.parametrize(("bits", "share", "group"), [(8, 0.28, 768), pytest.param(4, 0.16, 32, marks=slow)])
def test_each_weight_is_within_half_a_step_at_a_real_size(bits, share, group):
    kernel = normal(768, 3072)
    kernel[5, 7], kernel[:, 9] = 1000, 0
    layer = jf.quantize(jf.Linear(kernel, normal(3072)), bits=bits)
    assert sum(x.nbytes for x in jax.tree.leaves(layer)) < share * kernel.nbytes
    steps = np.repeat(abs(kernel).reshape(-1, group, 3072).max(axis=1), group, axis=0) / (2 ** (bits - 1) - 1)
    assert (abs(in_float64(layer).kernel - kernel) <= 0.5001 * steps).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_tiny_float16_weights_are_not_clipped(bits):
    kernel = (normal(64, 40) * np.logspace(-7.5, -2, 40)).astype(np.float16)
    error = abs(reference.f64(jf.dequantize(jf.quantize(jf.Linear(kernel), bits=bits)).kernel) - kernel)
    peaks, ulp = abs(reference.f64(kernel)).max(axis=0), 2.0**-24  # A scale is a multiple of float16's least number.
    assert (error <= 0.5 * (peaks / (2 ** (bits - 1) - 1) + ulp) + peaks * 2**-11).all()


@slow
@pytest.mark.parametrize("bits", [8, 4])
def test_experts_and_an_encoder_in_every_way_of_decoding(bits, tmp_path):
    cfg = MIXED.replace(encoder=WIDE.replace(causal=False, num_layers=1))
    floats, tokens = make(jf.init_transformer, cfg), token_ids(20, 3)
    params = jf.quantize(floats, bits=bits)
    experts, of_encoder = params.stack.blocks[0].ffn, params.encoder.stack.blocks[0].ffn.up
    assert [type(x) for x in (experts.router, experts.gate, of_encoder)] == [jf.Linear, jf.Quantized, jf.Quantized]
    assert jax.tree.structure(jf.dequantize(params)) == jax.tree.structure(floats)
    close(jf.dequantize(params), in_float64(params))
    close(jf.dequantize(params), floats, 0.51 / (2 ** (bits - 1) - 1))
    jf.save(tmp_path / "file", params, cfg)
    chex.assert_trees_all_equal(jf.load(tmp_path / "file")[0], params)

    context = normal(20, 4, 64)
    expected = reference.transformer(in_float64(params), tokens[0], cfg, context[0])
    for rows in (1, 20):  # A few rows take another way through the weights.
        cache = jf.cache_context(params, context[:rows], cfg, jf.init_cache(cfg, rows, 3, params=params))
        close(jf.decode(params, tokens[:rows], cfg, cache)[0][0], expected, 1e-4)
    with strict():
        close(jf.decode(params, tokens, cfg, cache)[0][0], expected, 1e-4)
    half = jf.transformer(jf.quantize(floats, bits=bits), tokens, cfg.replace(dtype="bfloat16"), context=context)
    assert half.dtype == jnp.bfloat16 and np.median(abs(f64(half[0]) - expected)) < 0.05 * abs(expected).max()


@slow
@pytest.mark.parametrize(("kind", "bits"), [(AxisType.Explicit, 8), (AxisType.Explicit, 4), (AxisType.Auto, 4)])
def test_on_a_mesh_the_bases_are_split_as_before(kind, bits):
    floats, tokens = make(jf.init_transformer, MIXED), token_ids(4, 5)
    path = "stack.blocks.*.attention"
    params = adapted(jf.quantize(floats, bits=bits), path)
    expected = np.stack([reference.transformer(in_float64(params), row, MIXED) for row in tokens])
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        specs, before = (jf.partition_specs(p, MIXED, mesh, fsdp="data", tensor="model") for p in (params, floats))
        for layer, was in zip(specs.stack.blocks, before.stack.blocks, strict=True):
            assert layer.attention.out.base.values == jax.P(*reversed(was.attention.out.kernel))
            assert layer.ffn.down.values == jax.P(was.ffn.down[0], was.ffn.down[2], was.ffn.down[1])
        assert (layer.attention.query.down, layer.attention.query.up) == (jax.P("data", None), jax.P(None, "model"))
        tokens = jax.device_put(tokens, jax.P("data"))
        close(jf.transformer(jax.device_put(params, specs), tokens, MIXED), expected, 1e-4)

        in_place = adapted(jf.quantize(jax.device_put(floats, before), bits=bits), path)
        close(jf.transformer(in_place, tokens, MIXED), expected, 1e-4)
        merged = jf.dequantize(jf.merge_lora(in_place))
        close(merged, in_float64(params))
        if kind == AxisType.Explicit:
            assert pieces(in_place.stack.blocks[0].attention.out.base.values) == 4
            assert pieces(merged.stack.blocks[0].attention.out.kernel) == 4


@slow
@pytest.mark.parametrize("bits", [8, 4])
def test_no_float_copy_of_all_the_kernels_in_generating_or_training(bits):
    cfg = jf.Config(d_model=512, num_heads=8, num_layers=8, vocab_size=50, causal=True, positions="rope")
    floats = jax.eval_shape(jf.init_transformer, KEY, cfg)
    params = jax.eval_shape(lambda p: jf.add_lora(KEY, jf.quantize(p, bits=bits), "stack", rank=2), floats)
    size = sum(4 * x.size for x in jax.tree.leaves(floats))

    def gradient(params, tokens):
        grads = jax.grad(lambda p: training.model_loss(p, tokens, cfg)[0], allow_int=True)(params)
        return [block.attention.query.up for block in grads.stack.blocks]

    for fn in (lambda params, tokens: jf.generate(params, tokens, cfg, max_new_tokens=8), gradient):
        compiled = compile_fully(jax.jit(fn).lower(params, token_ids(1, 20)))
        assert compiled.memory_analysis().temp_size_in_bytes < size / 4


@slow
@pytest.mark.parametrize(("weights", "activations"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_with_16_bits_a_few_rows_get_the_answer_of_many(weights, activations):
    cfg = WIDE.replace(param_dtype=weights, dtype=activations)
    params = jf.quantize(make(jf.init_transformer, cfg))
    few, many = (jf.decode(params, np.ones((n, 1), int), cfg, jf.init_cache(cfg, n, 1))[0][0] for n in (2, 17))
    close(few, many)


@slow
def test_a_small_change_to_a_bfloat16_base_is_not_lost():
    lora = jf.LoRA(jf.Linear(jnp.ones((16, 13), jnp.bfloat16)), np.ones((16, 1), "f"), np.full((1, 13), 2**-12, "f"))
    assert (jf.merge_lora(lora).kernel == 1 + 2**-12).all()
    assert jf.merge_lora(lora, dtype="bfloat16").kernel.dtype == jnp.bfloat16
    tuned, tokens = adapted(make(jf.init_transformer, CFG.replace(param_dtype="bfloat16"))), token_ids(4)
    for merged in (jf.merge_lora(tuned), jf.merge_lora(tuned, dtype="float32")):  # It must also run in float32.
        close(jf.transformer(merged, tokens, CFG), reference.transformer(in_float64(tuned), tokens, CFG), 2e-5)
    params, tokens = make(jf.init_transformer, CFG).replace(head=lora), token_ids(4)
    close(jf.transformer(params, tokens, CFG), reference.transformer(in_float64(params), tokens, CFG), 2e-5)


@slow
def test_in_an_nnx_module_quantized_weights_are_no_params():
    params, tokens = adapted(jf.quantize(make(jf.init_transformer, MIXED), bits=4), "stack.*.*.attention"), token_ids(5)
    module = jf_nnx.Transformer(MIXED, params=params)
    chex.assert_trees_all_equal(module.to_params(), params)
    close(module(tokens), reference.transformer(in_float64(params), tokens, MIXED), 1e-4)
    grads = nnx.grad(lambda module: module(tokens).sum())(module)
    assert set(grads["stack"]["blocks"][0]["attention"]["key"]) == {"own_base_bias", "own_down", "own_up"}
    state = training.init_state(nnx.state(module), optax.sgd(0.1, momentum=0.9), KEY)
    assert len(jax.tree.leaves(state.opt_state)) == len(jax.tree.leaves(grads))


def test_refusals():
    params = make(jf.init_transformer, harness.SMALL)
    lora = jf.LoRA(params.stack.blocks[0].ffn.up, normal(16, 2), normal(2, 64))
    for call, error, message in [
        (lambda: jf.add_lora(KEY, params, "embedding", rank=2), ValueError, "no Linear in 'embedding'"),
        (lambda: jf.add_lora(KEY, params, "stack.block", rank=2), ValueError, "nothing is at"),
        (lambda: jf.add_lora(KEY, params, [], rank=2), TypeError, "path must be"),
        (lambda: jf.add_lora(KEY, params, "stack", rank=0), ValueError, "rank must be at least 1"),
        (lambda: jf.add_lora(KEY, {"a": lora}, "a", rank=2), ValueError, "merge_lora"),
        (lambda: jf.merge_lora(lora.replace(base=jax.tree_util.Partial(abs))), TypeError, "no one kernel"),
        (lambda: jf.quantize(params, bits=3), ValueError, "bits must be 8 or 4"),
        (lambda: jf.quantize(params, "head.kernel"), ValueError, "no Linear in"),
        (lambda: jf.quantize(jf.Linear(normal(3, 2)), bits=4), ValueError, "odd number"),
        (lambda: jf.quantize(jf.Quantized(None, None), bits=4), ValueError, "8 bits already"),
    ]:
        with pytest.raises(error, match=message):
            call()


@slow
def test_lora_says_that_it_leaves_the_experts_out():
    with pytest.warns(UserWarning, match="Experts take no LoRA"):
        ffn = jf.add_lora(KEY, jf.quantize(make(jf.init_transformer, MIXED)), "stack", rank=2).stack.blocks[0].ffn
    assert (type(ffn.router), type(ffn.up)) == (jf.LoRA, jf.Quantized)
    with pytest.raises(ValueError, match="kernels of Experts"):
        jf.add_lora(KEY, ffn, "up", rank=2)
