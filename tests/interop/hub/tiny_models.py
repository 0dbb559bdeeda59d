"""Tiny random models made by Transformers, and inputs for them."""

import json

import jax
import numpy as np
from helpers import close, normal

import jaxformer as jf
from jaxformer._core import parts

BODY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = BODY | {"vocab_size": 50, "max_position_embeddings": 40, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
BERT = TEXT | {"intermediate_size": 48, "layer_norm_eps": 1e-3}
LLAMA = TEXT | {"intermediate_size": 48, "num_key_value_heads": 2, "rms_norm_eps": 1e-3}
GEMMA = LLAMA | {"head_dim": 6, "sliding_window": 4, "query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0}
MODERN = TEXT | {"intermediate_size": 48, "local_attention": 4, "num_hidden_layers": 3, "global_attn_every_n_layers": 2}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 4}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "decoder_start_token_id": 0}
SIDES = {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24}
SIDES |= {"decoder_ffn_dim": 40, "encoder_attention_heads": 2, "decoder_attention_heads": 4, "pad_token_id": 1}
SIDES |= {"decoder_start_token_id": 2, "bos_token_id": 0, "eos_token_id": 2}
BART = SIDES | {"max_position_embeddings": 40, "scale_embedding": True}
IMAGE = BODY | {"image_size": 16, "patch_size": 4, "num_channels": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 40, "beta_fast": 4}
TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
PARTIAL = {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}
AUDIO = {"num_mel_bins": 5, "max_source_positions": 6, "max_target_positions": 30}

# fmt: off
# The families with mixers other than plain attention, or with richer experts. Sizes that could be confused differ.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
DEEP = LLAMA | {"num_hidden_layers": 4, "hidden_act": "gelu", "attention_bias": True}
DELTA = DEEP | {
    "head_dim": 12, "rope_parameters": PARTIAL, "layer_types": [LINEAR, FULL] * 2, "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7,
}
SHARED = {
    "num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 14,
}
GROUPED = DEEP | {
    "n_routed_experts": 15, "n_group": 5, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 20, "n_shared_experts": 2, "first_k_dense_replace": 2, "norm_topk_prob": False,
}
LATENT = GROUPED | {
    "num_key_value_heads": 4, "kv_lora_rank": 11, "q_lora_rank": 13, "qk_rope_head_dim": 6, "qk_nope_head_dim": 12,
    "v_head_dim": 7, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
}
MAMBA = DEEP | {
    "layer_types": [LINEAR, FULL] * 2, "mamba_expand": 3, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 5,
    "mamba_d_conv": 3, "mamba_chunk_size": 8, "shared_intermediate_size": 14, "embedding_multiplier": 1.5,
    "logits_scaling": 0.8, "residual_multiplier": 0.6, "attention_multiplier": 0.4,
}
GEMMA4 = LLAMA | {
    "num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "sliding_window": 5, "head_dim": 6,
    "global_head_dim": 12, "final_logit_softcapping": 2.0, "hidden_activation": "silu", "attention_bias": True,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 30.0, "factor": 1.5},
        SLIDING: {"rope_type": "default", "rope_theta": 20.0},
    },
}
PER_LAYER = {"hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 53, "num_kv_shared_layers": 3}
GPT_OSS = LLAMA | {
    "num_hidden_layers": 4, "head_dim": 6, "sliding_window": 5, "num_local_experts": 7, "num_experts_per_tok": 3,
    "swiglu_alpha": 1.3, "swiglu_limit": 0.6, "rope_parameters": YARN | {"truncate": False}, "intermediate_size": 64,
}
TODAYS = [
    ("Qwen3_5ForCausalLM", DELTA | {"tie_word_embeddings": True}),
    ("Qwen3_5MoeForCausalLM", DELTA | SHARED),
    ("Qwen3NextForCausalLM", DELTA | SHARED | {"norm_topk_prob": False, "mlp_only_layers": [0, 2]}),
    ("Lfm2ForCausalLM", TEXT | {
        "num_hidden_layers": 4, "num_key_value_heads": 2, "full_attn_idxs": [1, 3], "conv_L_cache": 5, "norm_eps": 1e-3,
        "conv_bias": True, "intermediate_size": 48, "block_multiple_of": 7, "block_ffn_dim_multiplier": 1.2,
    }),
    ("GraniteMoeHybridForCausalLM", MAMBA | {
        "num_local_experts": 7, "num_experts_per_tok": 3, "mamba_proj_bias": True, "mamba_conv_bias": False,
        "position_embedding_type": "rope", "time_step_limit": [0.9, 1.6],
    }),
    ("GraniteMoeHybridForCausalLM", MAMBA | {"num_local_experts": 0, "position_embedding_type": "nope"}),
    ("DeepseekV3ForCausalLM", LATENT),
    ("DeepseekV3ForCausalLM", LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": True}),
    ("Glm4MoeForCausalLM", GROUPED | {"head_dim": 16, "use_qk_norm": True, "partial_rotary_factor": 0.75}),
    ("GptOssForCausalLM", GPT_OSS),
    ("Gemma4ForCausalLM", GEMMA4 | PER_LAYER | {"use_double_wide_mlp": True}),
    ("Gemma4ForCausalLM", GEMMA4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 20,
        "tie_word_embeddings": False,
    }),
    ("Olmo3ForCausalLM", DEEP | {
        "layer_types": [SLIDING, FULL] * 2, "sliding_window": 5, "rope_parameters": TWO_ROPES,
    }),
]
# fmt: on


def least_settings(kind):
    """The defaults of GLM's class give heads of 42, half of which RoPE cannot turn in pairs. Its files say 128."""
    return {"model_type": kind} | ({"head_dim": 128} if kind == "glm4_moe" else {})


def tiny(name, settings, folder, **saving):
    """Saves a model of the class `name` with every weight random, so that a lost bias or scale shows."""
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**json.loads(json.dumps(settings)), attn_implementation="eager")).eval()
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and not ("Marian" in kind.__name__ and "embed_positions" in name):
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving)
    return model


def write_config(folder, model, settings):
    """Leaves just `settings` in config.json, as a person would write them. Transformers adds what it derives."""
    config = {"model_type": model.config.model_type, "architectures": [type(model).__name__]} | settings
    (folder / "config.json").write_text(json.dumps(config))


def has_task(name):
    return "Classification" in name or "Question" in name


class Inputs:
    """A padded batch, in our words and in theirs."""

    def __init__(self, params, cfg, pad=1):
        import torch

        tokens, lengths = np.random.default_rng(0).integers(5, 50, (2, 2, 12)), np.array([[12], [7]])
        mixers = parts.instances_in(params, jf.ShortConv | jf.Mamba2)
        if any(mixer.value.bias is not None for mixer in mixers):  # In Transformers, padding's bias leaks into these.
            lengths[1] = 12
        on_the_left = cfg.causal and not cfg.encoder
        self.valid = np.arange(12) >= 12 - lengths if on_the_left else np.arange(12) < lengths
        self.x, self.source = np.where(self.valid, tokens[0], pad), None
        self.ours, theirs = {"mask": jf.Mask(self.valid)}, {"input_ids": self.x, "attention_mask": self.valid * 1}
        if isinstance(params.embedding, jf.Patches):  # 3 × 6 patches, for a grid of 4 × 4.
            self.x, self.valid, self.ours = normal(2, 12, 24, 2), np.ones((2, 19), bool), {}
            theirs = {"pixel_values": self.x.transpose(0, 3, 1, 2)}
        elif cfg.encoder:
            self.source, self.source_mask, self.x = self.x, self.ours.pop("mask"), tokens[1, :, :9]
            if isinstance(params.encoder.embedding, jf.Frames):
                self.source, self.source_mask = normal(2, 12, 5), None
                theirs = {"input_features": self.source.transpose(0, 2, 1)}
            self.valid, theirs = np.ones((2, 9), bool), theirs | {"decoder_input_ids": self.x}
        elif getattr(params.embedding, "token_types", None) is not None:
            self.ours["token_types"] = theirs["token_type_ids"] = tokens[1] % 2
        elif on_the_left:
            theirs["position_ids"] = np.maximum(self.valid.cumsum(1) - 1, 0)
        self.theirs = {name: torch.tensor(x) for name, x in theirs.items()}

    def context(self, params, cfg):
        if self.source is None:
            return {}
        context = jf.encode_source(params, self.source, cfg, mask=self.source_mask)
        return {"context": context, "context_mask": self.source_mask}

    def real(self, out):
        return out[self.valid] if out.ndim == 3 else out

    def our_output(self, params, cfg):
        run = jf.encode if params.head is None else jf.transformer
        return self.real(run(params, self.x, cfg, **self.ours, **self.context(params, cfg)))

    def agree(self, params, cfg, model):
        with jax.disable_jit():  # Operation by operation, since all the models then share their compiled programs.
            ours = self.our_output(params, cfg)
        close(ours, self.their_output(model).detach().numpy(), 1e-4)

    def their_output(self, model):
        import torch

        name, more = type(model).__name__, {}
        if name.startswith("ViT"):
            more = {"interpolate_pos_encoding": True}
        if name.startswith("Bert") and model.config.is_decoder:  # RoBERTa skips left padding by itself.
            more = {"position_ids": torch.tensor(np.maximum(self.valid.cumsum(1) - 1, 0))}
        out = model(**self.theirs, **more)
        if "start_logits" in out:
            return self.real(torch.stack([out.start_logits, out.end_logits], -1))
        return self.real(out.logits if "logits" in out else out[0])
