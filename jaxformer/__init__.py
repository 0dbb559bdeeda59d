"""The Transformer block as pure, jit-compiled JAX functions over pytrees.

Import it with `import jaxformer as jf`. A `Config` holds a model's settings. An `init_…` function, such as
`init_block`, creates the parameters. A function such as `block` applies them, and is called as `f(params, x, cfg)`.

Parameters are parts: frozen dataclasses of arrays, with `None` for an absent part. They print as shapes, and their
`replace` method returns a changed copy. Activations are `[*batch, length, d_model]`, with any number of batch axes or
none.

Start with `block` for one layer, `transformer` for a whole model and `generate` for sampling. Losses and the training
step are in `jaxformer.training`. Tasks and sweeps are in `jaxformer.study`.
"""

from jaxformer._core.parts import Part, field
from jaxformer._core.roles import roles
from jaxformer.analysis.checking.check import check
from jaxformer.analysis.checking.report import Report as _Report
from jaxformer.analysis.checking.report import Result as _Result
from jaxformer.analysis.cost import cost
from jaxformer.analysis.summary import summary
from jaxformer.analysis.tracing import trace
from jaxformer.decoding.beams import beam_search
from jaxformer.decoding.context import cache_context
from jaxformer.decoding.generate import Generation, generate, stream
from jaxformer.decoding.init_cache import init_cache
from jaxformer.decoding.step import decode, decode_stack
from jaxformer.inputs.config import Config
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.positions import rope, sinusoidal_encoding
from jaxformer.inputs.rope_scaling import LinearScaling, ProportionalScaling, RopeScaling, YarnScaling
from jaxformer.interop.hub.generation import PublishedRules as _PublishedRules
from jaxformer.interop.hub.info import pretrained_info
from jaxformer.interop.hub.reading import from_pretrained
from jaxformer.interop.hub.writing import save_pretrained
from jaxformer.interop.pytorch import from_torch, to_torch_state
from jaxformer.kernels.dispatch import attention
from jaxformer.kernels.linear import linear_attention
from jaxformer.kernels.registry import which_backend
from jaxformer.layers.attention import AttentionParams, init_attention, multi_head_attention
from jaxformer.layers.convolution import Convolution
from jaxformer.layers.experts import Experts
from jaxformer.layers.ffn import FeedForwardParams, feed_forward, init_feed_forward
from jaxformer.layers.gated_delta import GatedDelta, init_gated_delta
from jaxformer.layers.latent_attention import LatentAttention, init_latent_attention
from jaxformer.layers.linear import Linear, init_linear, linear
from jaxformer.layers.lora import LoRA
from jaxformer.layers.mamba2 import Mamba2, init_mamba2
from jaxformer.layers.norms import Norm, Scale, init_norm, layer_norm, rms_norm
from jaxformer.layers.quantized import Quantized
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.layers.routing import Routing
from jaxformer.layers.short_conv import ShortConv, init_short_conv
from jaxformer.models.adapters import add_lora, dequantize, merge_lora, quantize
from jaxformer.models.block import BlockParams, block, init_block, residual
from jaxformer.models.embedding import EmbeddingParams, embed, init_embedding
from jaxformer.models.gemma4 import PerLayerBlock, PerLayerEmbedding, SharingAttention
from jaxformer.models.heads import HeadParams, TaskHead, pool
from jaxformer.models.images_and_audio import Frames, Patches, init_frames, init_patches
from jaxformer.models.modify import modify
from jaxformer.models.sharding import init_sharded, partition_specs
from jaxformer.models.stack import StackParams, init_stack, stack
from jaxformer.models.stacked_layers import stack_layers, unstack_layers
from jaxformer.models.transformer import (
    TransformerParams,
    encode,
    encode_source,
    init_transformer,
    transformer,
    unembed,
)
from jaxformer.site.cache import Cache
from jaxformer.site.foreign import per_token
from jaxformer.site.site import Site
from jaxformer.storage import export as _export  # noqa: F401
from jaxformer.storage import old_pickles as _old_pickles
from jaxformer.storage.format import load, save

__version__ = "0.2.0"

__all__ = [
    "AttentionParams",
    "BlockParams",
    "Cache",
    "Config",
    "Convolution",
    "EmbeddingParams",
    "Experts",
    "FeedForwardParams",
    "Frames",
    "GatedDelta",
    "Generation",
    "HeadParams",
    "LatentAttention",
    "Linear",
    "LinearScaling",
    "LoRA",
    "Mamba2",
    "Mask",
    "Norm",
    "Part",
    "Patches",
    "PerLayerBlock",
    "PerLayerEmbedding",
    "ProportionalScaling",
    "Quantized",
    "RelativeBias",
    "RopeScaling",
    "Routing",
    "Scale",
    "SharingAttention",
    "ShortConv",
    "Site",
    "StackParams",
    "TaskHead",
    "TransformerParams",
    "YarnScaling",
    "add_lora",
    "attention",
    "beam_search",
    "block",
    "cache_context",
    "check",
    "cost",
    "decode",
    "decode_stack",
    "dequantize",
    "embed",
    "encode",
    "encode_source",
    "feed_forward",
    "field",
    "from_pretrained",
    "from_torch",
    "generate",
    "init_attention",
    "init_block",
    "init_cache",
    "init_embedding",
    "init_feed_forward",
    "init_frames",
    "init_gated_delta",
    "init_latent_attention",
    "init_linear",
    "init_mamba2",
    "init_norm",
    "init_patches",
    "init_sharded",
    "init_short_conv",
    "init_stack",
    "init_transformer",
    "layer_norm",
    "linear",
    "linear_attention",
    "load",
    "merge_lora",
    "modify",
    "multi_head_attention",
    "partition_specs",
    "per_token",
    "pool",
    "pretrained_info",
    "quantize",
    "residual",
    "rms_norm",
    "roles",
    "rope",
    "save",
    "save_pretrained",
    "sinusoidal_encoding",
    "stack",
    "stack_layers",
    "stream",
    "summary",
    "to_torch_state",
    "trace",
    "transformer",
    "unembed",
    "unstack_layers",
    "which_backend",
]


_PICKLED = {kind.__name__: kind for kind in (_PublishedRules, _Report, _Result)}
_old_pickles.install({name: globals()[name] for name in __all__} | _PICKLED)
