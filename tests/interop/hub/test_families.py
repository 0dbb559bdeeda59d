"""A tiny random model of each family against Transformers, with settings off their defaults."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, normal

import jaxformer as jf
from jaxformer.interop.hub.families import FAMILIES, recognise

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error:.*left out")]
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
TINY = [
    ("BertForMaskedLM", BERT | {"tie_word_embeddings": False, "hidden_act": "relu"}),
    ("BertForSequenceClassification", BERT | {"num_labels": 3}),
    ("RobertaForMaskedLM", BERT | {"hidden_act": "relu"}),
    ("XLMRobertaModel", BERT),
    ("CamembertForTokenClassification", BERT | {"num_labels": 5}),
    ("DistilBertForMaskedLM", TEXT | {"hidden_dim": 48, "activation": "relu"}),
    ("MPNetForSequenceClassification", BERT),
    ("ModernBertForMaskedLM", MODERN | {"norm_bias": True, "classifier_activation": "silu"}),
    ("ModernBertForSequenceClassification", MODERN | {"classifier_pooling": "mean", "mlp_bias": True}),
    ("GPT2LMHeadModel", TEXT | {"n_inner": 40, "tie_word_embeddings": False}),
    ("GPTNeoXForCausalLM", BERT | {"rope_parameters": PARTIAL}),
    ("GPTNeoXForQuestionAnswering", BERT | {"use_parallel_residual": False, "attention_bias": False}),
    ("OPTForCausalLM", TEXT | {"ffn_dim": 48}),
    ("OPTForSequenceClassification", TEXT | {"ffn_dim": 48, "do_layer_norm_before": False, "enable_bias": False}),
    ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    ("LlamaForCausalLM", LLAMA | dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], True)),
    ("LlamaModel", LLAMA),
    ("Phi3ForCausalLM", LLAMA | {"sliding_window": 5, "rope_parameters": PARTIAL}),
    ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
    ("MixtralForCausalLM", LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    ("Olmo2ForCausalLM", LLAMA),
    ("SmolLM3ForCausalLM", LLAMA | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4}),
    ("Qwen2ForCausalLM", LLAMA | {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    ("Qwen3ForCausalLM", LLAMA | {"head_dim": 16, "rope_parameters": YARN}),
    ("Qwen3MoeForCausalLM", LLAMA | EXPERTS),
    ("GemmaForCausalLM", LLAMA | {"head_dim": 6}),
    ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 1.5}),
    ("Gemma3ForCausalLM", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": TWO_ROPES}),
    ("T5ForConditionalGeneration", T5),
    ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("T5EncoderModel", T5),
    ("BartForConditionalGeneration", BART),
    ("MarianMTModel", BART | {"activation_function": "swish"}),
    ("MarianMTModel", BART | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 55}),
    ("WhisperForConditionalGeneration", SIDES | AUDIO),
    ("ViTForImageClassification", IMAGE | {"intermediate_size": 48, "qkv_bias": False, "num_labels": 3}),
    ("Dinov2ForImageClassification", IMAGE | {"mlp_ratio": 2}),
    ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}),
]  # fmt: skip


def tiny(name, settings, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**json.loads(json.dumps(settings)), attn_implementation="eager")).eval()
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and not ("Marian" in kind.__name__ and "embed_positions" in name):
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="30KB")
    return model


class Inputs:
    """A padded batch, in our words and in theirs."""

    def __init__(self, params, cfg):
        import torch

        tokens, lengths = np.random.default_rng(0).integers(5, 50, (2, 2, 12)), np.array([[12], [7]])
        on_the_left = cfg.causal and not cfg.encoder
        self.valid = np.arange(12) >= 12 - lengths if on_the_left else np.arange(12) < lengths
        self.x, self.source = np.where(self.valid, tokens[0], 1), None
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
        elif on_the_left:
            theirs["position_ids"] = np.maximum(self.valid.cumsum(1) - 1, 0)
        elif params.embedding.token_types is not None:
            self.ours["token_types"] = theirs["token_type_ids"] = tokens[1] % 2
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

    def their_output(self, model):
        import torch

        out = model(**self.theirs, **({"interpolate_pos_encoding": True} if "ViT" in type(model).__name__ else {}))
        return self.real(torch.stack([out.start_logits, out.end_logits], -1) if "start_logits" in out else out[0])


@pytest.mark.parametrize(("name", "settings"), TINY, ids=[name for name, _ in TINY])
def test_outputs_gradients_decoding_and_the_way_back(tmp_path, name, settings):
    import torch

    model = tiny(name, settings, tmp_path / "in")
    params, cfg = jf.from_pretrained(tmp_path / "in", task_head="Classification" in name or "Question" in name)
    inputs = Inputs(params, cfg)
    expected = inputs.their_output(model)
    cotangent = normal(*expected.shape)

    @jax.jit
    def output_and_step(params):
        out, pull_back = jax.vjp(lambda params: inputs.our_output(params, cfg), params)
        return out, jax.tree.map(jnp.add, params, pull_back(cotangent)[0])

    out, stepped = output_and_step(params)
    close(out, expected.detach().numpy(), 1e-4)

    def there_and_back(params, folder):
        jf.save_pretrained(tmp_path / folder, params, cfg, like=tmp_path / "in")
        back, report = type(model).from_pretrained(
            tmp_path / folder, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(report.values()) and back.config.architectures == [name]
        return back

    close(inputs.their_output(there_and_back(params, "same")).detach().numpy(), expected.detach().numpy(), 1e-6)
    expected.backward(torch.tensor(cotangent))
    moved = there_and_back(stepped, "stepped").state_dict()
    gradients = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    floor = 1e-2 * max(weight.grad.abs().max() for weight in gradients.values())  # A key bias's is only rounding.
    for tensor, weight in gradients.items():
        assert (moved[tensor] - weight - weight.grad).abs().max() <= 1e-4 * max(weight.grad.abs().max(), floor), tensor

    if cfg.causal and isinstance(params.head, jf.HeadParams):
        new = jf.generate(params, inputs.x, cfg, max_new_tokens=6, **inputs.ours, **inputs.context(params, cfg))
        theirs = inputs.theirs
        for token in np.asarray(new).T:
            assert model(**theirs).logits[:, -1].argmax(-1).tolist() == token.tolist()
            more = {"decoder_input_ids" if cfg.encoder else "input_ids": torch.tensor(token)}
            if not cfg.encoder:
                more |= {"attention_mask": torch.ones(2).long(), "position_ids": theirs["position_ids"][:, -1] + 1}
            theirs = theirs | {name: torch.cat([theirs[name], x[:, None]], 1) for name, x in more.items()}


def test_every_family_is_among_them():
    import transformers

    assert {getattr(transformers, name).config_class.model_type for name, _ in TINY} == set(FAMILIES)
    assert len(FAMILIES) == 28


@pytest.mark.parametrize("kind", FAMILIES)
def test_defaults_are_those_of_transformers(kind):
    import transformers

    published = json.loads(transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    ours, theirs = (recognise(settings)[2] for settings in ({"model_type": kind}, published))
    assert len({cfg.replace(head_dim=cfg.head_size, num_kv_heads=cfg.kv_heads) for cfg in (ours, theirs)}) == 1


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("modernbert", {"global_rope_theta": 500.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 4}),
        ("gemma3_text", {"rope_theta": 500.0, "rope_local_base_freq": 50.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_theta": 500.0}),
        ("gemma", {"hidden_act": "gelu"}),
        ("t5", {"tie_word_embeddings": False}),
    ],
)  # fmt: skip
def test_older_fields_mean_what_they_mean_to_transformers(kind, older):
    import transformers

    ours = recognise({"model_type": kind} | older)[2]
    theirs = recognise(json.loads(transformers.AutoConfig.for_model(kind, **older).to_json_string(use_diff=False)))[2]
    assert ours.replace(num_kv_heads=ours.kv_heads) == theirs.replace(num_kv_heads=theirs.kv_heads)


def test_a_new_classifier_on_a_base_model_goes_back(tmp_path):
    import transformers

    tiny("BertForMaskedLM", BERT, tmp_path / "in")
    params, cfg = jf.from_pretrained(tmp_path / "in")
    linears = (jf.init_linear(jax.random.key(width), 32, width) for width in (7, 32))
    params = params.replace(head=jf.TaskHead(*linears, pooling="first"))
    scanned = params.replace(stack=params.stack.replace(blocks=jf.stack_layers(params.stack.blocks)))
    jf.save_pretrained(tmp_path / "out", scanned, cfg.replace(scan_layers=True, dropout=0.3), like=tmp_path / "in")
    model, inputs = (
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out"),
        Inputs(params, cfg),
    )
    close(inputs.our_output(params, cfg), inputs.their_output(model).detach().numpy(), 1e-4)
