"""A whole model: embedding, stack and head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import ArrayLike, Float, Integer

from jaxformer._core import checks, parts
from jaxformer.blocks import StackParams
from jaxformer.config import Config, read_input
from jaxformer.embedding import (
    EmbeddingParams,
    as_array,
    check_ids,
    embedding_reads_positions,
    init_embedding,
    run_embedding,
)
from jaxformer.layers import site
from jaxformer.layers.dropout import split_key
from jaxformer.layers.ffn import ACTIVATIONS
from jaxformer.layers.linear import Linear, affine, normal, project
from jaxformer.layers.norms import Norm, normalize
from jaxformer.layers.scope import Options, Scope
from jaxformer.layers.taps import NO_PROBE, Probe, Taps, compiled
from jaxformer.masks import Mask
from jaxformer.sharding import layouts
from jaxformer.stacks import Captures, final_norm, init_stack, run_stack


@parts.part
class HeadParams(struct.PyTreeNode):
    """`kernel` [d_model, vocab], None when tied to the token table, and `bias`. `transform` and `norm` are BERT's."""

    transform: Linear | None = parts.slot(Linear, "embed", "embed", default=None)
    norm: Norm | None = parts.slot(Norm, "embed", default=None)
    kernel: Array | None = parts.array("embed", "vocab", default=None)
    bias: Array | None = parts.array("vocab", default=None)


@parts.part
class TransformerParams(struct.PyTreeNode):
    """A model over tokens. `head` is None in an encoder that has no logits. Either end may be a part of your own."""

    embedding: Any = parts.slot(EmbeddingParams)
    stack: StackParams = parts.slot(StackParams)
    head: Any = parts.slot(HeadParams)


def init_transformer(key: Array, cfg: Config) -> TransformerParams:
    """The parts as in `init_embedding` and `init_stack`. The head's kernel has deviation 1 / (4 √d_model), so the
    first loss is near log(vocab_size)."""
    keys = jax.random.split(key, 3)
    embedding = init_embedding(keys[0], cfg)
    shape = embedding.tokens.shape[::-1]
    head = HeadParams(
        kernel=None if cfg.tie_embeddings else normal(keys[2], shape, cfg.d_model**-0.5 / 4, cfg.param_dtype),
        bias=jnp.zeros(shape[1], cfg.param_dtype) if cfg.use_bias else None,
    )
    return TransformerParams(embedding, init_stack(keys[1], cfg), head)


def encode(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
) -> Float[Array, "*batch length d_model"]:
    """Hidden states: `embed`, then `stack`. The keywords are theirs."""
    options = Options(mask, bias, positions, key, cond, token_types)
    return probed_model(NO_PROBE, params, tokens, cfg, options, logits=False)[0]


def transformer(
    params: TransformerParams,
    tokens: Integer[ArrayLike, "*batch length"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    token_types: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
) -> Float[Array, "*batch length vocab"]:
    """Logits: `encode`, then the head. Padded rows are zeros.

    >>> cfg = Config(d_model=8, num_heads=2, vocab_size=11)
    >>> transformer(init_transformer(jax.random.key(0), cfg), jnp.array([[3, 1, 4]]), cfg).shape
    (1, 3, 11)
    """
    options = Options(mask, bias, positions, key, cond, token_types)
    return probed_model(NO_PROBE, params, tokens, cfg, options, logits=True)[0]


@jax.jit
def unembed(
    params: TransformerParams, h: Float[ArrayLike, "*batch d_model"], cfg: Config, *, cond: Any = None
) -> Float[Array, "*batch vocab"]:
    """The final norm and the head, on any point of the residual stream: the logit lens (nostalgebraist, 2020).

    `h` may have any leading axes, such as the layer axis of what `trace` captures.
    """
    checks.instance("params", params, TransformerParams)
    h, options = read_input(h, cfg, name="h"), Options(cond=cond)
    options.refuse_unread(params, cfg)
    scope = Scope.open(cfg, h.shape[:-1], options)
    return run_head(params, final_norm(params.stack, h, scope), scope)


def check_tokens(params: Any, tokens: Any, options: Options) -> None:
    checks.instance("params", params, TransformerParams)
    check_ids(params.embedding, tokens, options.checked())


def probed_model(
    probe: Probe, params: Any, tokens: Any, cfg: Config, options: Options, *, logits: bool
) -> tuple[Array, Captures]:
    check_tokens(params, tokens, options)
    return compiled(_model, probe, logits=logits)(params, as_array(tokens), cfg, options)


def _model(taps: Taps, params: TransformerParams, tokens: Any, cfg: Config, options: Options, *, logits: bool) -> Array:
    embedding_key, stack_key = split_key(options.key, 2)
    x, scope = run_embedding(params.embedding, tokens, cfg, options._replace(key=embedding_key), taps)
    options.refuse_unread(params, cfg, embedding_reads_positions=embedding_reads_positions(params.embedding, cfg))
    scope = scope.replace(key=stack_key)
    x = run_stack(params.stack, x, scope, options.bias)
    return run_head(params, x, scope) if logits else x


def run_head(params: TransformerParams, x: Array, scope: Scope) -> Array:
    head, cfg, scope = params.head, scope.cfg, scope.at("head", layer=scope.cfg.num_layers)
    if head is None:
        raise ValueError("params.head is None, so this model has no logits: use encode for its hidden states")
    if callable(head):  # It may pool over the tokens.
        out = site.call(head, x, scope)
        return scope.clear(out) if out.shape[:-1] == x.shape[:-1] else out
    if isinstance(head, Linear):
        head = HeadParams(kernel=head.kernel, bias=head.bias)
    checks.instance("params.head", head, HeadParams)
    if head.transform is not None:
        transform = jax.tree.map(layouts.gathered, head.transform)
        x = project(transform, layouts.keep_whole(x), scope.at("transform"))
        x = ACTIVATIONS[cfg.head_activation or cfg.activation](x)
    x = layouts.keep_whole(normalize(head.norm, x, scope.at("norm")))
    return scope.clear(affine(Linear(_head_kernel(params.embedding, head), head.bias), x))


def _head_kernel(embedding: Any, head: HeadParams) -> Array:
    if head.kernel is not None:
        return layouts.gathered(head.kernel)
    if not hasattr(embedding, "tokens"):
        raise ValueError(f"the head is tied to the token table, but the {type(embedding).__name__} has no `tokens`")
    return layouts.gathered(embedding.tokens).T
