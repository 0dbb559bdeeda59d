"""`check` fails on planted faults, in the right modes and at the right part, and passes on all that we ship."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from helpers import SMALL, example, make, mesh_of, normal, strict, token_ids
from interop.hub.test_families import TINY
from interop.hub.tiny_models import Inputs, has_task, tiny
from jax.tree_util import Partial

import jaxformer as jf
from jaxformer.interop.hub.families import FAMILIES

CFG = SMALL.replace(norm_placement="pre", positions="rope")
ONE = CFG.replace(num_layers=1)
X, TOKENS = normal(2, 7, 16), token_ids(2, 7)
PADDED = ("padded left", "padded right", "padded middle")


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
    assert lines[6].startswith("packed FAILED") and lines[6].endswith("first at ffn")
    assert lines[9] == "2 sequences of 7 tokens. Tolerance: 2e-05."


@pytest.mark.slow
class TestPlantedFaults:
    def test_a_look_at_the_next_token(self):
        report = jf.check(block_of(Partial(next_token)), X, ONE)
        assert failures(report) == dict.fromkeys(["padded middle", "packed", "causal", "decoded"], "ffn")

    def test_a_mean_over_rows_shows_from_one_constant_row(self):
        report = jf.check(Partial(lambda h: h + h.mean(axis=0)), np.ones((7, 16), np.float32), ONE)
        assert failures(report) == dict.fromkeys(["batched", *PADDED, "packed", "decoded"], "the block itself")

    def test_a_wrapper_is_at_fault_and_not_the_attention_in_it(self):
        class Wrapper(struct.PyTreeNode):
            inner: jf.AttentionParams

            def __call__(self, h, *, site):
                return site.apply(self.inner, h + shifted(h))

        report = jf.check(jf.modify(make(jf.init_block, ONE), "attention", Wrapper), X, ONE)
        # Padding reaches a part as zeros, so the shift is right where it comes first.
        assert failures(report) == dict.fromkeys(["padded middle", "packed", "decoded"], "attention")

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

    def test_a_gate_at_zero_hides_a_fault_and_its_weights_are_listed(self):
        class Gated(struct.PyTreeNode):
            gate: jax.Array
            inner: Shift
            count: jax.Array

            def __call__(self, h, *, site):
                return self.gate * site.apply(self.inner, h)

        def layers(*gates):
            blocks = [block_of(Gated(jnp.float32(gate), Shift(jnp.ones(16)), jnp.int32(0))) for gate in gates]
            return jf.StackParams(jf.stack_layers(blocks))

        cfg = CFG.replace(scan_layers=True)
        report = jf.check(layers(0, 0), X, cfg)
        assert report and report.without_gradient == ["blocks.*.ffn.inner"] and "  blocks.*.ffn.inner" in str(report)
        report = jf.check(layers(0, 1), X, cfg)
        assert not report and report.without_gradient == ["blocks.0.ffn.inner"]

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
        assert failures(report) == dict.fromkeys([*PADDED, "packed", "decoded"])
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
        assert skipped(report) == {"padded middle"} and len(report.remarks) == 1

    def test_weights_that_are_split_over_a_mesh(self):
        cfg = ONE.replace(num_kv_heads=None)
        params, mesh = jf.modify(make(jf.init_block, cfg), "attention", lambda _: None), mesh_of((2, 2))
        with jax.set_mesh(mesh):
            params = jax.device_put(params, jf.partition_specs(params, cfg, mesh, fsdp="data", tensor="model"))
            report = jf.check(params, jax.device_put(X, jax.P("data")), cfg)
        assert not skipped(report) and report.without_gradient == ["attention_norm"]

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
        assert skipped(jf.check(params, x, cfg, positions=3 * np.arange(7), **keywords)) == {"decoded"}

    def test_a_bias_and_pairs_move_with_the_tokens(self):
        mask = jf.Mask(pairs=normal(7, 7) > -1)
        report = jf.check(make(jf.init_block, ONE), X, ONE, bias=normal(2, 4, 7, 7), mask=mask)
        assert skipped(report) == {"decoded"}

    def test_cond_is_shared_per_row_or_per_token(self):
        def modulated(h, *, site):
            return h * site.cond["rate"] * site.cond["row"][..., None, :] + site.cond["token"]

        cond = {"rate": 0.5, "row": normal(3, 2, 16), "token": normal(1, 2, 7, 16)}
        report = jf.check(block_of(Partial(modulated)), normal(3, 2, 7, 16), ONE, cond=cond)
        assert not skipped(report) and "cond['row'] was read as per row" in str(report)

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
        assert skipped(report) == {"padded middle", "packed", "causal", "decoded"}

    @pytest.mark.parametrize("name", ["gated_attention", "logit_lens", "stochastic_depth"])
    def test_examples_of_language_models(self, name):
        module = example(name)
        assert not skipped(jf.check(module.init(jax.random.key(0), module.CFG), TOKENS % 10, module.CFG))

    def test_the_example_of_diffusion(self):
        module = example("diffusion")
        report = jf.check(make(module.init, module.CFG), X, module.CFG, cond=normal(2, 1, 16))
        assert skipped(report) == {"causal", "decoded"} and not report.without_gradient

    def test_a_new_lora(self):
        params = jf.add_lora(
            jax.random.key(0), make(jf.init_transformer, ONE), "stack.blocks.*.attention.value", rank=4
        )
        report = jf.check(params, TOKENS, ONE)
        assert not skipped(report) and report.without_gradient == ["stack.blocks.0.attention.value.down"]

    def test_the_example_of_vision(self):
        module = example("vision")
        report = jf.check(module.init(jax.random.key(0)), module.make_batch(0, 1)[0][0], module.CFG)
        assert skipped(report) == {*PADDED, "packed", "causal", "decoded"}

    def test_the_example_of_an_encoder_and_a_decoder(self):
        cfg = example("reverse_digits").CFG
        report = jf.check(make(jf.init_transformer, cfg), TOKENS % 10, cfg, context=normal(2, 4, cfg.d_model))
        assert not skipped(report) and not report.without_gradient and "params.encoder.stack" in str(report)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"key": 0}, "dropout"),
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
