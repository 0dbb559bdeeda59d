"""Weights to and from PyTorch's Transformer encoders and decoders and their layers, without importing torch."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxformer._core import parts
from jaxformer.inputs.config import Config
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear
from jaxformer.layers.lora import LoRA
from jaxformer.layers.norms import Norm
from jaxformer.layers.quantized import Quantized
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.models.block import BlockParams
from jaxformer.models.stack import StackParams
from jaxformer.models.stacked_layers import read_layers, unstack_layers

_ACTIVATIONS = ("relu", "gelu", "silu", "tanh")


def from_torch(module: Any) -> tuple[BlockParams | StackParams, Config]:
    """Copy the weights and settings of a `torch.nn` Transformer layer, encoder or decoder.

    Run a layer with `block`, and an encoder or a decoder with `stack`. The calls differ from PyTorch's in three ways:

    - Inputs have the batch axis first, whatever the module's `batch_first`.
    - The config is not causal, because PyTorch takes its causal mask with each call. Use `cfg.replace(causal=True)` if
      you need one.
    - A decoder takes its `memory` as `context`.

    Args:
        module: A `TransformerEncoderLayer`, `TransformerDecoderLayer`, `TransformerEncoder` or `TransformerDecoder`.

    Returns:
        A pair `(params, cfg)`. The params are `BlockParams` for a layer, and `StackParams` for an encoder or a decoder.
        The config has the module's dropout rates and dtype, and `positions="none"`.

    Raises:
        TypeError: If `module` is none of those four classes.
        ValueError: If one `Config` cannot describe the module. Its layers must have the same settings, and nothing may
            override `forward` or a sublayer's method. The activation must be ReLU, GELU, SiLU or tanh. The norms must
            be all `LayerNorm` or all `RMSNorm`, with the same `eps`. Attention must not use `add_bias_kv`,
            `add_zero_attn`, `kdim` or `vdim`.
    """
    if _is(module, "TransformerEncoderLayer") or _is(module, "TransformerDecoderLayer"):
        return _read_layer(module)
    if not (_is(module, "TransformerEncoder") or _is(module, "TransformerDecoder")):
        raise TypeError(
            f"module must be a torch.nn.TransformerEncoderLayer, TransformerEncoder, TransformerDecoderLayer or "
            f"TransformerDecoder, got {type(module).__name__}"
        )
    _refuse_overrides(module, "forward")
    blocks, configs = zip(*map(_read_layer, module.layers), strict=True)
    if len(set(configs)) > 1:
        raise ValueError("the module's layers must all have the same settings, because they will share one Config")
    cfg = configs[0].replace(num_layers=len(blocks))
    if module.norm is not None and _norm_settings(module.norm) != (cfg.norm, cfg.norm_eps):
        raise ValueError(
            f"the module's final norm must have the same class and eps ({cfg.norm_eps}) as the norms in its layers, "
            f"got {module.norm}"
        )
    return StackParams(blocks, None if module.norm is None else _read_norm(module.norm)), cfg


def _is(module: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("torch.") for kind in type(module).__mro__)


def _refuse_overrides(module: Any, *methods: str) -> None:
    for method in methods:
        if not getattr(module, method).__module__.startswith("torch."):
            raise ValueError(f"{type(module).__name__} overrides {method}, so it may not compute a standard block")


def _array(tensor: Any) -> Any:
    if tensor is None:
        return None
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such dtype to go through.
        return jnp.array(tensor.float().numpy(), jnp.bfloat16)
    return jnp.array(tensor.numpy().copy())


def _read_linear(module: Any) -> Linear:
    return Linear(_array(module.weight).T, _array(module.bias))


def _read_norm(module: Any) -> Norm:
    return Norm(_array(module.weight), _array(getattr(module, "bias", None)))


def _norm_settings(module: Any) -> tuple[str, float]:
    if not (_is(module, "LayerNorm") or _is(module, "RMSNorm")) or module.eps is None:
        raise ValueError(f"norms must be LayerNorm, or RMSNorm with an eps; got {module}")
    return "layer" if _is(module, "LayerNorm") else "rms", module.eps


def _activation(fn: Any) -> str:
    known = (getattr(fn, "__module__", None) or "").startswith("torch")
    name = getattr(fn, "__name__", type(fn).__name__).lower()
    if not known or name not in _ACTIVATIONS:
        raise ValueError(f"activation must be PyTorch's relu, gelu, silu or tanh; got {fn}")
    return "gelu_tanh" if getattr(fn, "approximate", None) == "tanh" else name


def _read_attention(attention: Any) -> AttentionParams:
    if attention.bias_k is not None or attention.add_zero_attn or attention.in_proj_weight is None:
        raise ValueError("attention with add_bias_kv, add_zero_attn, kdim or vdim is not implemented")
    kernels, bias = jnp.split(_array(attention.in_proj_weight).T, 3, axis=1), _array(attention.in_proj_bias)
    query, key, value = map(Linear, kernels, [None] * 3 if bias is None else jnp.split(bias, 3))
    return AttentionParams(query, key, value, _read_linear(attention.out_proj))


def _read_layer(layer: Any) -> tuple[BlockParams, Config]:
    is_decoder, attention = _is(layer, "TransformerDecoderLayer"), layer.self_attn
    _refuse_overrides(layer, "forward", "_sa_block", "_ff_block", *["_mha_block"] * is_decoder)
    numbers = "123" if is_decoder else "12"
    norms = [getattr(layer, f"norm{number}") for number in numbers]
    if (
        len({(_norm_settings(norm), getattr(layer, f"dropout{n}").p) for n, norm in zip(numbers, norms, strict=True)})
        > 1
    ):
        raise ValueError(
            "the layer's norms (norm1, norm2 and any norm3) must have the same class and eps, and its dropouts "
            "(dropout1, dropout2 and any dropout3) must have the same rate"
        )
    ffn = FeedForwardParams(_read_linear(layer.linear1), _read_linear(layer.linear2))
    params = BlockParams(_read_attention(attention), _read_norm(norms[0]), ffn, _read_norm(norms[-1]))
    if is_decoder:
        cross = layer.multihead_attn
        if (cross.num_heads, cross.dropout) != (attention.num_heads, attention.dropout):
            raise ValueError("self_attn and multihead_attn must have the same num_heads and dropout")
        params = params.replace(cross_attention=_read_attention(cross), cross_attention_norm=_read_norm(norms[1]))
    query = params.attention.query
    norm, eps = _norm_settings(layer.norm1)
    return params, Config(
        d_model=attention.embed_dim,
        num_heads=attention.num_heads,
        d_ff=layer.linear1.out_features,
        norm_placement="pre" if layer.norm_first else "post",
        norm=norm,
        norm_eps=eps,
        activation=_activation(layer.activation),
        use_bias=query.bias is not None,
        cross_attention=is_decoder,
        positions="none",
        dropout=layer.dropout1.p,
        attention_dropout=attention.dropout,
        ffn_dropout=layer.dropout.p,
        param_dtype=query.kernel.dtype,
    )


def to_torch_state(params: BlockParams | StackParams, cfg: Config) -> dict[str, np.ndarray]:
    """Convert a block or a stack to the `state_dict` of the matching `torch.nn` module.

    Load the result with `module.load_state_dict({k: torch.from_numpy(v) for k, v in state.items()})`. It holds weights
    only. Build the module with the same sizes, activation and norm placement, and give it any causal or sliding-window
    mask when you call it.

    Args:
        params: `BlockParams` for a `TransformerEncoderLayer`, or `StackParams` for a `TransformerEncoder`. Params with
            cross-attention fit a `TransformerDecoderLayer` or a `TransformerDecoder`.
        cfg: The `Config` that goes with `params`.

    Returns:
        A dict from PyTorch's parameter names to NumPy arrays. Weights in bfloat16 are converted to float32.

    Raises:
        ValueError: If the model uses something that PyTorch's modules lack, such as grouped-query attention, RoPE,
            ALiBi, RMSNorm, QK-norm, a gated FFN or experts.
        TypeError: If `params` are of another class, or hold a custom part such as a `LoRA`.
    """
    unsupported = {
        "num_kv_heads": cfg.kv_heads != cfg.num_heads,
        "head_dim": cfg.head_size * cfg.num_heads != cfg.d_model,
        "positions": cfg.positions in ("rope", "alibi"),
        "norm": cfg.norm != "layer",
        "gated": cfg.gated,
        "norm_placement": cfg.norm_placement == "parallel",
        "layer_pattern": cfg.layer_pattern is not None,
        "qk_norm": cfg.qk_norm,
        "attention_scale": cfg.attention_scale is not None,
        "score_cap": cfg.score_cap is not None,
        "residual_scale": cfg.residual_scale is not None,
    }
    if names := [f"{name}={getattr(cfg, name)!r}" for name, found in unsupported.items() if found]:
        raise ValueError(f"torch.nn.TransformerEncoderLayer cannot express {', '.join(names)}")
    if isinstance(params, BlockParams):
        state = _layer_state(params)
    elif isinstance(params, StackParams):
        read_layers(params.blocks, cfg)
        if params.score is not None:
            raise ValueError("params.score must be None, because PyTorch's modules have no learned attention bias")
        blocks = unstack_layers(params.blocks) if cfg.scan_layers else params.blocks
        state = {f"layers.{i}.{name}": x for i, block in enumerate(blocks) for name, x in _layer_state(block).items()}
        if params.final_norm is not None:
            state |= {"norm.weight": params.final_norm.scale, "norm.bias": params.final_norm.bias}
    else:
        raise TypeError(f"params must be BlockParams or StackParams, got {type(params).__name__}")
    return {
        name: np.array(x, np.float32 if x.dtype == jnp.bfloat16 else x.dtype, order="C")
        for name, x in state.items()
        if x is not None
    }


def _layer_state(params: BlockParams) -> dict[str, Array | None]:
    if (
        not isinstance(params, BlockParams)
        or parts.users_parts(params)
        or parts.instances_in(params, LoRA | Quantized | RelativeBias)
    ):
        raise TypeError(
            "PyTorch's layer has no slot for a custom layer, a score function, a LoRA or quantized weights. "
            "For the last two, call merge_lora and dequantize first"
        )
    ffn, posts = params.ffn, (params.attention_post, params.ffn_post)
    if (
        not isinstance(params.attention, AttentionParams)
        or not isinstance(ffn, FeedForwardParams)
        or posts != (None, None)
    ):
        raise ValueError(
            "to fit PyTorch's layer, attention must be an AttentionParams, ffn must be a FeedForwardParams, and "
            "attention_post and ffn_post must be None"
        )
    attentions, norms = {"self_attn": params.attention}, [params.attention_norm, params.ffn_norm]
    if params.cross_attention is not None:
        attentions["multihead_attn"] = params.cross_attention
        norms.insert(1, params.cross_attention_norm)
    extras: list[Any] = [ffn.gate]
    for attention in attentions.values():
        extras += [attention.query_norm, attention.key_norm, attention.gate, attention.sinks]
    if not all(isinstance(norm, Norm) for norm in norms) or any(x is not None for x in extras):
        raise ValueError(
            "to fit PyTorch's layer, each sublayer must have a Norm, and the block must have no gates, attention sinks "
            "or QK-norm"
        )

    state, linears = dict[str, Array | None](), {"linear1": ffn.up, "linear2": ffn.down}
    for name, attention in attentions.items():
        projections = (attention.query, attention.key, attention.value)
        biases = [jnp.zeros_like(part.kernel[0]) if part.bias is None else part.bias for part in projections]
        state[f"{name}.in_proj_weight"] = jnp.concatenate([part.kernel.T for part in projections])
        state[f"{name}.in_proj_bias"] = None if all(x.bias is None for x in projections) else jnp.concatenate(biases)
        linears[f"{name}.out_proj"] = attention.out
    for name, part in linears.items():
        state |= {f"{name}.weight": part.kernel.T, f"{name}.bias": part.bias}
    for number, norm in enumerate(norms, 1):
        state |= {f"norm{number}.weight": norm.scale, f"norm{number}.bias": norm.bias}
    return state
