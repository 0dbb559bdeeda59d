"""The Transformer block as pure, jit-compiled JAX functions over pytrees."""

from jaxformer.blocks import BlockParams, StackParams, block, init_block, init_stack, residual, stack
from jaxformer.config import Config, RopeScaling
from jaxformer.depth import stack_layers, unstack_layers
from jaxformer.embedding import EmbeddingParams, embed, init_embedding
from jaxformer.kernels.choice import which_backend
from jaxformer.kernels.dispatch import attention
from jaxformer.layers.ffn import FeedForwardParams, feed_forward, init_feed_forward
from jaxformer.layers.linear import Linear, init_linear, linear
from jaxformer.layers.multi_head import AttentionParams, init_attention, multi_head_attention
from jaxformer.layers.norms import Norm, init_norm, layer_norm, rms_norm
from jaxformer.layers.positions import rope, sinusoidal_encoding
from jaxformer.masks import Mask
from jaxformer.model import HeadParams, TransformerParams, encode, init_transformer, transformer
from jaxformer.interop.pytorch import from_torch, to_torch_state
