"""`check` fails on planted faults, in the right modes and at the right part, and passes on all that we ship."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import planted_faults
import pytest
from flax import struct
from helpers import SMALL, example, make, mesh_of, normal, strict, token_ids
from interop.hub.test_families import TINY
from interop.hub.tiny_models import Inputs, has_task, tiny
from jax.tree_util import Partial
from planted_faults import Fault, Planted, named_parts

import jaxformer as jf
from jaxformer.interop.hub.families import FAMILIES

CFG = SMALL.replace(norm_placement="pre", positions="rope")
ONE = CFG.replace(num_layers=1)
X, TOKENS = normal(2, 7, 16), token_ids(2, 7)
PADDED = ("padded left", "padded right", "padded middle")
DECODED = ("decoded", "reset", "bfloat16 state")
CAUSAL = ("causal", "causal gradient", "decoded", "reset")
PACKED = ("packed", "packed gradient")


def failures(report):
    """The part at fault in each mode that failed."""
    found = {mode: result.part for mode, result in report.results.items() if result.verdict == "FAILED"}
    assert bool(report) == (not found)
    return found


def skipped(report):
    """The modes that did not apply, where all the others passed."""
    assert report, str(report)
    return {mode for mode, result in report.results.items() if result.verdict == "skipped"}


def block_of(ffn):
    """No attention, so it is quick to compile."""
    return jf.BlockParams(None, None, ffn, None)


def running_sum(h):
    return h.cumsum(axis=-2)


def shifted(h):
    return jnp.concatenate([jnp.zeros_like(h[..., :1, :]), h[..., :-1, :]], axis=-2)


def next_token(h):
    return shifted(h[..., ::-1, :])[..., ::-1, :]


class Shift(struct.PyTreeNode):
    weight: jax.Array

    def __call__(self, h):
        return h + self.weight * shifted(h)


class Before(struct.PyTreeNode):
    conv: object
    inner: object

    def __call__(self, h, *, site):
        return site.apply(self.inner, site.apply(self.conv, h))


def test_a_running_sum_fails_packed_and_decoded_and_the_table_says_where():
    report = jf.check(block_of(Partial(running_sum)), X[0], ONE)
    assert failures(report) == {"packed": "ffn", "decoded": "ffn"}
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert repr(report) == str(report) and lines[:2] == ["mode result difference", "alone ok 0"]
    assert lines[9].startswith("packed FAILED") and lines[9].endswith("first at ffn")
    assert lines[12] == "reset skipped packed has failed" and lines[18] == "2 sequences of 7 tokens. Tolerance: 2e-05."
    assert lines[19].startswith("Not tried: longer sequences; decoding calls of other than 1, 2, 3 or 4 tokens;")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(planted_faults.KINDS)))
def test_faults_from_a_seed(seed):
    fault = Fault.draw(seed)
    assert named_parts(fault.report()) == {fault.path}


LOOKING_AHEAD = ["padded middle", "packed", "causal", "decoded"]
FAULTS = [
    ("normalises_zeros_at_padding", 1, ["padded gradient"]),
    ("takes_a_root_inside_where", 1, ["gradient"]),
    ("leaks_the_gradient_between_sequences", 1, ["padded gradient", "packed gradient"]),
    ("counts_axes_from_the_front", 1, ["two batch axes", "unbatched"]),
    ("is_wrong_for_one_width_of_decoding", 2, ["decoded"]),
    ("is_wrong_past_some_documents", 1, ["packed"]),
    ("keeps_state_past_a_reset", 1, ["reset"]),
    ("scans_in_the_activations_dtype", 1, ["bfloat16 state"]),
]


@pytest.mark.slow
class TestPlantedFaults:
    @pytest.mark.parametrize(("kind", "n", "modes"), FAULTS, ids=[kind for kind, *_ in FAULTS])
    def test_each_fails_its_own_modes(self, kind, n, modes):
        linear = jf.Linear(normal(16, 16) / 4, None)
        report = jf.check(block_of(Planted(linear, np.float32(0.5), getattr(planted_faults, kind), n)), X, ONE)
        assert failures(report) == dict.fromkeys(modes, "ffn"), report

    def test_a_look_at_the_next_token_behind_a_gate_at_zero_and_a_banned_logit(self):
        params = make(jf.init_transformer, ONE)
        fault = Planted(None, np.zeros(16, np.float32), planted_faults.reads_a_later_token)
        head = Partial(planted_faults.banning_a_logit, params.head)
        report = jf.check(jf.TransformerParams(params.embedding, jf.StackParams((fault,)), head), TOKENS, ONE)
        assert failures(report) == dict.fromkeys(LOOKING_AHEAD, "stack.blocks.0")
        assert report.results["causal"].reason == "with perturbed weights"

    def test_a_fault_on_a_mesh_only(self):
        def on_each_device(h):
            mesh = jax.typeof(h).sharding.mesh
            spec = jax.typeof(h).sharding.spec
            return h if mesh.empty else jax.shard_map(jnp.flip, mesh=mesh, in_specs=spec, out_specs=spec)(h)

        report = jf.check(block_of(Partial(on_each_device)), X, ONE.replace(causal=None), mesh=mesh_of((2, 2)))
        assert failures(report) == dict.fromkeys(["sharded batch", "sharded length"], "ffn")

    def test_a_mean_over_rows_shows_from_one_constant_row(self):
        report = jf.check(Partial(lambda h: h + h.mean(axis=0)), np.ones((7, 16), np.float32), ONE)
        assert failures(report) == dict.fromkeys(
            ["batched", "unbatched", *PADDED, "packed", "decoded"], "the block itself"
        )

    def test_a_small_fault_in_one_layer_of_a_scanned_bfloat16_model(self):
        cfg = CFG.replace(scan_layers=True, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
        weights = iter([0, 1e-3])
        params = jf.modify(
            make(jf.init_transformer, cfg),
            "stack.blocks.*.attention",
            lambda inner: Before(Shift(jnp.bfloat16(next(weights))), inner),
        )
        path = "stack.blocks.1.attention.conv"
        modes = ["padded middle", "packed", "decoded"]
        assert failures(jf.check(params, TOKENS, cfg)) == dict.fromkeys(modes, path)
        assert jf.modify(params, path, lambda _: None) is not params

    def test_the_sender_of_a_wrong_value_is_at_fault(self):
        def sender(x, *, site):
            site.send("sum", running_sum(x))
            return x

        def receiver(x, *, site):
            return x + site.receive("sum", None)

        report = jf.check(jf.StackParams((Partial(sender), Partial(receiver))), X, CFG)
        assert failures(report) == dict.fromkeys(["packed", "decoded"], "blocks.0")

    def test_a_part_made_on_the_spot_and_applied_twice_is_named_by_its_maker(self):
        def twice(h, *, site):
            return site.apply(Shift(1.0), site.apply(Shift(0.0), h))

        assert set(failures(jf.check(block_of(Partial(twice)), X, ONE)).values()) == {"ffn"}

    def test_a_wrapper_that_runs_this_calls_tokens_apart(self):
        class Apart(struct.PyTreeNode):
            inner: jf.AttentionParams

            def __call__(self, h, *, site):
                with site.apart():
                    return jf.multi_head_attention(self.inner, h, site.cfg)

        report = jf.check(jf.modify(make(jf.init_block, ONE), "attention", Apart), X, ONE)
        assert failures(report) == dict.fromkeys(["padded left", "padded middle", "packed", "decoded"], "attention")

    def test_a_fault_is_not_lost_beside_one_huge_token(self):
        x = X * np.array([1e4] + [1] * 6, np.float32)[:, None]
        fault = Partial(lambda h: 1e-3 * shifted(jnp.tanh(h)))
        assert "decoded" in failures(jf.check(block_of(fault), x, ONE))

    def test_a_fault_in_a_pooling_head(self):
        params = make(jf.init_transformer, ONE).replace(head=Partial(lambda h: h.mean(axis=-2)))
        assert failures(jf.check(params, TOKENS, ONE)) == dict.fromkeys(PADDED, "head")

    def test_nan(self):
        report = jf.check(block_of(Partial(jnp.log)), X, ONE)
        assert failures(report) == {"alone": "ffn"} and "NaN" in str(report)

    def test_an_exception_fails_only_its_modes(self):
        report = jf.check(block_of(Partial(lambda h: h + X[0])), X, ONE)
        assert failures(report) == dict.fromkeys([*PADDED, "packed", "decoded"], "ffn")
        assert report.results["causal"].verdict == "ok" and "Incompatible shapes" in report.results["packed"].reason


@pytest.mark.slow
class TestSoundModels:
    def test_a_scanned_model_that_fills_its_table_of_positions(self):
        cfg = SMALL.replace(positions="learned", max_len=7, scan_layers=True, num_experts=8, active_experts=2)
        report = jf.check(make(jf.init_transformer, cfg), TOKENS, cfg)
        assert not skipped(report) and not report.without_gradient

    def test_a_block_with_a_window_under_strict_settings(self):
        cfg = ONE.replace(window=3, positions="alibi", dtype=jnp.bfloat16, backend="cudnn")
        params = make(jf.init_block, cfg)
        with strict():
            report = jf.check(params, X, cfg)
        assert not skipped(report)

    def test_weights_that_are_split_over_a_mesh(self):
        cfg = ONE.replace(num_kv_heads=None)
        params, mesh = jf.modify(make(jf.init_block, cfg), "attention", lambda _: None), mesh_of((2, 2))
        with jax.set_mesh(mesh):
            params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
            report = jf.check(params, jax.device_put(X, jax.P("data")), cfg)
        assert not skipped(report) and report.without_gradient == ["attention_norm"]

    def test_a_hybrid_on_a_mesh(self):
        cfg = CFG.replace(layer_pattern=({"mixer": "conv"}, {"window": 3}))
        report = jf.check(
            make(jf.init_transformer, cfg), TOKENS, cfg, mesh=mesh_of((2, 2)), fsdp="data", tensor="model"
        )
        assert {result.verdict for result in report.results.values()} == {"ok"}, report

    def test_a_mask_positions_and_a_context_move_with_the_tokens(self):
        cfg = ONE.replace(cross_attention=True)
        segments, reach = np.array([[0, 0, 1, 1, 1, 1, 1], [5] * 7]), jnp.array([2, 4])
        valid = np.array([[1] * 7, [0, 1, 0, 1, 1, 0, 0]], bool)
        keywords = {
            "mask": jf.Mask(valid, segments, rule=lambda at: at.query - at.key < reach[at.batch]),
            "context": normal(2, 3, 16),
            "context_mask": jf.Mask(np.array([[1, 1, 1], [1, 1, 0]]), np.array([[0, 1, 1], [5, 5, 5]])),
        }
        params, x = make(jf.init_stack, cfg), np.where(valid[..., None], X, np.nan)
        report = jf.check(params, x, cfg, **keywords)
        assert not skipped(report) and "4 sequences of 5 tokens" in str(report)
        assert skipped(jf.check(params, x, cfg, positions=3 * np.arange(7), **keywords)) == set(DECODED)

    def test_a_bias_and_pairs_move_with_the_tokens(self):
        mask = jf.Mask(pairs=normal(7, 7) > -1)
        report = jf.check(make(jf.init_block, ONE), X, ONE, bias=normal(2, 4, 7, 7), mask=mask)
        assert skipped(report) == set(DECODED)

    def test_cond_is_shared_per_row_or_per_token(self):
        def modulated(h, *, site):
            return h * site.cond["rate"] * site.cond["row"][..., None, :] + site.cond["token"]

        cond = {"rate": 0.5, "row": normal(3, 2, 16), "token": normal(1, 2, 7, 16)}
        report = jf.check(block_of(Partial(modulated)), normal(3, 2, 7, 16), ONE, cond=cond)
        assert not skipped(report) and "cond['row'] was read as per row" in str(report)

    def test_a_plain_rnn_in_mixed_precision_and_a_bias_that_cannot_be_decoded(self):
        def rnn(linear, h, *, site):
            return site.scan(lambda s, x: (jnp.tanh(linear(s.astype(x.dtype)) + x),) * 2, jnp.zeros(16), h)

        def biased(attention, h, *, site):
            return site.apply(attention, h, bias=(h @ h.mT)[..., None, :, :] / 16)

        attention = make(jf.init_attention, ONE)
        assert not skipped(jf.check(Partial(rnn, attention.out), X, ONE))
        assert skipped(jf.check(Partial(biased, attention), X, ONE)) == set(DECODED)

    def test_a_cond_for_each_pair(self):
        def biased(attention, h, *, site):
            return site.apply(attention, h, bias=jnp.moveaxis(site.cond, -1, -3))

        params = Partial(biased, make(jf.init_attention, ONE))
        assert skipped(jf.check(params, X, ONE, cond=normal(2, 7, 7, 4))) == set(DECODED)

    def test_a_model_that_magnifies_rounding_gets_a_wider_tolerance(self):
        def steep(rate, h):
            rounding = 1 + 2**-22 * (h.shape[-2] % 2)  # As if another kernel served other shapes.
            return jnp.sin(rate * h * rounding)

        report = jf.check(block_of(Partial(steep, jnp.full(16, 1000.0))), X, ONE)
        assert report and max(result.difference for result in report.results.values()) > 2e-5, report

    def test_audio_that_fills_its_table_with_a_mask_by_frames(self):
        cfg = ONE.replace(causal=False, max_len=8)
        frames = jf.init_frames(jax.random.key(0), cfg, mels=5)
        params = jf.TransformerParams(frames, make(jf.init_stack, cfg), None)
        report = jf.check(params, normal(2, 15, 5), cfg, mask=jf.Mask(np.arange(15) < np.array([[15], [9]])))
        assert skipped(report) == {"padded middle", *PACKED, *CAUSAL, "bfloat16 state"}

    @pytest.mark.parametrize("name", ["logit_lens", "stochastic_depth", "agent_memory"])
    def test_examples_of_language_models(self, name):
        module = example(name)
        assert not skipped(jf.check(module.init(jax.random.key(0), module.CFG), TOKENS % 4, module.CFG))

    def test_the_example_of_diffusion(self):
        module = example("diffusion")
        x, positions = normal(1, module.LENGTH, 16), np.stack([module.ROW, module.COLUMN], axis=-1)
        keywords = {"mask": module.MASK, "positions": positions, "cond": np.cos(x)}
        report = jf.check(module.init(jax.random.key(0), module.CFG), x, module.CFG, **keywords)
        assert skipped(report) == set(CAUSAL) and not report.without_gradient

    def test_the_example_of_a_perceiver(self):
        module = example("perceiver")
        params, (points, valid, _) = make(module.init, module.CFG).replace(head=None), module.make_batch(0, 2)
        report = jf.check(params, TOKENS % 6, module.CFG, context=points, context_mask=jf.Mask(valid))
        assert skipped(report) == {*CAUSAL, "bfloat16 state"}

    def test_a_new_lora(self):
        params = jf.add_lora(
            jax.random.key(0), make(jf.init_transformer, ONE), "stack.blocks.*.attention.value", rank=4
        )
        report = jf.check(params, TOKENS, ONE)
        assert not skipped(report) and not report.without_gradient

    def test_the_example_of_vision(self):
        module = example("vision")
        report = jf.check(module.init(jax.random.key(0)), module.make_batch(0, 1)[0][0], module.CFG)
        assert skipped(report) == {*PADDED, "padded gradient", *PACKED, *CAUSAL, "bfloat16 state"}

    def test_the_example_of_an_encoder_and_a_decoder(self):
        cfg = example("reverse_digits").CFG
        report = jf.check(make(jf.init_transformer, cfg), TOKENS % 10, cfg, context=normal(2, 4, cfg.d_model))
        assert not skipped(report) and not report.without_gradient and "params.encoder.stack" in str(report)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"key": 0}, "dropout"),
        ({"fsdp": "data"}, "needs mesh="),
        ({"masks": None}, "'masks'"),
        ({"token_types": TOKENS}, "whole model"),
        ({"context_mask": jf.Mask(pairs=np.ones((7, 3), bool))}, "got pairs"),
        ({"mask": jf.Mask(np.arange(7) < 1)}, "2 real tokens"),
        ({"mask": jf.Mask(np.ones(6, bool))}, "one entry per token"),
        ({"params": jf.FeedForwardParams(None, None)}, "put it in a block"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jf.check(**{"params": block_of(Partial(running_sum)), "x": X, "cfg": ONE} | keywords)


ONE_OF_EACH = {re.split("For|Model|Encoder", name)[0]: (name, settings) for name, settings in reversed(TINY)}
assert len(ONE_OF_EACH) == len(FAMILIES)


@pytest.mark.torch
@pytest.mark.parametrize(("name", "settings"), ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_published_families(tmp_path, name, settings):
    tiny(name, settings, tmp_path)
    params, cfg = jf.from_pretrained(tmp_path, task_head=has_task(name))
    inputs = Inputs(params, cfg)
    report = jf.check(params, inputs.x, cfg, **inputs.ours, **inputs.context(params, cfg))
    assert ("decoded" in skipped(report)) == (not cfg.causal)
    choosing_biases = [f"stack.blocks.{layer}.ffn.routing" for layer in (2, 3)] if "n_group" in settings else []
    assert list(report.without_gradient) == choosing_biases
