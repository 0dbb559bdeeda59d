"""Programs and files from each release keep working. freeze.py wrote the folders, with that release installed."""

import functools
import json
import pickle
import shutil

import chex
import freeze
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx, serialization
from frozen import MASK, RELEASES, ROWS, SAMPLINGS, TOKENS, by_path, flat, logits_of
from helpers import ROOT, close

import jaxformer as jf
from jaxformer import training
from jaxformer.interop import linen as jf_linen
from jaxformer.interop import nnx as jf_nnx

DATA = ROOT / "tests/data"
CHANGED = {
    "jaxformer:Config": ["causal has another default"],  # See CHANGELOG.md.
    "jaxformer.training:muon": ["VAR_KEYWORD is gone"],  # Its signature now names each of Optax's options.
}
# The manual never showed how to call these.
UNDOCUMENTED = {
    f"jaxformer:{name}" for name in ("Site", "Patches.read", "Patches.embed", "Frames.read", "Frames.embed")
}


class Stored:
    """What one release wrote for one row."""

    def __init__(self, release, row):
        self.row, self.folder = row, DATA / release / row.folder

    @functools.cached_property
    def expected(self):
        return dict(np.load(self.folder / "expected.npz"))

    def tree(self, name):
        """The arrays that the release held, in today's classes."""

        def stored(path, shape):
            return self.expected[name + jax.tree_util.keystr(path)].astype(shape.dtype)

        return jax.tree.map_with_path(stored, shapes_of(self.row, name))

    @property
    def params(self):
        return self.tree(self.row.model)

    def msgpack(self, name, target):
        return serialization.from_bytes(target, (self.folder / f"{name}.msgpack").read_bytes())

    def check_decoding(self, cache):
        close(jf.decode(self.params, TOKENS[:, 4:], self.row.cfg, cache)[0], self.expected["decoded"])


def each_stored(has=lambda row: True, quick=("blocks",), releases=RELEASES):
    """The plain test command runs only the `quick` rows."""
    cases = [
        pytest.param(
            Stored(release, row), id=f"{release}-{row.name}", marks=() if row.name in quick else pytest.mark.slow
        )
        for row in filter(has, ROWS)
        for release in RELEASES[RELEASES.index(row.since) :]
        if release in releases
    ]
    return pytest.mark.parametrize("stored", cases)


@functools.cache
def shapes_of(row, name):
    return jax.eval_shape(lambda: row.build(name))


@functools.cache
def results_of(row):
    found = row.results()
    for name in row.trees:
        found |= by_path(name, row.build(name))
    return found


@functools.cache
def step_of(row):
    return training.make_step(row.loss_fn, row.optimizer)


def zeros_like(tree):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), tree)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    chex.assert_trees_all_equal(jax.device_get(actual), expected, strict=True)


def breaks(old, new):
    """The ways in which a call that fitted the signature `old` may not fit `new`."""

    def positional(signature):
        return [name for name, kind, _ in signature if kind.startswith("POSITIONAL")]

    before, now = ({name: default for name, kind, default in s if not kind.startswith("VAR")} for s in (old, new))
    found = [f"{name} is gone" for name in before if name not in now]
    found += [f"{name} is required" for name in now if name not in before and now[name] is None]
    found += [f"{name} has another default" for name in before if name in now and before[name] not in (None, now[name])]
    found += [f"{kind} is gone" for _, kind, _ in old if kind.startswith("VAR") and kind not in [p[1] for p in new]]
    if positional(new)[: len(positional(old))] != positional(old):
        found.append("the positional arguments have moved")
    return found


@pytest.mark.parametrize(
    ("new", "count"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, 0),
        (lambda a, b=1: None, 1),
        (lambda a, b=1, *, c=3: None, 1),
        (lambda a, b=1, *, c=2, d: None, 1),
        (lambda a, d=0, b=1, *, c=2: None, 1),
    ],
)
def test_what_counts_as_a_break(new, count):
    assert len(breaks(freeze.signature(lambda a, b=1, *, c=2: None), freeze.signature(new))) == count


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_still_fits(release):
    now = freeze.signatures()
    for name, old in json.loads((DATA / release / "signatures.json").read_text()).items():
        if name in UNDOCUMENTED:
            continue
        assert name in now
        assert breaks(old, now[name]) == CHANGED.get(name, []), name


def test_every_public_class_of_weights_is_frozen():
    def classes_in(tree):
        node = tree.node_data()
        return set() if node is None else {node[0]}.union(*map(classes_in, tree.children()))

    frozen = set().union(*(classes_in(jax.tree.structure(shapes_of(row, name))) for row in ROWS for name in row.trees))
    newest = json.loads((DATA / RELEASES[-1] / "signatures.json").read_text())
    released = {getattr(jf, name) for name in jf.__all__ if f"jaxformer:{name}.replace" in newest}
    assert released - frozen == {jf.Config, jf.Mask, jf.Cache}


@each_stored(quick=())
def test_a_key_gives_the_same_weights_dropout_and_samples(stored):
    results = results_of(stored.row)
    assert set(stored.expected) - set(results) <= {stored.row.logits, "decoded", "state", "next loss"}
    close(results, {name: stored.expected[name] for name in results})


@each_stored(lambda row: row.name == "whole_models", quick=["whole_models"])
def test_each_frozen_sampling_option_had_an_effect(stored):
    assert len({stored.expected[f"sampled with {name}"].tobytes() for name in SAMPLINGS}) == len(SAMPLINGS)


@each_stored(quick=["blocks", "whole_models"])
def test_a_saved_model(stored):
    row = stored.row
    with safetensors.safe_open(stored.folder / f"{row.model}.safetensors", "np") as file:
        assert file.metadata()["format_version"] == row.version
    for name, (_, cfg) in row.trees.items():
        tree, loaded_cfg = jf.load(stored.folder / f"{name}.safetensors")
        assert loaded_cfg == cfg
        assert_identical(tree, stored.tree(name))
        if name == row.model:
            close(logits_of(tree, loaded_cfg), stored.expected[row.logits])


@each_stored(quick=())
def test_a_training_checkpoint(stored, tmp_path):
    row = stored.row
    shutil.copytree(stored.folder / "checkpoints", run := tmp_path / "checkpoints")
    with training.Checkpoints(run, row.cfg, resume=True, settings=row.settings) as checkpoints:
        state = checkpoints.restore(row.init_state(zeros_like(stored.params), seed=0))
        assert state.step == 1
        np.testing.assert_array_equal(flat(state), stored.expected["state"])
        checkpoints.save(state)  # It is the state that the folder holds.
        state, metrics = step_of(row)(state, TOKENS)
        checkpoints.save(state)
    assert metrics["finite"] and (run / "2").is_dir()
    if "next loss" in stored.expected:
        close(metrics["loss"], stored.expected["next loss"])


@each_stored(quick=(), releases=RELEASES[2:])
def test_a_train_state_in_flax_msgpack(stored):
    blank = stored.row.init_state(zeros_like(stored.params), seed=0)
    state = stored.msgpack("state", blank)
    np.testing.assert_array_equal(flat(state), stored.expected["state"])
    _, metrics = step_of(stored.row)(state.replace(key=jax.random.wrap_key_data(state.key)), TOKENS)
    close(metrics["loss"], stored.expected["next loss"])


@each_stored()
def test_flax_msgpack(stored):
    row, params = stored.row, stored.params
    for file, name in row.msgpacks.items():
        assert_identical(stored.msgpack(file, zeros_like(stored.tree(name))), stored.tree(name))
    stored.check_decoding(stored.msgpack("cache", jax.eval_shape(row.cache_after_four_tokens, params)))


@each_stored(lambda row: "linen" in row.modules)
def test_a_linen_module_s_weights(stored):
    variables = stored.msgpack("linen", jf_linen.Transformer.from_params(zeros_like(stored.params)))
    assert_identical(jf_linen.Transformer.to_params(variables), stored.params)
    if stored.row.cfg.encoder is None:
        logits = jf_linen.Transformer(stored.row.cfg).apply(variables, TOKENS, mask=MASK, deterministic=True)
        close(logits, stored.expected[stored.row.logits])


@each_stored(lambda row: "nnx" in row.modules)
def test_an_nnx_module_s_weights(stored):
    module = jf_nnx.Transformer(stored.row.cfg, params=stored.params)
    state = zeros_like(nnx.state(module, nnx.Param))
    nnx.replace_by_pure_dict(state, stored.msgpack("nnx", nnx.to_pure_dict(state)))
    nnx.update(module, state)
    assert_identical(module.to_params(), stored.params)
    if stored.row.cfg.encoder is None:
        close(module(TOKENS, mask=MASK, deterministic=True), stored.expected[stored.row.logits])


@each_stored(quick=["blocks", "whole_models"])
def test_a_pickle(stored):
    row = stored.row
    objects = dict(zip(row.pickled, pickle.loads((stored.folder / "objects.pickle").read_bytes()), strict=True))
    cfg = objects["cfg"]
    assert cfg == row.cfg and hash(cfg) == hash(row.cfg) and cfg.replace(window=2).window == 2
    assert cfg.for_layer(0) == row.cfg.for_layer(0)
    for name in objects.keys() & row.trees.keys():
        assert_identical(objects[name], stored.tree(name))
    close(logits_of(objects[row.model], cfg, mask=objects.get("mask", MASK)), stored.expected[row.logits])
    stored.check_decoding(objects["cache"])
    if state := objects.get("counters"):
        assert isinstance(state, training.TrainState) and (state.step, state.skipped) == (3, 1)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="they were exported for a CPU")
@each_stored(lambda row: row.exported)
def test_exported_programs(stored):
    def call(name, *args, **kwargs):
        program = bytearray((stored.folder / f"{name}.exported").read_bytes())
        return jax.export.deserialize(program).call(*args, **kwargs)

    row, params = stored.row, jax.tree.map(jnp.asarray, stored.params)
    close(call("transformer", params, TOKENS, row.cfg, mask=MASK), stored.expected[row.logits])
    logits, cache = call("decode", params, TOKENS[:, 4:], row.cfg, row.cache_after_four_tokens(params))
    close(logits, stored.expected["decoded"])
    assert isinstance(cache, jf.Cache) and cache.length.tolist() == [6, 6]


def test_the_changelog_starts_with_this_version():
    headings = [line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if line.startswith("## ")]
    assert headings[0] == f"## {jf.__version__}"


def test_each_class_that_a_release_could_pickle_is_found_by_its_old_name():
    modules = {
        "blocks": "BlockParams StackParams",
        "config": "Config Overrides RopeScaling",
        "decoding.cache": "Cache",
        "decoding.published": "PublishedRules",
        "decoding.sampling": "Generation",
        "stacking": "UnlikeLayers",
        "_core.callables": "_Changing",
        "analysis.checking.report": "Report Result",
        "interop.nnx": "_Part _Linear _Frozen _FrozenWithSite _QuantizedWeight _Own",
        "layers.routing": "Routing",
    }
    for module, names in modules.items():
        for name in names.split():
            assert pickle.loads(f"cjaxformer.{module}\n{name}\n.".encode()).__name__ == name


def test_what_pretrained_info_gave_as_a_tuple():
    stored = b"cjaxformer.interop.hub.info\nPretrainedInfo\n((I7\nt(t(tVmean\nI00\nt\x81."
    info = pickle.loads(stored)
    assert (info.eos_ids, info.labels, info.pooling, info.normalize) == ((7,), (), "mean", False)
