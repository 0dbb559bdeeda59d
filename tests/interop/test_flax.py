import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import reference
from flax import nnx
from flax.training.train_state import TrainState
from helpers import SMALL, close, make, normal, slow, token_ids

import jaxformer as jf
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx

X, TOKENS = normal(8, 5, 16), token_ids(8, 5)
modules = pytest.mark.parametrize(
    ("name", "scan"), [("Block", False), slow("Stack", False), slow("Stack", True), slow("Transformer", False)]
)


def target(name):
    return (TOKENS, TOKENS[..., None] / 13) if name == "Transformer" else (X, X[..., :1])


@pytest.mark.parametrize("name", ["Block", "Stack", "Transformer"])
def test_plain_params_go_in_and_come_out(name):
    cfg = SMALL.replace(num_layers=11 if name == "Stack" else 1, tie_embeddings=True, use_bias=False)
    params, x = make(getattr(jf, f"init_{name.lower()}"), cfg), target(name)[0][0]
    if name == "Block":
        params = params.replace(attention_norm=None, ffn_norm=jf.Norm(None, None))
    expected = getattr(reference, name.lower())(params, x, cfg)

    module = nnx.merge(*nnx.split(getattr(jf_nnx, name)(cfg, params=params)))
    close(module(x), expected)
    chex.assert_trees_all_equal(module.to_params(), params)

    module = getattr(jf_linen, name)(cfg)
    variables = jax.tree.map(np.asarray, module.from_params(params))
    close(module.apply(variables, x), expected)
    chex.assert_trees_all_equal(module.to_params(variables), params)


@pytest.mark.slow
@modules
def test_nnx_nested_and_trained(name, scan):
    cfg, (x, y) = SMALL.replace(dropout=0.1, scan_layers=scan), target(name)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.body = getattr(jf_nnx, name)(cfg, rngs=rngs)
            self.head = nnx.Linear(13 if name == "Transformer" else 16, 1, rngs=rngs)

        def __call__(self, x):
            return self.head(self.body(x, mask=jf.Mask(np.ones(5, bool))))

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    model = Model(nnx.Rngs(0))
    before, optimizer = model.body.to_params(), nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 3
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(model.body.to_params()), strict=True):
        assert old.ndim < 2 + scan or not np.array_equal(old, new)
    assert not np.allclose(model(x), model(x))
    assert np.array_equal(*(nnx.view(model, deterministic=True)(x) for _ in range(2)))
    assert "dropout is off" in nnx.view_info(model)
    model.eval()
    close(model.body(x), getattr(jf, name.lower())(model.body.to_params(), x, cfg))
    model.train()
    assert not np.allclose(model(x), model(x))


@modules
def test_linen_nested_and_trained(name, scan):
    cfg, (x, y), kind = SMALL.replace(dropout=0.1, scan_layers=scan), target(name), getattr(jf_linen, name)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(1)(kind(cfg, name="body")(x, deterministic=not train))

    @jax.jit
    def step(state):
        rngs = {"dropout": jax.random.key(state.step)}
        loss, grads = jax.value_and_grad(
            lambda p: ((state.apply_fn({"params": p}, x, True, rngs=rngs) - y) ** 2).mean()
        )(state.params)
        return state.apply_gradients(grads=grads), loss

    state = TrainState.create(
        apply_fn=Model().apply, params=Model().init(jax.random.key(0), x, False)["params"], tx=optax.adam(1e-2)
    )
    first = step(state)[1]
    for _ in range(40):
        state, loss = step(state)
    assert loss < first / 3
    variables = {"params": state.params["body"]}
    quiet = kind(cfg, deterministic=True).apply(variables, x)
    close(quiet, getattr(jf, name.lower())(kind.to_params(state.params["body"]), x, cfg))
    assert not np.allclose(
        kind(cfg).apply(variables, x, deterministic=False, rngs={"dropout": jax.random.key(0)}), quiet
    )
    with pytest.raises(ValueError, match="deterministic"):
        kind(cfg).apply(variables, x)


def test_edits_to_a_module_count_and_misnamed_parts_are_refused():
    params, module = make(jf.init_block, SMALL), jf_nnx.Block(SMALL, rngs=nnx.Rngs(0))
    module.ffn_norm = None
    assert module.to_params().ffn_norm is None
    variables = jf_linen.Block.from_params(params)
    variables["params"]["attn_norm"] = variables["params"].pop("attention_norm")
    with pytest.raises(ValueError, match="no part named attn_norm"):
        jf_linen.Block(SMALL).apply(variables, X)


def test_linen_layers_get_their_own_weights_under_its_transforms():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jf_linen.Block(SMALL, name="b")(nn.remat(jf_linen.Block)(SMALL, name="a")(x))

    variables = Model().init(jax.random.key(0), X)
    a, b = (jf_linen.Block.to_params(variables["params"][name]) for name in "ab")
    assert not np.allclose(a.ffn.up.kernel, b.ffn.up.kernel)
    close(Model().apply(variables, X)[0], reference.block(b, reference.block(a, X[0], SMALL), SMALL))
