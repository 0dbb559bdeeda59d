"""Checkpoints in the forms in which they are really published, and broken ones. Needs no PyTorch and no network."""

import functools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, no_warnings, normal
from interop.hub.small_gpt2 import GPT2, TENSORS, publish

import jaxformer as jf
from jaxformer.interop.hub.families import recognise
from jaxformer.interop.hub.info import PretrainedInfo

pytestmark = no_warnings
QWEN3_5 = {"model_type": "qwen3_5_text", "num_hidden_layers": 1}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": [f"layers.{i}.mlp.gate" for i in range(2000)]}
YARN = {"rope_type": "yarn", "factor": 4.0}


def renamed(rename):
    return {"tensors": {rename(name): x for name, x in TENSORS.items()}}


@pytest.mark.parametrize(
    "form",
    [
        renamed(lambda name: f"transformer.{name}"),
        renamed(lambda name: f"_orig_mod.transformer.{name}"),
        renamed(lambda name: "module." + name.replace("h.0.", "h.0._orig_mod.")),
        renamed(lambda name: name.replace("weight", "gamma").replace("bias", "beta") if "ln_" in name else name),
        renamed(lambda name: name.replace("wte", "lm_head")),
        {"tensors": TENSORS | {"h.0.attn.bias": np.ones((1, 1, 6, 6), bool), "position_ids": np.arange(6)}},
        {"tensors": TENSORS | {"lm_head.weight": TENSORS["wte.weight"]}},
        {"tensors": {name: x.astype(jnp.bfloat16) for name, x in TENSORS.items()}},
        {"tensors": {name: x.astype(np.float16) for name, x in TENSORS.items()}, "shards": 3},
        {"encoding": "utf-8-sig"},
        {"config": GPT2 | {"n_embd": 8.0, "tie_word_embeddings": 1}},
        {"config": GPT2 | {"auto_map": {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.GPT2LMHeadModel"}}},
        {"config": GPT2 | {"model_type": None, "architectures": ["GPT2LMHeadModel"], "pruned_heads": {}}},
    ],
)
def test_published_forms_load_alike(tmp_path, form):
    params, cfg = jf.from_pretrained(publish(tmp_path / "plain"))
    np.testing.assert_array_equal(
        params.stack.blocks[0].attention.key.kernel, TENSORS["h.0.attn.c_attn.weight"][:, 8:16]
    )
    assert (cfg.activation, cfg.dropout, cfg.tie_embeddings, cfg.ffn_size) == ("gelu_tanh", 0.1, True, 32)
    other, other_cfg = jf.from_pretrained(str(publish(tmp_path / "other", **form)))
    chex.assert_trees_all_equal(other, params, strict=True)
    assert other_cfg == cfg


def test_a_head_that_differs_from_the_table_is_kept(tmp_path):
    params, cfg = jf.from_pretrained(publish(tmp_path, TENSORS | {"lm_head.weight": -TENSORS["wte.weight"]}))
    assert not cfg.tie_embeddings and np.array_equal(params.head.kernel, -TENSORS["wte.weight"].T)


def test_another_tasks_head_is_named(tmp_path):
    with pytest.warns(UserWarning, match="left out score.weight$"):
        jf.from_pretrained(publish(tmp_path, TENSORS | {"score.weight": normal(2, 8)}))


def test_an_adapter_is_refused(tmp_path):
    (publish(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"holds a PEFT adapter beside its base .* merge_and_unload"):
        jf.from_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="holds a PEFT adapter"):
        jf.from_pretrained(tmp_path)


@pytest.mark.parametrize("read", [jf.from_pretrained, jf.pretrained_info])
def test_a_dense_module_is_refused(tmp_path, read):
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Dense")]
    (publish(tmp_path) / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match=r"module Dense, which is not implemented.* without modules\.json"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["tuned.safetensors", "newer/model.safetensors", "model.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read(tmp_path, name):
    tuned = {tensor: -x for tensor, x in TENSORS.items()}
    if name.endswith("index.json"):
        publish(tmp_path, tuned, shards=2)
    else:
        (publish(tmp_path / "newer", tuned) / "model.safetensors").rename(tmp_path / name)
    params, cfg = jf.from_pretrained(publish(tmp_path, config=GPT2 | {"transformers_weights": name}))
    np.testing.assert_array_equal(params.embedding.tokens, tuned["wte.weight"])
    with pytest.raises(FileExistsError, match="does not use"):
        jf.save_pretrained(tmp_path, params, cfg, like=tmp_path)


def test_a_folder_in_a_bucket(bucket):
    expected = jf.from_pretrained(publish(bucket / "gpt", shards=2))[0]
    chex.assert_trees_all_equal(jf.from_pretrained("gs://bucket/gpt")[0], expected)


def test_older_and_newer_rope_keys():
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    forms = [
        {"rope_theta": 5e5, "rope_scaling": scaling | {"type": "llama3"}},
        {"rope_theta": 5e5, "rope_scaling": scaling | {"rope_type": "llama3"}},
        {"rope_parameters": scaling | {"rope_type": "llama3", "rope_theta": 5e5}},
        {"rope_parameters": {"full_attention": scaling | {"rope_type": "llama3", "rope_theta": 5e5}}},
        {"rope_theta": 5e5, "rope_scaling": scaling | {"type": "llama3"}, "attention_dropout": None},
        {"rope_theta": 5e5, "rope_scaling": scaling | {"type": "llama3", "original_max_position_embeddings": 64.0}},
        {"rope_theta": 5e5, "rope_scaling": scaling | {"type": "llama3"}, "rope_parameters": {"rope_theta": 5e5}},
    ]
    (cfg,) = {recognise({"model_type": "llama"} | form)[2] for form in forms}
    assert (cfg.rope_base, cfg.rope_scaling) == (5e5, jf.RopeScaling(factor=8, original_len=64))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"config": GPT2 | {"model_type": "mamba"}}, "'mamba' is not a family"),
        ({"config": GPT2 | {"scale_attn_by_inverse_layer_idx": True}}, "scale_attn_by_inverse_layer_idx=True"),
        ({"config": GPT2 | {"activation_function": "mish"}}, "activation_function='mish'"),
        ({"config": GPT2 | {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config": GPT2 | {"n_layer": 10**9}}, "at most 10,000"),
        ({"config": GPT2 | {"n_layer": 1000}}, "1000 layers"),
        ({"config": GPT2 | {"n_embd": "8"}}, "n_embd must be an integer"),
        ({"config": GPT2 | {"n_inner": "32"}}, "n_inner is '32'"),
        ({"config": GPT2 | {"n_head": 3}}, "n_embd is 8; n_head is 3; "),
        ({"config": GPT2 | {"tie_word_embeddings": "false"}}, "tie_word_embeddings must be true or false"),
        ({"config": QWEN3_5 | {"linear_key_head_dim": "128"}}, "linear_key_head_dim must be an integer, got '128'"),
        ({"config": QWEN3_5 | {"linear_key_head_dim": None}}, "linear_key_head_dim is None"),
        ({"config": GPT2 | {"quantization_config": NVFP4}}, "quantization_config with quant_method='modelopt'"),
        ({"config": {"model_type": "qwen2", "layer_types": ["other"] * 9000}}, "layer_types"),
        ({"config": {"model_type": "llama", "rope_scaling": YARN | {"beta_slow": 64}}}, "rope_scaling is .*beta_slow"),
        ({"config": {"model_type": "olmo3", "rope_scaling": YARN | {"truncate": False}}}, "truncate=False"),
        ({"config": {"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 50.0}}}, "one set for all layers"),
        (
            {"config": {"model_type": "llama", "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}},
            "Move the scaling into rope_parameters",
        ),
        ({"config": GPT2 | {"auto_map": {"AutoModel": "own.GPT2BiModel"}}}, "runs its own code, 'own.GPT2BiModel'"),
        ({"config": GPT2 | {"transformers_weights": "../model.safetensors"}}, "transformers_weights must name"),
        ({"config": GPT2 | {"transformers_weights": "adapter_model.bin"}}, "transformers_weights must name"),
        ({"config": {"model_type": "bert", "position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"config": {"model_type": "llama", "rope_scaling": {"type": "dynamic"}}}, "'dynamic'"),
        ({"config": {"model_type": "phi3", "rope_scaling": {"type": "yarn"}}}, "type='yarn'"),
        ({"config": {"model_type": "opt", "word_embed_proj_dim": 512}}, "word_embed_proj_dim=512"),
        ({"config": {"model_type": "qwen2", "layer_types": ["linear_attention"] * 32}}, "layer_types"),
        ({"config": {"model_type": "llama", "is_causal": False}}, "is_causal=False"),
        (
            {
                "config": {
                    "model_type": "llama",
                    "rope_parameters": {"a": {"rope_theta": 1e4}, "b": {"rope_theta": 1e6}},
                }
            },
            "differ between layer_types",
        ),
        ({"config": [1]}, "JSON object"),
        (
            renamed(lambda name: name.replace("ln_2", "ln_3")),
            "ln_2.weight is missing; h.0.ln_2.bias is missing; h.0.ln_3",
        ),
        ({"tensors": TENSORS | {"wpe.weight": normal(5, 8)}}, r"wpe.weight has shape \(5, 8\).*\(6, 8\)"),
        ({"tensors": TENSORS | {"wpe.weight": np.ones((6, 8), np.int8)}}, "I8"),
    ],
)
def test_one_clear_error(tmp_path, form, message):
    with pytest.raises(ValueError, match=message) as error:
        jf.from_pretrained(publish(tmp_path, **form))
    assert len(str(error.value)) < 1000


def test_files_that_are_cut_off_pickled_or_absent(tmp_path):
    weights = publish(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut off"):
        jf.from_pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        jf.from_pretrained(tmp_path)
    (publish(tmp_path, shards=2) / "1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks 1\.safetensors"):
        jf.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor"):
        jf.from_pretrained(tmp_path / "absent")


def test_a_task_head_is_kept_on_request(tmp_path):
    config = GPT2 | {"architectures": ["GPT2ForSequenceClassification"], "id2label": {"1": "yes", "0": "no"}}
    publish(tmp_path, TENSORS | {"score.weight": normal(2, 8)}, config | {"eos_token_id": [3, 4]})
    with pytest.warns(UserWarning, match="task_head=True"):
        jf.from_pretrained(tmp_path)
    head = jf.from_pretrained(tmp_path, task_head=True)[0].head
    assert head.pooling == "last" and np.array_equal(head.classifier.kernel, normal(2, 8).T)
    assert jf.pretrained_info(tmp_path) == PretrainedInfo((3, 4), (), ("no", "yes"), None, False)
    with pytest.raises(ValueError, match="task heads of this family are GPT2ForSequenceClassification"):
        jf.from_pretrained(publish(tmp_path), task_head=True)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_classifier_passes_over_its_pad_token_on_a_split_length(tmp_path):
    config = GPT2 | {"architectures": ["GPT2ForSequenceClassification"], "pad_token_id": 2}
    params, cfg = jf.from_pretrained(
        publish(tmp_path, TENSORS | {"score.weight": normal(2, 8)}, config), task_head=True
    )
    tokens = np.array([[5, 6, 2, 2]], np.int32)
    expected = np.asarray(jf.encode(params, tokens, cfg))[:, 1] @ normal(2, 8).T
    with jax.set_mesh(jax.make_mesh((2,), ("length",), devices=jax.devices()[:2])):
        found = jf.transformer(jax.device_put(params, jax.P()), jax.device_put(tokens, jax.P(None, "length")), cfg)
    close(found, expected)


def test_yarn_keeps_its_factor_when_the_lengths_are_equal():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    for given, amplitude in [({}, 1.1386), ({"attention_factor": 1.5}, 1.5)]:
        scaling = recognise({"model_type": "qwen2", "rope_scaling": yarn | given})[2].rope_scaling
        rates, found = scaling.stretch(1e6 ** -(np.arange(64) / 64), 1e6)
        assert round(found, 4) == amplitude and rates[0] == 1 and np.isclose(rates[-1], 1e6 ** (-63 / 64) / 4)


def test_start_ids_and_default_labels(tmp_path):
    def info(config, **generation):
        (publish(tmp_path, config=config) / "generation_config.json").write_text(json.dumps(generation))
        return jf.pretrained_info(tmp_path)

    assert info({"model_type": "bart"}, decoder_start_token_id=2, forced_bos_token_id=0).start_ids == (2, 0)
    assert info(GPT2 | {"architectures": ["GPT2ForTokenClassification"]}).labels == ("LABEL_0", "LABEL_1")
    assert info(GPT2 | {"architectures": ["GPT2ForTokenClassification"], "num_labels": 1}).labels == ("LABEL_0",)
    assert len(info({"model_type": "bart", "architectures": ["BartForSequenceClassification"]}).labels) == 3
    assert len(info({"model_type": "bart", "architectures": ["BartForQuestionAnswering"]}).labels) == 2
    ids = {"lang_to_id": {"<|en|>": 41, "<|hi|>": 42}, "task_to_id": {"transcribe": 43, "translate": 44}}
    whisper = functools.partial(
        info, {"model_type": "whisper"}, decoder_start_token_id=40, no_timestamps_token_id=45, **ids
    )
    assert whisper().start_ids == (40, 41, 43, 45) and whisper(language="hi", task="translate").start_ids == (
        40,
        42,
        44,
        45,
    )
    assert whisper(language="Hindi", forced_decoder_ids=[[1, 41], [2, 44]]).start_ids == (40, 42, 43, 45)
    assert whisper(return_timestamps=True).start_ids == (40, 41, 43)
    assert jf.pretrained_info(tmp_path, generation_config={"language": "hi"}).start_ids == (40, 42, 43)
    with pytest.raises(ValueError, match="no token for the language 'french'"):
        whisper(language="french")


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<end>", "added_tokens_decoder": {"9": {"content": "<end>"}}}},
        {
            "tokenizer_config.json": {"eos_token": {"content": "<end>"}},
            "tokenizer.json": {"added_tokens": [{"id": 8, "content": "<start>"}, {"id": 9, "content": "<end>"}]},
        },
    ],
)
def test_an_end_of_turn_that_only_the_tokenizer_names(tmp_path, files):
    publish(tmp_path, config={"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}})
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    info = jf.pretrained_info(tmp_path)
    assert info.eos_ids == info.generation["eos_id"] == (7, 9)
    assert jf.pretrained_info(tmp_path, generation_config={"eos_token_id": 7}).eos_ids == (7,)


def test_a_pooling_module_whose_settings_are_missing(tmp_path):
    (publish(tmp_path) / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    with pytest.raises(FileNotFoundError, match=r"lacks 1_Pooling/config\.json, which modules\.json lists"):
        jf.pretrained_info(tmp_path)
