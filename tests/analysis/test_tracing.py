import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, compile_fully, make, normal, token_ids

import jaxformer as jf
from jaxformer import plot
from jaxformer.inputs.taps import NAMES

CFG = SMALL.replace(positions="rope", norm_placement="pre")
OF_A_PLAIN_BLOCK = [name for name in NAMES if "cross" not in name and name != "router_logits"]


@pytest.mark.parametrize(("scan", "remat"), [(False, False), (False, True), (True, True)])
def test_every_capture_equals_numpy(scan, remat):
    params, x = make(jf.init_stack, CFG), normal(3, 6, 16)
    layout = params.replace(blocks=jf.stack_layers(params.blocks)) if scan else params
    cfg, mask = CFG.replace(scan_layers=scan, remat=remat, backend="tiled"), jf.Mask(np.arange(6) < 5)
    y, seen = jax.device_get(jf.trace(jf.stack, layout, x, cfg, capture=OF_A_PLAIN_BLOCK, mask=mask))
    close(y[2, :5], reference.stack(params, x[2, :5], CFG))

    p, e = params.blocks[1], {"resid_pre": reference.block(params.blocks[0], x[2, :5], CFG)}
    h = reference.norm(p.attention_norm, e["resid_pre"])
    q, k, e["v"] = (
        reference.linear(getattr(p.attention, name), h).reshape(5, -1, 4) for name in ("query", "key", "value")
    )
    e["q"], e["k"] = reference.rope(q, range(5)), reference.rope(k, range(5))
    e["z"] = reference.attention(e["q"], e["k"], e["v"], causal=True)
    e["attn_out"] = reference.linear(p.attention.out, e["z"].reshape(5, 16))
    e["resid_mid"] = e["resid_pre"] + e["attn_out"]
    e["mlp_in"] = reference.norm(p.ffn_norm, e["resid_mid"])
    e["mlp_pre"] = reference.linear(p.ffn.up, e["mlp_in"])
    e["mlp_post"] = np.maximum(e["mlp_pre"], 0)
    e["result"] = np.einsum("thd,hdm->thm", e["z"], np.reshape(p.attention.out.kernel, (4, 4, 16)))
    e["mlp_out"] = reference.feed_forward(p.ffn, e["mlp_in"], CFG)
    e["resid_post"] = e["resid_mid"] + e["mlp_out"]
    for name, value in e.items():
        close(seen[name][1, 2], np.concatenate([value, 0 * value[:1]]))
    close(seen["pattern"][1, 2], np.pad(reference.weights(e["q"], e["k"], causal=True), ((0, 0), (0, 1), (0, 1))))
    scores = np.einsum("thd,shd->hts", e["q"], e["k"].repeat(2, axis=1)) / 2
    scores = np.pad(np.where(np.tri(5), scores, -np.inf), ((0, 0), (0, 1), (0, 1)), constant_values=-np.inf)
    np.testing.assert_allclose(seen["scores"][1, 2], scores, atol=1e-5)


@pytest.mark.slow
def test_ablating_a_head_equals_zeroing_its_weights():
    params, x = make(jf.init_block, CFG), normal(5, 16)
    out = params.attention.out
    expected = reference.block(
        params.replace(attention=params.attention.replace(out=out.replace(kernel=out.kernel.at[4:8].set(0)))), x, CFG
    )
    for edit in (
        {"z": lambda z, _: z.at[:, 1].set(0)},
        {"scores": lambda s, _: s.at[1].set(-np.inf)},
        {"pattern": lambda w, _: w.at[1].set(0)},
    ):
        y, seen = jax.device_get(jf.trace(jf.block, params, x, CFG, capture="z", edit=edit))
        close(y, expected)
        assert seen["z"].shape == (1, 5, 4, 4) and not seen["z"][0, :, 1].any()
    close(jf.trace(jf.block, params, x, CFG, edit={"result": lambda r, _: r.at[:, 1].set(0)})[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_a_patching_sweep_is_one_vmap_and_has_a_gradient(scan):
    cfg = CFG.replace(scan_layers=scan, remat=True)
    params, (clean, other) = make(jf.init_transformer, cfg), token_ids(2, 5)
    wanted, seen = jf.trace(jf.transformer, params, clean, cfg, capture=["resid_pre"])

    def patched(target, share):
        def patch(value, layer):
            return value + jnp.where(layer == target, share, 0) * (seen["resid_pre"][layer] - value)

        return jf.trace(jf.transformer, params, other, cfg, edit={"resid_pre": patch})[0]

    sweep = jax.jit(jax.vmap(patched, (0, None)))(jnp.arange(3), 1.0)
    close(list(sweep), [wanted, wanted, jf.transformer(params, other, cfg)])
    total = jax.jit(lambda share: patched(1, share).sum())
    close(jax.grad(total)(0.5), (total(0.51) - total(0.49)) / 0.02, 1e-2)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
def test_the_seam_costs_nothing():
    def by_hand(p, x, cfg):
        """The block from functions that have no seam."""
        h = jf.layer_norm(p.attention_norm, x)
        q, k, v = (
            jf.linear(part, h).reshape(5, -1, 4) for part in (p.attention.query, p.attention.key, p.attention.value)
        )
        x = x + jf.linear(p.attention.out, jf.attention(q, k, v, causal=True).reshape(5, 16))
        return x + jf.linear(p.ffn.down, jax.nn.relu(jf.linear(p.ffn.up, jf.layer_norm(p.ffn_norm, x))))

    def cost(fn):
        counts = compile_fully(jax.jit(fn).lower(make(jf.init_block, cfg), normal(5, 16), cfg)).cost_analysis()
        return counts["flops"], counts["bytes accessed"]

    cfg = CFG.replace(positions="none")
    assert cost(by_hand) == cost(jf.block) == cost(lambda *args: jf.trace(jf.block, *args))
    assert cost(by_hand) < cost(lambda *args: jf.trace(jf.block, *args, edit={"z": lambda z, _: z * z}))


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (jf.block, {"capture": ["attn"]}, "'attn'; the names are resid_pre, q, k"),
        (jf.block, {"edit": {"Q": print}}, "'Q'"),
        (jf.block, {"edit": {"q": lambda q, _: q[0]}}, "input's shape"),
        (jf.block, {"token_types": 0}, "token_types"),
        (jf.embed, {}, "block, stack, encode, transformer, encode_source, decode"),
    ],
)
def test_trace_refuses(fn, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jf.trace(fn, make(jf.init_block, CFG), normal(5, 16), CFG, **options)


def test_plot_labels_stay_text():
    import matplotlib

    pattern, tokens = np.random.default_rng(0).random((5, 4, 4)), ["$x^$", r"$\oops{$", "a\nb", "_%<"]
    figure = plot.attention(pattern, tokens, title="$5 or $6")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    assert all(f">{text}<" in svg.getvalue() for text in ["$x^$", r"$\oops{$", r"a\nb", "_%&lt;", "$5 or $6"])
    close(figure.axes[3].images[0].get_array().data, pattern[3])
    with pytest.raises(ValueError, match="4 labels"):
        plot.attention(pattern, tokens[:3])
    with pytest.raises(ValueError, match="one layer and one example"):
        plot.attention(pattern[None])


def test_plot_of_the_encoding():
    close(plot.positional_encoding(9, 6).axes[0].images[0].get_array().data, reference.sinusoids(range(9), 6))
