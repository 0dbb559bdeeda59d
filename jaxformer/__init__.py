"""The Transformer block as pure, jit-compiled JAX functions over pytrees."""

from jaxformer.analysis.summary import summary
from jaxformer.analysis.surgery import modify
from jaxformer.analysis.tracing import trace
from jaxformer.blocks import BlockParams, StackParams, init_block, residual
from jaxformer.config import Config, RopeScaling
from jaxformer.decoding.cache import Cache, init_cache
from jaxformer.decoding.sampling import generate
from jaxformer.decoding.step import decode, decode_stack
from jaxformer.embedding import EmbeddingParams, embed, init_embedding
from jaxformer.interop.hub.reading import from_pretrained
from jaxformer.interop.pytorch import from_torch, to_torch_state
from jaxformer.kernels.dispatch import attention
from jaxformer.kernels.registry import which_backend
from jaxformer.layers.ffn import FeedForwardParams, feed_forward, init_feed_forward
from jaxformer.layers.linear import Linear, init_linear, linear
from jaxformer.layers.multi_head import AttentionParams, init_attention, multi_head_attention
from jaxformer.layers.norms import Norm, Scale, init_norm, layer_norm, rms_norm
from jaxformer.layers.positions import rope, sinusoidal_encoding
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.layers.site import Site
from jaxformer.masks import Mask
from jaxformer.model import HeadParams, TransformerParams, encode, init_transformer, transformer, unembed
from jaxformer.sharding.specs import init_sharded, partition_specs
from jaxformer.stacking import stack_layers, unstack_layers
from jaxformer.stacks import block, init_stack, stack
from jaxformer.storage import export as _export  # noqa: F401
from jaxformer.storage.format import load, save

__all__ = [
    "AttentionParams",
    "BlockParams",
    "Cache",
    "Config",
    "EmbeddingParams",
    "FeedForwardParams",
    "HeadParams",
    "Linear",
    "Mask",
    "Norm",
    "RelativeBias",
    "RopeScaling",
    "Scale",
    "Site",
    "StackParams",
    "TransformerParams",
    "attention",
    "block",
    "decode",
    "decode_stack",
    "embed",
    "encode",
    "feed_forward",
    "from_pretrained",
    "from_torch",
    "generate",
    "init_attention",
    "init_block",
    "init_cache",
    "init_embedding",
    "init_feed_forward",
    "init_linear",
    "init_norm",
    "init_sharded",
    "init_stack",
    "init_transformer",
    "layer_norm",
    "linear",
    "load",
    "modify",
    "multi_head_attention",
    "partition_specs",
    "residual",
    "rms_norm",
    "rope",
    "save",
    "sinusoidal_encoding",
    "stack",
    "stack_layers",
    "summary",
    "to_torch_state",
    "trace",
    "transformer",
    "unembed",
    "unstack_layers",
    "which_backend",
]
