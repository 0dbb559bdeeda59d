"""Cases that repeat a costly test for one more family, seed, size or combination. CI leaves them out, to save time.

Each entry is a test's name, with a pattern for the ids of those cases. A test must keep a case that CI runs.
"""

import collections
import re

REPEATS = {
    # Families. Each is still compared with Transformers, in its outputs, gradients and decoding.
    "test_published_families": r"^(?!(Llama|ViT|Bert)$)",
    "test_whole_packed_and_decoded_both_looped_and_scanned": r"^(?!Qwen3_5Moe|(Gemma4|DeepseekV3)ForCausalLM0)",
    "test_published_models": r"bert-base|roberta|SmolLM2",
    "test_published_models_under_their_own_settings": r"bart-large|gpt2",
    "test_greedy_penalised_and_beam_output": r"gpt2",
    # Seeds, mixers and bits.
    "test_the_default_run_learns_to_copy": r"seed=[1-4]|float16",
    "test_other_mixers_learn_to_copy": r"latent|mamba2",
    "test_on_a_mesh_as_on_one_device": r"^(?!odd experts-length.*Explicit|sharing-batch.*Auto)",
    "test_against_a_twin": (
        r"^(?!(remembering|attending|mixing)-(Explicit batch|Auto length)|(hybrid|sparse_attention)-Explicit batch"
        r"|lora).*(Explicit|Auto)|d hybrid-in_b|^mixing-(padded|in_beams|scanned|twice)|^mixing in windows-in_beams"
    ),
    "test_in_bfloat16": r"^(?!mixing|kda|stick)",
    "test_extreme_decays_in_other_forms": r"-(erase|delta writes)$",
    "test_check_passes_and_finds_a_gradient_for_each_weight": r"hybrid|sharing",
    "test_under_strict_settings_and_in_bfloat16": r"sharing",
    "test_faults_from_a_seed": r"^(?!0$)",
    "test_examples_of_language_models": r"^(?!agent_memory)",
    "test_examples_of_parts_pass_the_check_and_count": r"^(?!sparse_att|compressed|rg_lru|stick)",
    "test_examples_that_learn": r"^(?!diffusion|agent_memory)",
    "test_experiments": r"^(copy_lengths|norm_placement|positions|parity|recall|mup)",
    "test_the_coordinate_check_tells_mup_from_the_standard_rules": r"muon|settings4",
    "test_real_sizes": r"5000.*channels",
    "test_each_learns_from_scratch_in_bfloat16": r"mamba2|latent",
    "test_logits_gradients_and_the_last_cache": r"rope|function",
    "test_outputs_and_gradients": r"(row_by_row|top_tokens|product)-length|(bare_arrays|pair_bias)-batch",
    "test_lora_over_a_quantized_base_in_microbatches_on_a_tensor_axis": r"Auto",
    "test_unlike_layers_whole_traced_and_decoded": r"pattern0-7",
    "test_generation_on_a_mesh": r"learned-explicit|alibi-auto",
    "test_on_a_mesh_the_bases_are_split_as_before": r"Explicit-8",
    "test_beams_on_a_mesh": r"Auto",
    "test_on_a_mesh_with_and_without_vmap": r"bfloat16.*loop|float32.*batches",
    "test_no_float_copy_of_all_the_kernels_in_generating_or_training": r"8",
    "test_experts_and_an_encoder_in_every_way_of_decoding": r"8",
    "test_a_wrapper_in_every_slot_of_an_encoder_decoder_changes_nothing": r"False",
    "test_state_is_made_sharded_and_falls_as_one_over_devices": r"2-False",
    # Kernels. A learned score function takes every step that a fixed one does.
    "test_hidden_pairs_reach_no_derivative": r"False|second grad",
    "test_masks": r"False|window",
    "test_a_mesh": r"dense|1, 2, 4|2, 1, 2",
    "test_second_derivatives_take_linear_memory": r"forward over",
    "test_any_backward_pass_follows_any_forward_pass": r"^valid",
    "test_every_derivative_with_a_rule_a_score_and_the_logsumexp": r"^grad-tiled",
    "test_every_leaf_of_a_model_on_16384_tokens": r"splash|dense|stock-tiled",
    "test_tiles_and_grouped_heads_are_as_exact_as_dense": r"-float16",
    "test_masks_in_pairs": r"mosaic|splash|dense",
    "test_no_mask_each_one_and_all": r"^[a-z]+-mosaic",
    "test_masks_across_many_tiles": r"mosaic|^(window|valid)-",
    "test_awkward_lengths": r"(63|100|257|513)-mosaic",
    "test_queries_are_the_last_positions": r"(270-530|300-9)-mosaic",
    "test_transforms_agree_with_dense": r"(grad_of_grad|grad_of_jvp|hessian|jacfwd|jacrev|vmap_q|scan)-(?!tiled)",
    "test_strict_settings": r"mosaic",
    "test_sharded_over_batch_and_heads": r"Manual-mosaic",
    "test_score_functions": r"graph|coordinates|halves|relative|ties|without_the_product",
    # The GPU's compiler.
    "test_each_dtype_and_width_both_ways": r"^bfloat16-(32|96)|^float16-(64|96|128)|float32-(32|64|128)",
    "test_every_operation_that_it_accepts": r"fade|graph|coordinates|halves|relative|ties|without_the_product",
    "test_cudnn_builds_its_plans_both_ways": r"(packed|grouped|pairs|bias).*blackwell",
    "test_fsdp_with_tensor_parallelism_on_eight_cards": r"auto",
    "test_experts_have_no_branch_and_no_loop": r"float32",
    "test_the_copy_task_trains_and_decodes": r"^float16",
    "test_lora_over_quantized_weights_trains_and_decodes": r"8",
    "test_scanned_layers_with_a_learned_score_on_eight_cards": r"auto",
}


def mark(items, *, are_all_tests):
    """Give those cases the mark `exhaustive`. With all the tests at hand, check that the table still fits them."""
    verdicts = collections.defaultdict(set)
    for item in items:
        name, _, case = item.name.removesuffix("]").partition("[")
        if name in REPEATS:
            is_repeat = bool(re.search(REPEATS[name], case))
            verdicts[name].add(is_repeat)
            if is_repeat:
                item.add_marker("exhaustive")
    if are_all_tests:
        stale = [name for name in REPEATS if verdicts[name] != {True, False}]
        assert not stale, f"in tests/exhaustive.py, these match no case or every case: {stale}"
