import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import SMALL, close, compile_fully, make, mesh_of, normal, pieces, strict, token_ids
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxformer as jf
from jaxformer import training

CFG = SMALL.replace(num_experts=4, active_experts=2, d_ff=8, gated=True, activation="silu")


def every_expert(params, x, cfg):
    """The formula in plain JAX, at the cost of all the experts."""
    shares = jax.nn.softmax(x @ params.router.kernel)
    shares = jnp.where(shares >= jnp.sort(shares)[:, -cfg.active_experts, None], shares, 0)
    outputs = (jax.nn.silu(x @ params.gate) * (x @ params.up)) @ params.down
    return jnp.einsum("te,etd->td", shares / shares.sum(-1, keepdims=True), outputs)


@pytest.mark.parametrize(("tokens", "changes"), [(1, {}), (37, {"active_experts": 1, "gated": False}), (200, {})])
def test_no_token_is_dropped_even_if_all_choose_alike(tokens, changes):
    params = make(jf.init_feed_forward, cfg := CFG.replace(**changes))
    for x in (normal(tokens, 16), normal(1, 16) + 1e-3 * normal(tokens, 16)):
        close(jf.feed_forward(params, x, cfg), reference.feed_forward(params, x, cfg))


def test_derivatives_under_vmap():
    params, x = make(jf.init_feed_forward, CFG), normal(2, 40, 16)

    def derivatives(fn):
        gradient = jax.vmap(jax.grad(lambda params, x: jnp.sin(fn(params, x, CFG)).sum(), (0, 1)), (None, 0))
        return jax.jit(lambda *args: jax.jvp(gradient, args, args))(params, x)

    expected = derivatives(every_expert)
    with strict():
        close(derivatives(jf.feed_forward), expected, 1e-4)


@pytest.mark.slow
def test_bfloat16_gradients_are_summed_in_float32():
    params = make(jf.init_feed_forward, CFG.replace(param_dtype=jnp.bfloat16))
    x = np.tile(normal(4, 16), (4096, 1)).astype(jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda params, x: jf.feed_forward(params, x, CFG).astype(np.float32).sum()))
    close(gradient(params, x), gradient(*jax.tree.map(lambda x: x.astype(np.float32), (params, x))), 0.03)


@jax.jit
def balance(params, tokens, mask):
    def loss(params):
        _, seen = jf.trace(jf.encode, params, tokens, CFG, mask=mask, capture=("router_logits", "chosen_experts"))
        return training.balance_loss(seen["router_logits"], CFG, mask=mask, chosen=seen["chosen_experts"])

    return jax.value_and_grad(loss)(params)


@pytest.mark.slow
def test_padding_changes_neither_the_balance_loss_nor_its_gradient():
    params, tokens = make(jf.init_transformer, CFG), token_ids(16)
    close(balance(params, tokens, jf.Mask(np.arange(16) < 5)), balance(params, tokens[:5], None), 1e-4)


def test_the_balance_loss_of_a_worked_example():
    logits, cfg = np.log([[[0.4, 0.3, 0.2, 0.1], [0.5, 0.1, 0.3, 0.1]]]), CFG.replace(num_layers=1)
    highest, by_a_bias = np.array([[[0, 1], [0, 2]]]), np.array([[[3, 1], [3, 0]]])
    close(training.balance_loss(logits, cfg, chosen=highest), 4 * (0.45 / 2 + 0.2 / 4 + 0.25 / 4))
    close(training.balance_loss(logits, cfg, chosen=by_a_bias), 4 * (0.45 / 4 + 0.2 / 4 + 0.1 / 2))
    with pytest.raises(ValueError, match=r"needs chosen=.*chosen_experts"):
        training.balance_loss(logits, cfg)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "kind", "spec"),
    [
        (4, AxisType.Explicit, P(None, "model", "data", None)),
        (3, AxisType.Explicit, P(None, None, "data", "model")),
        (4, AxisType.Auto, P(None, "model", "data", None)),
    ],
)
def test_on_a_mesh(experts, kind, spec):
    cfg, tokens = CFG.replace(num_experts=experts, scan_layers=True), token_ids(4, 9)
    params, gradient = make(jf.init_transformer, cfg), jax.jit(jax.grad(lambda *args: training.model_loss(*args)[0]))
    on_one = compile_fully(gradient.lower(params, tokens, cfg))
    expected = on_one(params, tokens, cfg)
    with jax.set_mesh(mesh := mesh_of((2, 2), kind=kind)):
        specs = jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model")
        assert specs.stack.blocks.ffn.up == spec
        args = jax.device_put(params, specs), jax.device_put(tokens, P("data")), cfg
        if kind == AxisType.Auto:  # The compiler would otherwise choose the layout of the result.
            gradient = jax.jit(gradient, out_shardings=specs)
        on_four = compile_fully(gradient.lower(*args))
        found = on_four(*args)
    close(found, expected, 1e-4)
    assert pieces(args[0].stack.blocks.ffn.up) == pieces(found.stack.blocks.ffn.up) == 4
    assert on_four.cost_analysis()["flops"] < 0.5 * on_one.cost_analysis()["flops"]  # For each device.
    if kind == AxisType.Explicit:  # On Auto axes the compiler gathers them, as docs/training.md says.
        all_of_a_layers_experts = f"f32[{experts},16,8]"
        assert all_of_a_layers_experts in on_one.as_text() and all_of_a_layers_experts not in on_four.as_text()
