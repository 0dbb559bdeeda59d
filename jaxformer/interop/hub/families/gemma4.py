"""Gemma 4's text model: shared keys, per-layer embeddings, and in some sizes experts beside the FFN."""

from typing import Any

from jaxformer._core import parts
from jaxformer.inputs.config import Config
from jaxformer.interop.hub.families.gemma import GEMMA3
from jaxformer.interop.hub.families.llama import LLAMA, decoder_config
from jaxformer.interop.hub.family import Layer, Settings
from jaxformer.interop.hub.settings import FULL, SLIDING, by_layer, layer_types, require, rope_of_kind
from jaxformer.layers.norms import Norm
from jaxformer.layers.routing import Routing
from jaxformer.models.block import BlockParams
from jaxformer.models.gemma4 import PerLayerBlock, PerLayerEmbedding, SharingAttention
from jaxformer.models.transformer import TransformerParams

_ROPES: Settings = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}


def _kinds(s: Settings) -> list[str]:
    """The last layer is always a full one."""
    return [*layer_types(s, lambda index: (index + 1) % 6)[:-1], FULL]


def _first_reader(s: Settings) -> int:
    """From this layer on, each reads the keys and values of the last earlier layer of its kind."""
    return s["num_hidden_layers"] - s["num_kv_shared_layers"]


def _heads(s: Settings, index: int, kind: str) -> Settings:
    own = {}
    if "per_layer_config" in s:
        own = {int(number): fields for number, fields in (s["per_layer_config"] or {}).items()}.get(index, {})
    elif kind == FULL:
        own = {"head_dim": s["global_head_dim"]}
        if s["attention_k_eq_v"] and s["num_global_key_value_heads"] is not None:
            own["num_key_value_heads"] = s["num_global_key_value_heads"]
    if odd := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"per_layer_config with {', '.join(sorted(odd))} is not implemented")
    return {"head_dim": (s | own)["head_dim"], "num_kv_heads": (s | own)["num_key_value_heads"]}


def _dense_size(s: Settings, index: int) -> int:
    return s["intermediate_size"] * (2 if s["use_double_wide_mlp"] and index >= _first_reader(s) else 1)


def _config(s: Settings) -> Config:
    require(s, use_bidirectional_attention="vision", rope_scaling=None)  # "vision" leaves text causal.
    s, kinds = s | {"rope_parameters": s.get("rope_parameters") or _ROPES}, _kinds(s)
    if s["num_kv_shared_layers"] < 0 or set(kinds[: max(0, _first_reader(s))]) != set(kinds):
        raise ValueError(
            f"num_kv_shared_layers={s['num_kv_shared_layers']} leaves a layer with no shared keys and values to read"
        )
    if s["hidden_size_per_layer_input"] and s["vocab_size_per_layer_input"] < s["vocab_size"]:
        raise ValueError("a vocab_size_per_layer_input below vocab_size is not implemented")
    scales = {"embedding_scale": s["hidden_size"] ** 0.5, "attention_scale": 1.0}
    cfg = decoder_config(s, "hidden_activation", **scales, qk_norm=True, logit_cap=s["final_logit_softcapping"])
    if s["enable_moe_block"]:
        if not all(s.get(name) for name in ("num_experts", "top_k_experts", "moe_intermediate_size")):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        cfg = cfg.replace(num_experts=s["num_experts"], active_experts=s["top_k_experts"])
    layers = []
    for index, kind in enumerate(kinds):
        d_ff = s["moe_intermediate_size"] if s["enable_moe_block"] else _dense_size(s, index)
        rope = rope_of_kind(s, kind, _ROPES[kind]["rope_theta"], is_scaled=False)
        window = s["sliding_window"] if kind == SLIDING else None
        layers.append({"window": window, "d_ff": d_ff} | rope | _heads(s, index, kind))
    return by_layer(cfg, layers)


def _attention(usual: Any, layer: Layer) -> SharingAttention:
    kinds, first_reader = _kinds(layer.settings), _first_reader(layer.settings)
    kind, attention = kinds[layer.number], SharingAttention(usual.query, usual.out, query_norm=usual.query_norm)
    if layer.number >= first_reader:
        return attention.replace(share=kind)
    is_read = kind not in kinds[layer.number + 1 : first_reader] and kind in kinds[first_reader:]
    return attention.replace(
        key=usual.key,
        value=None if kind == FULL and layer.settings["attention_k_eq_v"] else usual.value,
        key_norm=usual.key_norm,
        value_norm=Norm(None),
        share=kind if is_read else None,
    )


def _with_dense_beside_experts(block: BlockParams, layer: Layer) -> BlockParams:
    modules, d = layer.modules, layer.cfg.d_model
    expert_scale = modules.tensor("router.per_expert_scale", layer.settings["num_experts"])
    experts = block.ffn.replace(
        routing=Routing(expert_scale=expert_scale, logit_scale=d**-0.5),
        router_norm=Norm(modules.tensor("router.scale", d)),
        routed_norm=modules.norm("pre_feedforward_layernorm_2", d),
        routed_post=modules.norm("post_feedforward_layernorm_2", d),
        shared=modules.gated_ffn("mlp", d, _dense_size(layer.settings, layer.number)),
        shared_norm=block.ffn_norm,
        shared_post=modules.norm("post_feedforward_layernorm_1", d),
    )
    return block.replace(ffn=experts, ffn_norm=None)


def _layer(block: BlockParams, layer: Layer) -> PerLayerBlock:
    modules, d, width = layer.modules, layer.cfg.d_model, layer.settings["hidden_size_per_layer_input"]
    block = block.replace(attention=_attention(block.attention, layer))
    if layer.cfg.num_experts:
        block = _with_dense_beside_experts(block, layer)
    whole = PerLayerBlock(block, modules.tensor("layer_scalar", 1))
    if not width:
        return whole
    return whole.replace(
        gate=modules.linear("per_layer_input_gate", d, width),
        out=modules.linear("per_layer_projection", width, d),
        post=modules.norm("post_per_layer_input_norm", d),
    )


def _embedding(usual: Any, model: Layer) -> Any:
    modules, width = model.modules, model.settings["hidden_size_per_layer_input"]
    if not width:
        return usual
    total = model.cfg.num_layers * width
    return PerLayerEmbedding(
        usual,
        layer_table=modules.tensor(
            "embed_tokens_per_layer.weight", model.settings["vocab_size_per_layer_input"], total
        ),
        projection=modules.linear("per_layer_model_projection", model.cfg.d_model, total),
        norm=modules.norm("per_layer_projection_norm", width),
    )


def _variant(s: Settings) -> dict[str, Any]:
    """Files may hold projections for the layers that read shared keys."""
    readers, names = range(_first_reader(s), s["num_hidden_layers"]), ("k_proj", "v_proj", "k_norm")
    return {"unused": tuple(f"layers.{index}.self_attn.{name}." for index in readers for name in names)}


def _amend(s: Settings, params: TransformerParams, cfg: Config) -> Settings:
    """Only the params say which layers read shared keys, and how many rows the table of per-layer inputs has."""
    attentions = parts.instances_in(params.stack, SharingAttention)
    fields: Settings = {"num_kv_shared_layers": sum(attention.key is None for attention in attentions)}
    if isinstance(params.embedding, PerLayerEmbedding):
        fields["vocab_size_per_layer_input"] = max(params.embedding.layer_table.shape[0], s["vocab_size"])
    if "per_layer_config" in s:
        fields["per_layer_config"] = {}
        for index in range(cfg.num_layers):
            layer = cfg.for_layer(index)
            heads = {"head_dim": layer.head_dim, "num_key_value_heads": layer.num_kv_heads}
            if own := {name: size for name, size in heads.items() if size != s[name]}:
                fields["per_layer_config"][str(index)] = own
    return fields


GEMMA4 = GEMMA3.replace(
    name="Gemma4",
    defaults=LLAMA.defaults | {
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072, "tie_word_embeddings": True, "pad_token_id": 0, "sliding_window": 512,
        "final_logit_softcapping": None, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
        "attention_k_eq_v": False, "global_head_dim": 512, "num_global_key_value_heads": None,
        "num_kv_shared_layers": 0, "use_double_wide_mlp": False, "enable_moe_block": False, "layer_types": None,
    },
    config=_config,
    names={
        **GEMMA3.names, "router": "router.proj", "all_gates_and_ups": "experts.gate_up_proj",
        "all_downs": "experts.down_proj",
    },
    layer=_layer,
    embedding=_embedding,
    heads={"ForCausalLM": LLAMA.heads["ForCausalLM"]},
    variant=_variant,
    amend=_amend,
    norm_offset=0.0,
    renormalize_experts=True,
    overflows_float16=False,
    reads_per_layer_config=True,
)  # fmt: skip
