"""Checkpoints in the forms in which they are really published, and broken ones. Needs no PyTorch and no network."""

import functools
import json

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import LoRA, normal, python
from safetensors.numpy import load_file, save_file

import jaxformer as jf

pytestmark = pytest.mark.filterwarnings("error:.*left out")
GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 6, "vocab_size": 10}
MODULES = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,), "h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)}
MODULES |= {"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}
SHAPES = {"wte.weight": (10, 8), "wpe.weight": (6, 8)} | {f"{name}.weight": shape for name, shape in MODULES.items()}
SHAPES |= {f"{name}.bias": shape[-1:] for name, shape in MODULES.items()}
# Eighths, which every float dtype holds exactly.
TENSORS = {name: np.round(8 * normal(*shape, seed=i)) / 8 for i, (name, shape) in enumerate(SHAPES.items())}


def publish(folder, tensors=TENSORS, config=GPT2, shards=1, encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding)
    files = {
        name: "model.safetensors" if shards == 1 else f"{i % shards}.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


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


def test_an_adapter_and_a_dense_module_are_named(tmp_path):
    modules = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling", "Dense")]
    (publish(tmp_path) / "modules.json").write_text(json.dumps(modules[:2]))
    jf.from_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="left out its PEFT adapter .* and the sentence-transformers module Dense"):
        jf.from_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match="holds a PEFT adapter"):
        jf.from_pretrained(tmp_path)


def test_a_folder_in_a_bucket(bucket):
    expected = jf.from_pretrained(publish(bucket / "gpt", shards=2))[0]
    chex.assert_trees_all_equal(jf.from_pretrained("gs://bucket/gpt")[0], expected)


def test_a_branch_that_moves_during_a_download(tmp_path, monkeypatch):
    import huggingface_hub

    publish(tmp_path / "old"), publish(tmp_path / "new", {name: -x for name, x in TENSORS.items()})
    branch = iter(["old", *["new"] * 9])

    def download(name, filename, revision):
        if not (path := tmp_path / (next(branch) if revision == "main" else revision) / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    params, _ = jf.from_pretrained("some/model", revision="main")
    np.testing.assert_array_equal(params.embedding.tokens, TENSORS["wte.weight"])


def test_older_and_newer_rope_keys():
    from jaxformer.interop.hub.families import recognise

    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    forms = [
        {"rope_theta": 5e5, "rope_scaling": scaling | {"type": "llama3"}},
        {"rope_theta": 5e5, "rope_scaling": scaling | {"rope_type": "llama3"}},
        {"rope_parameters": scaling | {"rope_type": "llama3", "rope_theta": 5e5}},
        {"rope_parameters": {"full_attention": scaling | {"rope_type": "llama3", "rope_theta": 5e5}}},
        {"rope_theta": 5e5, "rope_scaling": scaling | {"type": "llama3"}, "attention_dropout": None},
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
        ({"config": GPT2 | {"n_embd": "8"}}, "must be an integer"),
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
    with pytest.raises(ValueError, match=message):
        jf.from_pretrained(publish(tmp_path, **form))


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


def test_no_network(tmp_path):
    code = "import jaxformer as jf; jf.from_pretrained('distilbert/distilgpt2')"
    result = python("-c", code, check=False, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "ConnectionError: distilbert/distilgpt2: config.json is not in the local cache" in result.stderr


def test_a_task_head_is_kept_on_request(tmp_path):
    config = GPT2 | {"architectures": ["GPT2ForSequenceClassification"], "id2label": {"1": "yes", "0": "no"}}
    publish(tmp_path, TENSORS | {"score.weight": normal(2, 8)}, config | {"eos_token_id": [3, 4]})
    with pytest.warns(UserWarning, match="task_head=True"):
        jf.from_pretrained(tmp_path)
    head = jf.from_pretrained(tmp_path, task_head=True)[0].head
    assert head.pooling == "last" and np.array_equal(head.classifier.kernel, normal(2, 8).T)
    assert jf.pretrained_info(tmp_path) == ((3, 4), (), ("no", "yes"), None, False)
    with pytest.raises(ValueError, match="task heads of this family are GPT2ForSequenceClassification"):
        jf.from_pretrained(publish(tmp_path), task_head=True)


def test_yarn_keeps_its_factor_when_the_lengths_are_equal():
    from jaxformer.interop.hub.families import recognise

    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    for given, amplitude in [({}, 1.1386), ({"attention_factor": 1.5}, 1.5)]:
        scaling = recognise({"model_type": "qwen2", "rope_scaling": yarn | given})[2].rope_scaling
        rates, found = scaling.stretch(1e6 ** -(np.arange(64) / 64), 1e6)
        assert round(found, 4) == amplitude and rates[0] == 1 and np.isclose(rates[-1], 1e6 ** (-63 / 64) / 4)


@pytest.mark.parametrize("where", ["new", "itself", "bucket"])
def test_the_way_back_writes_the_same_tensors_and_keeps_other_files(tmp_path, bucket, where):
    (publish(source := tmp_path / "in") / "tokenizer.json").write_text("{}")
    target = {"new": tmp_path / "a" / "b", "itself": source, "bucket": "gs://bucket/out"}[where]
    jf.save_pretrained(target, *jf.from_pretrained(source), like=source)
    folder = bucket / "out" if where == "bucket" else target
    chex.assert_trees_all_equal(
        load_file(folder / "model.safetensors"), {f"transformer.{k}": x for k, x in TENSORS.items()}
    )
    assert {file.name for file in folder.iterdir()} - {"config.json", "model.safetensors"} == (
        {"tokenizer.json"} if where == "itself" else set()
    )


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (
            "stack.blocks.0.ffn.up",
            lambda up: LoRA(up, normal(8, 1), normal(1, 32)),
            "blocks.0.ffn.up is LoRA.*a Linear",
        ),
        ("stack.blocks.0.ffn_post", lambda _: jf.Scale(normal(8)), "ffn_post is Scale.*has nothing"),
        ("stack.final_norm.bias", lambda _: None, "final_norm.bias is None"),
        ("embedding.tokens", lambda table: table[:5], r"tokens is float32\[5, 8\]"),
        ("head", lambda _: jf.TaskHead(jf.Linear(normal(8, 2)), pooling="max"), "the heads of GPT2 are"),
    ],
)
def test_params_that_no_longer_fit_are_refused(tmp_path, path, change, message):
    params, cfg = jf.from_pretrained(publish(tmp_path))
    with pytest.raises(ValueError, match=message):
        jf.save_pretrained(tmp_path / "out", jf.modify(params, path, change), cfg, like=tmp_path)
    with pytest.raises(ValueError, match=r"cfg\.window is 3"):
        jf.save_pretrained(tmp_path / "out", params, cfg.replace(window=3), like=tmp_path)
    assert not (tmp_path / "out").exists()


def test_a_save_that_fails_changes_nothing(tmp_path, monkeypatch):
    params, cfg = jf.from_pretrained(publish(tmp_path))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", full_disk)
    for target in (tmp_path, tmp_path / "new"):
        with pytest.raises(OSError, match="could not save"):
            jf.save_pretrained(target, params, cfg, like=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_start_ids_and_default_labels(tmp_path):
    def info(config, **generation):
        (publish(tmp_path, config=config) / "generation_config.json").write_text(json.dumps(generation))
        return jf.pretrained_info(tmp_path)

    assert info({"model_type": "bart"}, decoder_start_token_id=2, forced_bos_token_id=0).start_ids == (2, 0)
    assert info(GPT2 | {"architectures": ["GPT2ForTokenClassification"]}).labels == ("LABEL_0", "LABEL_1")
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
    with pytest.warns(UserWarning, match="'hindi' is not a code"):
        assert whisper(language="hindi").start_ids == (40,)


def test_a_head_that_was_tied_afterwards_is_written(tmp_path):
    publish(tmp_path, TENSORS | {"lm_head.weight": normal(10, 8)}, GPT2 | {"tie_word_embeddings": False})
    params, cfg = jf.from_pretrained(tmp_path)
    jf.save_pretrained(tmp_path / "out", params.replace(head=jf.HeadParams()), cfg, like=tmp_path)
    np.testing.assert_array_equal(
        load_file(tmp_path / "out/model.safetensors")["lm_head.weight"], TENSORS["wte.weight"]
    )
