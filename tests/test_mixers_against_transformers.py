"""Mixers that are built on the site's general methods, against Transformers' modules with the same random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, example, make, normal, run_jitted

import jaxformer as jf

pytestmark = pytest.mark.torch

CFG = jf.Config(d_model=24, num_heads=3, causal=True, positions="none", norm_placement="pre", use_bias=False)


def randomised(module):
    """Draws every weight of a PyTorch module anew, and returns them by name."""
    import torch

    weights = {}
    for seed, (name, weight) in enumerate(module.named_parameters()):
        is_matrix = weight.ndim > 1 and name.endswith("weight")
        weights[name] = normal(*weight.shape, seed=seed) * (weight.shape[-1] ** -0.5 if is_matrix else 1)
    module.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    return weights


def theirs_both_ways(function, inputs, cotangents):
    """The outputs of a PyTorch function, and the gradients of its inputs."""
    import torch

    inputs = [torch.tensor(x, requires_grad=True) for x in inputs]
    outputs = function(*inputs)
    gradients = torch.autograd.grad(outputs, inputs, [torch.tensor(x) for x in cotangents])
    return [x.detach().numpy() for x in outputs], [x.numpy() for x in gradients]


def ours_both_ways(function, inputs, cotangents):
    def both_ways(inputs, cotangents):
        outputs, pull_back = jax.vjp(function, *inputs)
        return list(outputs), list(pull_back(tuple(cotangents)))

    return run_jitted(both_ways, inputs, cotangents)


def stack_of(mixer, cfg):
    """A stack that computes x + mixer(x)."""
    stack = make(jf.init_stack, cfg)
    block = stack.blocks[0].replace(attention=mixer, attention_norm=None, ffn=None, ffn_norm=None)
    return stack.replace(blocks=(block,), final_norm=None)


def mixed(mixer, x, cfg):
    return jf.stack(stack_of(mixer, cfg), x, cfg) - x


def linear(weight, bias=None):
    return jf.Linear(weight.T, bias)


class TestKimiDeltaAttention:
    CFG = CFG.replace(norm="rms", norm_eps=1e-5)
    X, COTANGENT = normal(2, 150, 24), normal(2, 150, 24, seed=1)

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls):
        """Our mixer, and the output and the input's gradient of theirs."""
        from transformers import KimiLinearConfig
        from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

        config = KimiLinearConfig(hidden_size=24, num_attention_heads=3, linear_num_heads=3, linear_head_dim=16)
        module = KimiLinearDeltaAttention(config, layer_idx=0)
        module.o_norm.activation = "silu"  # Theirs is a sigmoid.
        w = randomised(module)
        module.forget_gate.dt_bias.data -= 3  # So that some channels remember across chunks.
        query_conv, key_conv, value_conv = (jf.Convolution(x.T) for x in np.split(w["conv1d.weight"][:, 0], 3))
        mixer = jf.GatedDelta(
            query=linear(w["q_proj.weight"]),
            key=linear(w["k_proj.weight"]),
            value=linear(w["v_proj.weight"]),
            query_conv=query_conv,
            key_conv=key_conv,
            value_conv=value_conv,
            beta=linear(w["b_proj.weight"]),
            step=linear(w["forget_gate.f_b_proj.weight"] @ w["forget_gate.f_a_proj.weight"]),
            log_rate=w["forget_gate.A_log"].ravel(),
            step_bias=w["forget_gate.dt_bias"] - 3,
            norm=jf.Norm(w["o_norm.weight"], None),
            gate=linear(w["g_b_proj.weight"] @ w["g_a_proj.weight"]),
            out=linear(w["o_proj.weight"]),
            channel_decay=True,
        )
        return mixer, theirs_both_ways(lambda x: [module(x)], [cls.X], [cls.COTANGENT])

    def test_the_output_and_the_gradient(self, pair):
        mixer, expected = pair
        close(ours_both_ways(lambda x: (mixed(mixer, x, self.CFG),), [self.X], [self.COTANGENT]), expected)

    def test_decoded_in_pieces(self, pair):
        mixer, ((expected,), _) = pair
        stack, outputs = stack_of(mixer, self.CFG), []
        cache = jf.init_cache(self.CFG, 2, 150, params=stack)
        for piece in np.split(self.X, [74, 75, 76], axis=1):
            y, cache = jf.decode_stack(stack, piece, self.CFG, cache)
            outputs.append(np.asarray(y) - piece)
        close(np.concatenate(outputs, axis=1), expected)

    def test_the_kernel_with_heads_of_128_and_all_gradients(self):
        from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

        def theirs(q, k, v, log_decay, beta, state):
            return chunk_kimi_delta_attention(q, k, v, log_decay, beta, initial_state=state, output_final_state=True)

        def ours(q, k, v, log_decay, beta, state):
            return jf.linear_attention(q * 128**-0.5, k, v, log_decay=log_decay, beta=beta, state=state)

        q, k, v, rates, d_out = (normal(1, 150, 2, 128, seed=seed) for seed in range(5))
        state, d_state = normal(2, 1, 2, 128, 128)
        k, log_decay = k / np.linalg.norm(k, axis=-1, keepdims=True), -np.exp(rates + 1.5 * normal(2, 128) - 4)
        arguments = [q, k, v, log_decay, 1 / (1 + np.exp(normal(1, 150, 2))), state], [d_out, d_state]
        close(ours_both_ways(ours, *arguments), theirs_both_ways(theirs, *arguments))


def test_the_sparse_example_chooses_the_keys_that_deepseeks_indexer_does():
    """Zero queries attend evenly, and each value is its token's position, one-hot. So the output shows the choice.

    The indexer has many heads, so that no scores tie at zero. PyTorch breaks ties in no fixed order.
    """
    import torch
    from transformers import DeepseekV32Config
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Indexer, DeepseekV32RotaryEmbedding

    length, top_k = 80, 8
    sizes = {"index_n_heads": 32, "index_head_dim": 16, "qk_rope_head_dim": 16, "index_topk": top_k}
    config = DeepseekV32Config(hidden_size=length, q_lora_rank=length, num_attention_heads=1, **sizes)
    indexer = DeepseekV32Indexer(config, layer_idx=0)
    w, x = randomised(indexer), np.linalg.qr(normal(length, length))[0] * length**0.5
    h, counts = torch.tensor(x)[None], torch.arange(length + 1)[None]
    indices = indexer(h, h, DeepseekV32RotaryEmbedding(config)(h, counts[:, :-1]), counts)[0].numpy()
    expected = (indices[..., None] == np.arange(length)).any(axis=1)
    assert expected.sum(axis=1).tolist() == [min(t + 1, top_k) for t in range(length)]

    cfg = CFG.replace(d_model=length, num_heads=1, positions="rope", norm_eps=1e-6)
    zero, identity = linear(np.zeros_like(x)), linear(np.eye(length, dtype=np.float32))
    mixer = example("sparse_attention").SparseAttention(
        make(jf.init_attention, cfg).replace(query=zero, value=linear(x / length), out=identity),
        index_query=linear(w["wq_b.weight"]),
        index_key=linear(w["wk.weight"]),
        index_norm=jf.Norm(w["k_norm.weight"], w["k_norm.bias"]),
        index_weights=linear(w["weights_proj.weight"]),
        top_k=top_k,
    )
    close(mixed(mixer, x, cfg), expected / expected.sum(axis=1, keepdims=True))


def test_the_rg_lru_example_is_recurrent_gemmas():
    """Unlike the paper, Transformers leaves √(1 − a²) out at position 0. So its positions start from 1 here."""
    import torch
    from transformers import RecurrentGemmaConfig
    from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRglru

    module = RecurrentGemmaRglru(RecurrentGemmaConfig(hidden_size=24, lru_width=24, num_attention_heads=3))
    w = randomised(module)
    module.recurrent_param.data -= 3  # For long memories.

    def gate(name):
        return jf.Linear(jax.scipy.linalg.block_diag(*w[f"{name}_weight"]), w[f"{name}_bias"].ravel())

    unit = example("rg_lru").RGLRU(gate("recurrent_gate"), gate("input_gate"), jnp.asarray(3 - w["recurrent_param"]))
    arguments = [normal(2, 100, 24)], [normal(2, 100, 24, seed=1)]
    expected = theirs_both_ways(lambda x: [module(x, torch.arange(1, 101).expand(2, -1))], *arguments)
    close(ours_both_ways(lambda x: (mixed(unit, x, CFG),), *arguments), expected)
