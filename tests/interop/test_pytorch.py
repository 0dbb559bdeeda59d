import jax
import numpy as np
import pytest
from helpers import SMALL, close, make, normal

import jaxformer as jf


@pytest.mark.torch
@pytest.mark.parametrize("backend", ["dense", "tiled"])
@pytest.mark.parametrize(
    ("layers", "options"),
    [(0, {}), (0, {"norm_first": True, "activation": "gelu", "bias": False}), (3, {"layer_norm_eps": 1e-3})],
)
def test_outputs_and_gradients_equal_pytorchs(layers, options, backend):
    import torch

    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **options)
    if layers:
        module = torch.nn.TransformerEncoder(module, layers, torch.nn.LayerNorm(32, 1e-3), enable_nested_tensor=False)
    for weight in module.eval().parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    params, cfg = jf.from_torch(module)
    assert cfg.dropout == cfg.attention_dropout == cfg.ffn_dropout == 0.1

    x, valid = normal(2, 9, 32), np.arange(9) < np.array([[9], [6]])
    cotangent, theirs = normal(2, 9, 32, seed=1) * valid[..., None], torch.tensor(x, requires_grad=True)
    expected = module(theirs, torch.tensor(~np.tri(9, dtype=bool)), torch.tensor(~valid))
    expected.backward(torch.tensor(cotangent))
    fn, cfg = jf.stack if layers else jf.block, cfg.replace(causal=True, backend=backend)
    y, pullback = jax.vjp(lambda p, x: fn(p, x, cfg, mask=jf.Mask(valid)), params, x)
    d_params, d_x = pullback(cotangent)
    close(y[valid], expected.detach().numpy()[valid])
    close(d_x, theirs.grad.numpy())
    for name, grad in jf.to_torch_state(d_params, cfg).items():
        close(grad, module.get_parameter(name).grad.numpy())

    state = {name: torch.from_numpy(value) for name, value in jf.to_torch_state(params, cfg).items()}
    torch.testing.assert_close(state, dict(module.state_dict()), rtol=0, atol=0)


@pytest.mark.torch
def test_activations_and_dtypes_are_read_or_refused():
    import torch

    def read(activation, **options):
        return jf.from_torch(torch.nn.TransformerEncoderLayer(8, 2, 8, activation=activation, **options))[1]

    assert [read(fn).activation for fn in (torch.nn.GELU("tanh"), torch.nn.functional.silu, torch.tanh)] == [
        "gelu_tanh",
        "silu",
        "tanh",
    ]
    assert read("relu", dtype=torch.bfloat16).param_dtype == "bfloat16"
    with pytest.raises(ValueError, match="activation"):
        read(torch.nn.LeakyReLU())
    with pytest.raises(TypeError, match="got MultiheadAttention"):
        jf.from_torch(torch.nn.MultiheadAttention(8, 2))

    class Doubled(torch.nn.TransformerDecoder):
        def forward(self, x, memory):
            return 2 * super().forward(x, memory)

    with pytest.raises(ValueError, match="Doubled overrides forward"):
        jf.from_torch(Doubled(torch.nn.TransformerDecoderLayer(8, 2, 8), 1))


def test_what_pytorchs_layer_cannot_express_is_refused():
    with pytest.raises(ValueError, match="num_kv_heads=2"):
        jf.to_torch_state(make(jf.init_block, SMALL), SMALL)
    with pytest.raises(ValueError, match=r"residual_scale=0\.5"):
        jf.to_torch_state(make(jf.init_block, SMALL), SMALL.replace(residual_scale=0.5))
