"""Every example and benchmark, at a small size, and most in a process of their own."""

import json
import os
import re
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import reference
from helpers import ROOT, SMALL, close, example, make, python

import jaxformer as jf

EXAMPLES = ROOT / "examples"
TINY = ["--steps", 6, "--batch", 4, "--length", 16, "--d-model", 16, "--heads", 2, "--layers", 1, "--every", 4]
QUICK = {"XLA_FLAGS": os.environ.get("XLA_FLAGS", "")}  # The suite's own flags, for runs that mostly compile.

byte_corpus = example("byte_corpus")


@pytest.fixture
def texts(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    for encoding in ("utf-8", "utf-16", "cp1252"):
        (folder / f"{encoding}.txt").write_bytes(("Déjà vu, encore.\r\n" * 20).encode(encoding))
    (folder / "empty.txt").touch()
    (folder / "one.txt").write_bytes(b"\x00")
    return folder


def test_the_corpus_is_every_byte_of_every_file(texts):
    expected = sorted(texts.iterdir())
    for name in ("run", ".git", "vendor"):
        (texts / name).mkdir()
        (texts / name / "other").write_text("left out")
    corpus = byte_corpus.Corpus([texts], "*", 7, exclude="vendor", out=texts / "run")
    stream = [token for path in expected if path.stem != "empty" for token in (256, *path.read_bytes())]
    assert corpus.read(np.arange(len(stream) // 7)).ravel().tolist() == stream[: len(stream) // 7 * 7]
    epoch = corpus.training_windows(0, 1, len(corpus.train))
    assert sorted([*epoch, *corpus.validation]) == list(range(len(stream) // 7))


def test_the_bigram_baseline_of_fair_coins_is_one_bit(tmp_path):
    (path := tmp_path / "coins").write_bytes(np.random.default_rng(0).choice(np.uint8([65, 66]), 50_000).tobytes())
    corpus = byte_corpus.Corpus([path], "*", 32)
    assert corpus.bigram_bits(corpus.validation) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("name", "message"), [("empty.txt", "no text"), ("one.txt", "too short"), ("absent", "not a file")]
)
def test_input_that_cannot_be_trained_on(texts, name, message):
    with pytest.raises(ValueError, match=message):
        byte_corpus.Corpus([texts / name], "*", 16)


@pytest.mark.slow
def test_two_processes_train_what_one_does_and_one_resumes_it(texts, tmp_path):
    def run(out, *flags, **options):
        return python(EXAMPLES / "train_text.py", texts, *TINY, "--out", tmp_path / out, *flags, **QUICK, **options)

    def result(out):
        return jf.load(tmp_path / out / "model.safetensors")[0], json.loads(
            (tmp_path / out / "metrics.json").read_text()
        )

    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = [
            "--coordinator",
            f"127.0.0.1:{probe.getsockname()[1]}",
            "--processes",
            2,
            "--mesh",
            "2,2",
            "--microbatches",
            2,
        ]
    with ThreadPoolExecutor() as pool:
        printed = list(
            pool.map(lambda i: run("two", *hosts, "--process-id", i, JAX_NUM_CPU_DEVICES="2").stdout, range(2))
        )
    assert ["A sample" in text for text in printed] == [True, False]
    run("one")
    (two, two_metrics), (one, one_metrics) = result("two"), result("one")
    close(two, one, 1e-4)
    assert two_metrics["bits_per_byte"] == pytest.approx(one_metrics["bits_per_byte"], rel=1e-5)
    assert one_metrics["bits_per_byte"] < np.log2(257) - 0.1

    run("two", "--resume")
    close(result("two")[0], two, 0)
    (texts / "more.txt").write_text("more")
    assert "text was" in run("two", "--resume", check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("positions", "--seeds 1 --steps 4", r"up to \S+e-0[67] without positions"),
        ("norm_placement", "--seeds 1 --steps 4 --depths 2", r"no residual +2 +0\.5 +2\.\d"),
        ("copy_lengths", "--seeds 1 --steps 10 --symbols 2", r"(?s)( 2 +26[56]\d\d +0\.\d+.*){3}"),
        (
            "parity",
            "--seeds 1 --steps 10 --rates 0.01 --lengths 8",
            r"(?s)(: 2[45]\d{3}\b.*){4}beta up to 2 +0\.01 +0\.",
        ),
        ("recall", "--seeds 1 --steps 10 --sizes 2", r"window +2 +0\.01 +768 +0"),
        ("mup", "--seeds 1 --steps 4 --widths 16 --rates 0.01", r"standard +16 +0\.01 +(\S+)\nmuP +16 +0\.01 +\1\n"),
        ("batch_norm", "--seeds 2", r"\| BatchNorm \| 0\.\d+ to"),
        pytest.param(
            "induction_heads", "--seeds 1 --length 12 --batch 2 --controls 1", r"heads: \d", marks=pytest.mark.download
        ),
    ],
)
def test_experiments(tmp_path, name, flags, expected):
    assert re.search(expected, python(EXAMPLES / f"{name}.py", *flags.split(), "--out", tmp_path, **QUICK).stdout)
    assert (tmp_path / f"{name}.png").stat().st_size > 5000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("diffusion", r"(\d × \d: (0\.[6-9]|1\.0)\d along, -?0\.[01]\d across, deviation (0\.[89]|1\.[0-2])\d\n){4}"),
        ("agent_memory", r"(?s)round 0: return 0\.[3-6].*round 40: return (0\.9|1\.0).*most \d\.\de-0[6-8]"),
        ("perceiver", r"sets is 0\.[0-3]\d, .* is (0\.9|1\.[01])\d\n(.* at most (0e\+00|\de-0[6-8])\n){2}"),
        ("stochastic_depth", r"(?s)rate 0.0: loss 0\..*rate 0.8"),
        ("logit_lens", r"(?s)0 layers, 1?\d%.*2 layers, 100%"),
        ("reverse_digits", r"(9\d|100)% of 200"),
        ("vision", r"(9\d|100)% of 500"),
        ("policy_gradient", r"(?s)round 0: reward 0\.[01].*round 30: reward (0\.9|1\.0)"),
        ("balance_experts", r"Without the bias: .* has [2-4]\.\d+ times.*\nWith the bias: .* has 1\.[0-3]"),
    ],
)
def test_examples_that_learn(name, expected):
    flags = {} if name in ("logit_lens", "reverse_digits", "vision") else QUICK
    assert re.search(expected, python(EXAMPLES / f"{name}.py", **flags).stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("compressed_keys", "Its cache is 34% of the stock model's"),
        ("delta_product", ""),
        ("forgetting_attention", ""),
        ("gru_mixer", r"A cache for 10 tokens takes (\d+) bytes\nA cache for 10000 tokens takes \1 bytes"),
        ("hyper_connections", ""),
        ("rg_lru", ""),
        ("rwkv7", ""),
        ("shared_keys", "Its cache is 50% of the stock model's"),
        ("sparse_attention", r"The indexer's loss is 0\.0\d+"),
        ("stick_breaking", ""),
    ],
)
def test_examples_of_parts_pass_the_check_and_count(name, ending, capsys, monkeypatch):
    """In this process, since they mostly compile, and have many programs in common."""
    monkeypatch.setattr("sys.path", [*sys.path, str(EXAMPLES)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    report, _, rest = capsys.readouterr().out.partition("[2, 5, 8] goes on as [11, 14, 17, 0, 3]")
    assert len(re.findall(r"^[a-z0-9 ]+  ok  ", report, re.MULTILINE)) == 17 and "FAILED" not in report, report
    assert rest and re.fullmatch(ending, rest.strip()), report + rest


@pytest.mark.download
def test_examples_with_published_models(tmp_path):
    assert "puppy" in python(EXAMPLES / "similarity.py").stdout.splitlines()[1]
    assert "Das Haus ist wunderbar." in python(EXAMPLES / "translate.py").stdout


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_speculative_decoding_gives_the_large_models_greedy_tokens(noise):
    cfg = SMALL.replace(positions="rope", norm_placement="pre")  # With post-norm, these weights repeat one token.
    params, prompt = make(jf.init_transformer, cfg), [3, 1, 4]
    draft = jax.tree.map(lambda x, other: x + noise * other, params, make(jf.init_transformer, cfg, seed=1))
    tokens, passes = example("speculative").speculate((params, cfg), (draft, cfg), prompt, 30)
    assert tokens == reference.transformer(params, prompt + tokens, cfg)[2:-1].argmax(axis=-1).tolist()
    assert 6 < passes < 30 if noise else passes == 6


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reply_of_transformers(model, tokenizer, system, *turns, limit):
    roles = ["system", *["user", "assistant"] * len(turns)]
    chat = [{"role": role, "content": text} for role, text in zip(roles, (system, *turns), strict=False)]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    new = model.generate(**inputs, max_new_tokens=limit)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.exhaustive
def test_the_chat_with_a_kept_cache_is_that_of_transformers():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    tokenizer, turns = transformers.AutoTokenizer.from_pretrained(SMOLLM2), []
    for question in ("What is the capital of France?", "Which river flows through it?", "And the capital of Italy?"):
        turns.append(question)
        turns.append(reply_of_transformers(model, tokenizer, "You are a helpful assistant.", *turns, limit=12))
    printed = python(EXAMPLES / "generate_text.py", *turns[::2], "--max-new-tokens", 12, **QUICK).stdout
    assert printed == "".join(f"{answer}\n\n" for answer in turns[1::2]) and "Paris" in printed


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.exhaustive
def test_the_lora_goes_back_to_transformers(tmp_path):
    import transformers

    question, answer = "What is jaxformer?", "The Transformer block, as JAX functions."
    assert f"{question} {answer}" in python(EXAMPLES / "lora.py", "--out", tmp_path).stdout
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert reply_of_transformers(model, tokenizer, "Be brief.", question, limit=16) == answer


@pytest.mark.download
def test_8_bits_move_distilgpt2s_loss_by_under_a_twentieth(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    found = runpy.run_path(str(ROOT / "benchmarks/quantized.py"))["losses"]()
    assert 0 < abs(found[8][0] - found[32][0]) < 0.05 and found[8][1] < 0.28 and found[4][1] < 0.16


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.exhaustive
def test_the_classifier_goes_back_to_transformers(tmp_path):
    import transformers

    printed = python(EXAMPLES / "classifier.py", "--out", tmp_path).stdout
    assert "pasta? food" in printed and "car? travel" in printed
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    food, travel = model(**tokenizer("What goes well with pasta?", return_tensors="pt")).logits[0].tolist()
    assert food - travel == pytest.approx(float(re.search(r"by (\S+)", printed)[1]), abs=2e-3)


@pytest.mark.torch
def test_the_block_benchmark_finds_its_peers_equal():
    flags = ["--shapes", "toy", "--rounds", 1, "--passes", "forward+backward", "jvp", "hvp"]
    printed = python(ROOT / "benchmarks/block.py", *flags, **QUICK).stdout
    assert "| toy | forward+backward |" in printed and "| toy | hvp |" in printed


@pytest.mark.torch
@pytest.mark.exhaustive
def test_the_benchmarks_of_small_shapes_find_pytorch_equal():
    flags = ["--shapes", "4,8,16", "--rounds", 1]
    printed = python(ROOT / "benchmarks/sweeps.py", *flags, "--torch", "eager", "--seconds", 0.05, **QUICK).stdout
    assert "| PyTorch, eager |" in printed and "| 4,8,16 |" in printed
    assert "PyTorch's time ÷ ours" in python(ROOT / "benchmarks/small_blocks.py", *flags, **QUICK).stdout


@pytest.mark.slow
def test_the_attention_benchmark_finds_jaxs_own_equal():
    printed = python(ROOT / "benchmarks/attention.py", "--shapes", "1,256,2,8", "--rounds", 1, **QUICK).stdout
    assert "| 1,256,2,8 | forward+backward | tiled |" in printed


@pytest.mark.torch
def test_the_linear_attention_benchmark_finds_transformers_equal():
    printed = python(ROOT / "benchmarks/linear_attention.py", "--shapes", "1,100,2,8", "--rounds", 1, **QUICK).stdout
    assert "| Transformers |" in printed and "| 1, 100, 2, 8 | channel |" in printed


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmark_of_the_examples_mixers():
    flags = ["--lengths", 16, "--examples", "stick_breaking", "--rounds", 1]
    printed = python(ROOT / "benchmarks/own_mixers.py", *flags, **QUICK).stdout
    assert re.search(r"\| stick_breaking \| 16 \| .* \| 16\.4 \|", printed)  # 16 keys and values of 128 floats
