"""What the mixers promise beside their values, which tests/site/test_every_mode.py compares with twins."""

import dataclasses
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import todays_blocks
from flax import nnx, serialization, struct
from helpers import SMALL, apart, close, make, mesh_of, normal, pieces, run_jitted, slow_except, strict, token_ids
from jax.sharding import AxisType
from reference import f64
from todays_blocks import HYBRID, LATENT, init_hybrid, init_latent
from twins import normed

import jaxformer as jf
from jaxformer import training
from jaxformer._core import cpu_tuning
from jaxformer.interop import linen
from jaxformer.interop import nnx as jf_nnx

MIXERS = {"gated_delta": jf.GatedDelta, "mamba2": jf.Mamba2, "conv": jf.ShortConv, "latent": jf.LatentAttention}
EVERY_MIXER = HYBRID.replace(
    qk_norm=False, num_kv_heads=None, layer_pattern=tuple({"mixer": mixer} for mixer in MIXERS)
)
PLAIN_PARTS = [*MIXERS.values(), jf.Convolution, jf.SharingAttention, jf.PerLayerEmbedding, jf.PerLayerBlock]
SHARING = SMALL.replace(num_layers=4, positions="rope", norm_placement="pre", tie_embeddings=True)


def shapes(init, cfg):
    return jax.eval_shape(init, jax.random.key(0), cfg)


def by_path(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def init_sharing(key, cfg):
    """Gemma 4's parts. Their values are compared with Transformers' in tests/interop."""
    params, norm = jf.init_transformer(key, cfg), jf.init_norm(cfg, size=cfg.head_size)

    def layer(block, index):
        usual = block.attention
        own = {"key": usual.key, "key_norm": norm, "value_norm": jf.Norm(None)} if index < 2 else {}
        block = block.replace(attention=jf.SharingAttention(usual.query, usual.out, share="all", **own))
        gate, out = jf.init_linear(key, cfg.d_model, 4), jf.init_linear(key, 4, cfg.d_model)
        return jf.PerLayerBlock(block, jnp.ones(1), gate, out, jf.init_norm(cfg))

    table, projection = jnp.zeros((cfg.vocab_size, 16)), jf.init_linear(key, cfg.d_model, 16)
    embedding = jf.PerLayerEmbedding(params.embedding, table, projection, norm)
    return todays_blocks.with_blocks(params, layer).replace(embedding=embedding)


MODELS = {"hybrid": (init_hybrid, HYBRID), "latent": (init_latent, LATENT), "sharing": (init_sharing, SHARING)}


def test_the_pattern_says_which_mixer_each_layer_gets():
    blocks = shapes(jf.init_stack, EVERY_MIXER).blocks
    assert [type(block.attention) for block in blocks] == list(MIXERS.values())
    with pytest.raises(ValueError, match="mixer must be one of"):
        SMALL.replace(mixer="mamba")


@pytest.mark.parametrize("kind", PLAIN_PARTS, ids=lambda kind: kind.__name__)
def test_they_name_nothing_private_of_the_site(kind):
    used = set(re.findall(r"\bsite\.(\w+)", inspect.getsource(kind)))
    assert used and not [name for name in used if name.startswith("_") or not hasattr(jf.Site, name)]
    assert "layouts" not in inspect.getsource(inspect.getmodule(kind))


@pytest.mark.slow
def test_a_users_copy_of_each_gives_the_same():
    def copied(part):
        fields = {field.name: field for field in dataclasses.fields(part)}
        body = {name: struct.field(pytree_node=x.metadata["pytree_node"]) for name, x in fields.items()}
        body |= {"__annotations__": dict.fromkeys(fields, object), "__call__": lambda *a, site: call(*a, site=site)}
        call = type(part).__call__
        return type("Copy", (struct.PyTreeNode,), body)(**{name: getattr(part, name) for name in fields})

    params, tokens = make(jf.init_transformer, EVERY_MIXER), token_ids(2, 5)
    copy = jf.modify(params, "stack.blocks.*.attention", copied)
    close(jf.transformer(copy, tokens, EVERY_MIXER), jf.transformer(params, tokens, EVERY_MIXER))
    cache, reset = jf.init_cache(EVERY_MIXER, 2, 5, params=copy), np.arange(5) == 2
    decoded = jf.decode(copy, tokens, EVERY_MIXER, cache, reset=reset)[0]
    close(np.asarray(decoded)[:, :2], np.asarray(jf.transformer(params, tokens, EVERY_MIXER))[:, :2], 5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_check_passes_and_finds_a_gradient_for_each_weight(model):
    init, cfg = MODELS[model]
    report = jf.check(make(init, cfg), token_ids(2, 9), cfg)
    assert report, report
    assert ("no gradient" in str(report).lower()) == (model == "latent")  # The bias that only chooses.


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_under_strict_settings_and_in_bfloat16(model):
    init, cfg = MODELS[model]
    params, tokens, mask = make(init, cfg), token_ids(2, 5), jf.Mask(np.arange(5) >= np.array([[0], [2]]))
    expected, half = jf.transformer(params, tokens, cfg, mask=mask), cfg.replace(dtype=jnp.bfloat16)

    def loss(params):
        logits = jf.transformer(params, tokens, half, mask=mask)
        return logits.astype(jnp.float32).sum(), logits

    with strict():
        gradients, logits = run_jitted(jax.grad(loss, has_aux=True), params)
        decoded, cache = jf.decode(params, tokens, half, jf.init_cache(half, 2, 5, params=params), mask=mask)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    assert all(x.dtype == np.float32 for name, x in by_path(cache.layers).items() if "state" in name)
    for found in (logits, decoded):  # The median, since rounding can change a choice of experts.
        assert np.median(abs(f64(found) - expected)[mask.valid]) < 0.02 * np.abs(expected).max()


def test_caches_hold_states_and_latents_whatever_their_length():
    """d_model is 16, with 4 heads of 4. `init_cache` needs no params for what `cfg.mixer` makes."""
    cache = jax.eval_shape(lambda: jf.init_cache(EVERY_MIXER, 1, 1000))
    assert [sorted(x.shape[1:] for x in jax.tree.leaves(layer)) for layer in cache.layers] == [
        [(3, 16), (3, 16), (3, 16), (4, 4, 4)],
        [(3, 8), (3, 8), (3, 32), (8, 8, 4)],
        [(2, 16)],
        [(1, 1000, 8 + 2)],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_stack_of_one_mixer_generates(mixer):
    cfg = SMALL.replace(mixer=mixer, num_kv_heads=None, scan_layers=True)
    params, prompt = make(jf.init_transformer, cfg), token_ids(2, 3)
    new = np.asarray(jf.generate(params, prompt, cfg, max_new_tokens=5))
    logits = jf.transformer(params, np.concatenate([prompt, new], axis=1), cfg)
    np.testing.assert_array_equal(np.argmax(logits, axis=-1)[:, 2:-1], new)


@pytest.mark.slow
def test_decays_start_as_in_the_papers():
    cfg = SMALL.replace(head_dim=1)
    part = jax.device_get(jf.init_mamba2(jax.random.key(0), cfg, heads=2000))
    rates, steps = np.exp(part.log_rate), np.log1p(np.exp(f64(part.step_bias)))
    np.testing.assert_allclose(np.quantile(rates, [0, 0.5, 1]), [1, 8.5, 16], rtol=0.06)
    np.testing.assert_allclose(np.log10(np.quantile(steps, [0, 0.5, 1])), [-3, -2, -1], atol=0.06)
    np.testing.assert_allclose(np.quantile(part.value_conv.filters, [0, 0.25, 1]), [-0.5, -0.25, 0.5], atol=0.02)
    assert (part.skip == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
def test_each_learns_from_scratch_in_bfloat16(mixer):
    """To name the token before the current one, which only mixing can do."""
    cfg = SMALL.replace(mixer=mixer, num_layers=1, d_model=32, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    cfg = cfg.replace(num_kv_heads=None, norm_placement="pre", norm="rms", positions="rope")

    def loss(params, tokens, key):
        logits = jf.transformer(params, tokens, cfg)[:, 1:].astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, :-1]).mean(), 1.0

    optimizer, key = optax.adam(1e-2), jax.random.key(0)
    state, step = (
        training.init_state(jf.init_transformer(key, cfg), optimizer, key),
        training.make_step(loss, optimizer),
    )
    losses = []
    for index in range(300):
        state, metrics = step(state, token_ids(16, 8, seed=index))
        losses.append(float(metrics["loss"]))
    assert abs(losses[0] - np.log(cfg.vocab_size)) < 0.2 and np.mean(losses[-10:]) < 0.05


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_only_matrices_decay(model, scanned):
    params = shapes(*MODELS[model])
    params = jf.modify(params, "stack.blocks", jf.stack_layers) if scanned else params
    matrices = ("kernel", "tokens", "layer_table", "filters", "key_up", "value_up", "up", "down", "gate")
    for path, decays in by_path(training.weight_decay_mask(params)).items():
        assert decays == (path.rpartition(".")[2] in matrices), path


def test_partition_specs():
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"))

    def specs_of(init, cfg):
        blocks = jf.partition_specs(shapes(init, cfg), cfg, mesh, fsdp="data", tensor="model").stack.blocks
        return {path: tuple(spec) for path, spec in by_path(blocks).items()}

    into, out_of, narrow = ("data", "model"), ("model", "data"), ("data", None)
    hybrid = {
        "0.attention.query.kernel": into, "0.attention.out.kernel": out_of, "0.attention.beta.kernel": narrow,
        "1.attention.value.kernel": into, "1.attention.key.kernel": narrow, "1.attention.out.kernel": out_of,
        "2.attention.gate.kernel": into, "2.attention.conv.filters": (None, None), "3.attention.gate.kernel": into,
    }  # fmt: skip
    latent = {
        "0.attention.query.kernel": into, "0.attention.latent.kernel": narrow, "0.attention.key_up": (None, "model"),
        "0.attention.out.kernel": out_of, "0.ffn.up_bias": ("model", None), "0.ffn.shared.down.kernel": out_of,
    }  # fmt: skip
    assert hybrid.items() <= specs_of(init_hybrid, HYBRID).items()
    assert latent.items() <= specs_of(init_latent, LATENT).items()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("split", [jax.P("data"), jax.P(None, "data"), jax.P()], ids=["batch", "length", "whole"])
@pytest.mark.parametrize("model", ["sharing", "odd experts"])
def test_on_a_mesh_as_on_one_device(model, split, kind):
    """Three experts do not divide over the tensor axis, so their hidden units are split, and not their last bias."""

    def init_odd(key, cfg):
        biases = {"up_bias": jnp.zeros((3, cfg.ffn_size)), "down_bias": jnp.zeros((3, cfg.d_model))}
        return jf.modify(jf.init_transformer(key, cfg), "stack.blocks.*.ffn", lambda ffn: ffn.replace(**biases))

    init, cfg = MODELS.get(model, (init_odd, EVERY_MIXER.replace(num_experts=3, active_experts=2)))
    params, tokens = jf.modify(make(init, cfg), "stack.blocks", jf.stack_layers), token_ids(2, 6)
    cfg = cfg.replace(scan_layers=True)
    both = jax.jit(jax.value_and_grad(lambda params, tokens: training.model_loss(params, tokens, cfg)[0]))
    expected = jax.device_get(both(params, tokens))
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
        assert max(map(pieces, jax.tree.leaves(params))) == 4
        found = jax.device_get(both(params, jax.device_put(tokens, split)))
    floor = 1e-2 * max(abs(x).max() for x in jax.tree.leaves(expected[1]))  # A key bias's gradient is only rounding.
    close(found[0], expected[0])
    for (path, ours), theirs in zip(by_path(found[1]).items(), jax.tree.leaves(expected[1]), strict=True):
        assert abs(ours - theirs).max() <= 1e-4 * max(abs(theirs).max(), floor), path


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_batch_in_pieces(monkeypatch, model):
    """A CPU takes a large batch a few rows at a time. No piece may see the keys that another has shared."""
    init, cfg = MODELS[model]
    stack, x = make(init, cfg).stack, normal(4, 8, 16)
    if model == "sharing":
        stack = jf.modify(stack, "blocks.*", lambda layer: layer.block)
    whole = jf.stack(stack, x, cfg)
    monkeypatch.setattr(cpu_tuning, "LEAST_TO_CUT", 1)
    monkeypatch.setattr(cpu_tuning, "PIECE_TOKENS", 16)
    with apart("mixers in pieces"):
        assert "f32[2,2,8,16]" in str(jax.make_jaxpr(jf.stack)(stack, x, cfg))
        close(jf.stack(stack, x, cfg), whole)


@pytest.mark.slow
def test_taps_show_and_edit():
    params, x = make(init_hybrid, HYBRID).stack, normal(5, 16)
    block, cfg = params.blocks[0], HYBRID.for_layer(0)
    k = todays_blocks.features_and_steps(block.attention, normed(block.attention_norm, f64(x), cfg), 3)[1][:, ::2]
    names = ["linear_q", "linear_k", "linear_v", "log_decay", "beta", "linear_z"]
    seen = {name: x[0] for name, x in jf.trace(jf.block, block, x, cfg, capture=names)[1].items()}
    close(seen["linear_k"], k / np.sqrt((k**2).sum(axis=-1, keepdims=True) + 1e-6))
    close(seen["linear_z"], jf.linear_attention(*map(seen.get, names[:3]), **{n: seen[n] for n in names[3:5]})[0])
    _, seen = jf.trace(jf.block, block, x, cfg, capture="linear_z", edit={"beta": lambda beta, layer: 0 * beta})
    assert not seen["linear_z"].any()

    _, seen = jf.trace(jf.stack, params, x, HYBRID, capture=["conv_in", "conv_out", "attn_gate", "pattern"])
    close(seen["conv_out"][2], todays_blocks.convolved(params.blocks[2].attention.conv, f64(seen["conv_in"][2])))
    assert [[bool(layer.any()) for layer in seen[name]] for name in ("attn_gate", "pattern")] == [[0, 0, 0, 1]] * 2
    block = make(init_latent, LATENT).stack.blocks[1]
    assert jf.trace(jf.block, block, x, LATENT, capture="latent")[1]["latent"].shape == (1, 5, 7)


@pytest.mark.parametrize("model", MODELS)
def test_saved_as_format_3_and_through_flax(tmp_path, model):
    init, cfg = MODELS[model]
    params = make(init, cfg)
    jf.save(tmp_path / "model.safetensors", params, cfg)
    loaded, loaded_cfg = jf.load(tmp_path / "model.safetensors")
    assert loaded_cfg == cfg
    from_msgpack = serialization.from_bytes(make(init, cfg, seed=1), serialization.to_bytes(params))
    chex.assert_trees_all_equal(params, loaded, from_msgpack, jf_nnx.Transformer(cfg, params=params).to_params())


@pytest.mark.parametrize(
    "changes",
    [
        {"mixer": "conv"},
        {"residual_scale": 0.5},
        {"activation": "relu2"},
        {"layer_pattern": ({"mixer": "attention"},)},
        {"layer_pattern": ({"rope_scaling": jf.ProportionalScaling(fraction=0.5)},)},
        {"encoder": SMALL.replace(activation="relu2")},
    ],
    ids=str,
)
def test_a_setting_is_saved(tmp_path, changes):
    jf.save(tmp_path / "model.safetensors", jf.Linear(np.ones((1, 1), np.float32)), SMALL.replace(**changes))
    assert jf.load(tmp_path / "model.safetensors")[1] == SMALL.replace(**changes)


def test_the_options_of_the_delta_rule_are_saved(tmp_path):
    mixer = make(lambda key, cfg: jf.init_gated_delta(key, cfg, max_beta=2, channel_decay=True), SMALL)
    jf.save(tmp_path / "mixer.safetensors", mixer, SMALL)
    loaded = jf.load(tmp_path / "mixer.safetensors")[0]
    assert (loaded.max_beta, loaded.channel_decay, loaded.step_bias.shape) == (2.0, True, (16,))
    chex.assert_trees_all_equal(loaded, mixer)
    with pytest.raises(ValueError, match="max_beta must be above 0 and at most 2"):
        jf.init_gated_delta(jax.random.key(0), SMALL, max_beta=2.5)


def test_flax_holds_a_hybrid_with_the_same_specs_and_decay():
    params, mesh = make(jf.init_transformer, EVERY_MIXER), jax.sharding.AbstractMesh((2, 2), ("data", "model"))
    variables = linen.Transformer.from_params(params)
    chex.assert_trees_all_equal(linen.Transformer.to_params(variables), params)
    jax.eval_shape(linen.Transformer(EVERY_MIXER).apply, variables, token_ids(2, 3))

    def both(tree):
        specs = jf.partition_specs(tree, EVERY_MIXER, mesh, fsdp="data", tensor="model")
        found = zip(by_path(specs).items(), jax.tree.leaves(training.weight_decay_mask(tree)), strict=True)
        return {path.removeprefix("params.").removesuffix(".value"): (spec, decays) for (path, spec), decays in found}

    assert both(variables) == both(params) == both(nnx.state(jf_nnx.Transformer(EVERY_MIXER, params=params)))


@pytest.mark.parametrize("model", slow_except(MODELS))
def test_exported(model):
    init, cfg = MODELS[model]
    params, tokens = make(init, cfg), token_ids(2, 5)
    exported = jax.export.export(jax.jit(jf.transformer))(params, tokens, cfg)
    close(jax.export.deserialize(exported.serialize()).call(params, tokens, cfg), jf.transformer(params, tokens, cfg))


def test_flax_never_takes_keys_as_values_for_plain_attention():
    block = make(jf.init_block, SMALL)
    usual = block.attention
    block = block.replace(attention=jf.SharingAttention(usual.query, usual.out, usual.key))
    chex.assert_trees_all_equal(jf_nnx.Block(SMALL, params=block).to_params(), block)
    with pytest.raises(TypeError, match="use the NNX module"):
        linen.Block.from_params(block)


@pytest.mark.slow
def test_the_choice_of_experts_is_shown_edited_and_balanced():
    """A bias sends every token to expert 5, whatever its logits say."""
    cfg = LATENT.replace(num_layers=1, active_experts=1)
    block, x = make(jf.init_block, cfg), normal(5, 16)
    biased = jf.modify(block, "ffn.routing", lambda _: jf.Routing(bias=9 * np.eye(8, dtype=np.float32)[5]))
    y, seen = jf.trace(jf.block, biased, x, cfg, capture=["router_logits", "chosen_experts"])
    assert seen["chosen_experts"].tolist() == [[[5]] * 5]
    close(jf.trace(jf.block, block, x, cfg, edit={"chosen_experts": lambda chosen, layer: 0 * chosen + 5})[0], y)
    odds = np.exp(f64(seen["router_logits"][0]))
    loss = training.balance_loss(seen["router_logits"], cfg, chosen=seen["chosen_experts"])
    close(loss, 8 * (odds[:, 5] / odds.sum(axis=-1)).mean())


def run(block, cfg, **keywords):
    return jax.eval_shape(lambda block: jf.block(block, normal(5, 16), cfg, **keywords), block)


def test_refusals():
    key, cfg = jax.random.key(0), HYBRID.for_layer(0)
    with pytest.raises(ValueError, match="heads=4 must be a multiple of key_heads=3"):
        jf.init_gated_delta(key, cfg, key_heads=3)
    with pytest.raises(ValueError, match="taps must be"):
        jf.init_short_conv(key, cfg, taps=10**6)
    with pytest.raises(ValueError, match="attention slot with modify"):
        cfg.replace(mixer=jf.Mamba2)
    with pytest.raises(ValueError, match="state_dim must be"):
        jf.init_mamba2(key, cfg, state_dim=0)
    block = shapes(jf.init_block, cfg)
    with pytest.raises(ValueError, match=r"cannot follow mask\.pairs"):
        run(block, cfg, mask=jf.Mask(pairs=np.ones((5, 5), bool)))
    with pytest.raises(ValueError, match="nothing here reads cond="):
        run(block, cfg, cond=1.0)
    with pytest.raises(TypeError, match=r"attention\.beta must be a Linear"):
        run(block.replace(attention=block.attention.replace(beta=None)), cfg)
    with pytest.raises(ValueError, match=r"site\.previous, which cannot follow mask\.pairs"):
        run(shapes(jf.init_block, HYBRID.for_layer(2)), cfg, mask=jf.Mask(pairs=np.ones((5, 5), bool)))
    with pytest.raises(TypeError, match=r"LatentAttention .* cannot run inside the cross_attention"):
        run(block.replace(cross_attention=shapes(jf.init_latent_attention, cfg)), cfg, context=normal(5, 16))
    wrapped = jax.tree_util.Partial(lambda part, h, site: site.apply(part, h), shapes(jf.init_latent_attention, cfg))
    with pytest.raises(TypeError, match=r"LatentAttention .* cannot run inside the cross_attention"):
        run(block.replace(cross_attention=wrapped), cfg, context=normal(5, 16))
    with pytest.raises(ValueError, match="nothing was sent"):
        run(shapes(init_sharing, SHARING).stack.blocks[0], SHARING)

    block = shapes(init_latent, LATENT).stack.blocks[0]
    for change, message in [
        ({"routing": jf.Routing(groups=3, active_groups=2)}, "8 experts must divide into groups=3"),
        ({"routing": jf.Routing(groups=4, active_groups=1)}, "must hold the 3 active experts"),
        ({"routing": jf.Routing(groups=4)}, "groups=4 needs active_groups"),
        ({"routing": jf.Routing(scoring="tanh")}, "scoring must be one of"),
        ({"shared": None}, "have shared_gate, but no shared"),
        ({"up_bias": np.zeros(6, np.float32)}, r"up_bias must have shape \(8, 6\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(block.replace(ffn=block.ffn.replace(**change)), LATENT)
