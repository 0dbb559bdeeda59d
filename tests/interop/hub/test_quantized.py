"""MXFP4 and block-scaled FP8 files, against the same weights dequantised by PyTorch or Transformers."""

import json
import shutil

import chex
import jax.numpy as jnp
import pytest
from interop.hub.tiny_models import DELTA, GPT_OSS, LATENT, SHARED, Inputs, tiny

import jaxformer as jf

pytestmark = pytest.mark.torch
BLOCK = [8, 12]  # Most weights end in a part of a block, as DeepSeek's do.
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def in_fp8(name, weight, are_powers=False):
    """The tensors to store for a weight, and the values that they stand for."""
    import torch

    if not name.endswith(("_proj.weight", "_mqa.weight", "_proj")):
        return {name: weight}, weight
    *experts, rows, columns = weight.shape
    scales = 0.001 + 0.002 * torch.rand(*experts, -(-rows // BLOCK[0]), -(-columns // BLOCK[1]))
    scales = scales.to(torch.float8_e8m0fnu) if are_powers else scales
    spread = scales.float().repeat_interleave(BLOCK[0], -2).repeat_interleave(BLOCK[1], -1)[..., :rows, :columns]
    values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, values.float() * spread


def in_mxfp4(name, weight):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith("_proj"):
        return {name: weight}, weight
    count, d_in, d_out = weight.shape
    blocks = torch.randint(0, 256, (count, d_out, d_in // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def write_both(tmp_path, name, settings, quantize, config, *, damage=lambda tensors: None, **saving):
    """The folders "plain" and "quantized", which hold the same numbers."""
    from safetensors.torch import load_file, save_file

    model = tiny(name, settings, tmp_path / "plain", **saving)
    shutil.copytree(tmp_path / "plain", tmp_path / "quantized")
    stored, plain = {}, {}
    for tensor, weight in load_file(tmp_path / "plain/model.safetensors").items():
        entries, plain[tensor] = quantize(tensor, weight.clone())
        stored |= entries
    assert len(stored) > len(plain)
    damage(stored)
    for folder, tensors in (("plain", plain), ("quantized", stored)):
        save_file({name: x.contiguous() for name, x in tensors.items()}, tmp_path / folder / "model.safetensors")
    path = tmp_path / "quantized/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return type(model)


@pytest.mark.parametrize(
    ("name", "settings", "quantize", "config", "as_published"),
    [
        ("DeepseekV3ForCausalLM", LATENT, in_fp8, FP8, True),
        ("Qwen3_5MoeForCausalLM", DELTA | SHARED, lambda *args: in_fp8(*args, are_powers=True), FP8, False),
        ("GptOssForCausalLM", GPT_OSS, in_mxfp4, MXFP4, True),
    ],
    ids=["fp8", "fp8 with joined experts and exponents as scales", "mxfp4"],
)
def test_weights_are_dequantised_exactly(tmp_path, monkeypatch, name, settings, quantize, config, as_published):
    kind = write_both(tmp_path, name, settings, quantize, config, save_original_format=as_published)
    monkeypatch.setattr("jaxformer.storage.tensor_files._PIECE", 100)  # So that pieces end inside blocks.
    for dtype in (jnp.bfloat16, jnp.float32):
        params, cfg = jf.from_pretrained(tmp_path / "quantized", dtype=dtype)
        chex.assert_trees_all_equal(params, jf.from_pretrained(tmp_path / "plain", dtype=dtype)[0], strict=True)
    jf.save_pretrained(tmp_path / "out", params, cfg, like=tmp_path / "quantized")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    Inputs(params, cfg).agree(params, cfg, kind.from_pretrained(tmp_path / "out", attn_implementation="eager"))


SCALES = "model.layers.0.self_attn.o_proj.weight_scale_inv"


@pytest.mark.parametrize(
    ("config", "damage", "message"),
    [
        (FP8, lambda tensors: tensors.pop(SCALES), r"o_proj.weight_scale_inv is missing"),
        (FP8 | {"weight_block_size": [128, 128]}, len, r"scale_inv is F32 \(\d+, \d+\), but must be .* \(1, 1\)"),
        (FP8 | {"weight_block_size": None}, len, "weight_block_size=None is not implemented"),
        (FP8 | {"activation_scheme": "static"}, len, "activation_scheme='static' is not implemented"),
        ({"quant_method": "gptq"}, len, "quantization_config with quant_method=.gptq.* is not implemented"),
        (None, len, "has dtype F8_E4M3"),
    ],
)
def test_what_cannot_be_dequantised_is_refused(tmp_path, config, damage, message):
    write_both(tmp_path, "DeepseekV3ForCausalLM", LATENT, in_fp8, config, damage=damage)
    with pytest.raises(ValueError, match=message):
        jf.from_pretrained(tmp_path / "quantized")
