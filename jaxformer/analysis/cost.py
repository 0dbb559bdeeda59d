"""`cost`: weights, FLOPs and state, found by tracing a model on shapes."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxformer._core import checks, counting, parts, static_leaves
from jaxformer._core.dtypes import floats_of
from jaxformer._core.products import Place, flops_by_place
from jaxformer.analysis.summary import as_table
from jaxformer.decoding.context import remembered
from jaxformer.decoding.init_cache import groups_for
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, of_one_layer, period
from jaxformer.layers.quantized import Quantized
from jaxformer.models.block import BlockParams
from jaxformer.models.embedding import Signal, our_embedding
from jaxformer.models.stack import StackParams, stack
from jaxformer.models.stacked_layers import read_layers, unstack_layers
from jaxformer.models.transformer import TransformerParams, encode, encode_source, transformer
from jaxformer.site import cache as caches
from jaxformer.site import slots

Name = tuple[str, str]  # Of a row: a path, and the class of the part there.
_ENCODER = "encoder"


class PartCost(NamedTuple):
    """One row of the table."""

    path: str
    part: str
    params: int
    flops: float
    state_bytes: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class Cost:
    """What `cost` returns. It prints as a table."""

    params: int
    flops: float
    rows: list[PartCost]
    why_no_state: str | None

    @property
    def state_bytes(self) -> int:
        if self.why_no_state is not None:
            raise ValueError(f"cost cannot count this model's state_bytes: {self.why_no_state}")
        return sum(row.state_bytes or 0 for row in self.rows)

    def __repr__(self) -> str:
        total = PartCost("total", "", self.params, self.flops, None if self.why_no_state else self.state_bytes)
        cells = [("path", "part", "params", "flops", "state_bytes")]
        for row in (*self.rows, total):
            state = "-" if row.state_bytes is None else f"{row.state_bytes:,}"
            cells.append((row.path, row.part, f"{row.params:,}", f"{row.flops:,.0f}", state))
        return as_table(cells, "<<>>>")


def cost(params: Any, cfg: Config, *, length: int, inputs: Any = None, cond: Any = None, context: Any = None) -> Cost:
    """Count a model's weights, its FLOPs for each token, and the state that it needs to decode.

    The model is traced on shapes, and nothing is computed. So parts of your own are counted like the built-in ones.
    The figures do not depend on `scan_layers`, `remat` or `backend`.

    FLOPs are those of the forward pass's matrix products, at 2 for a multiply-add. Elementwise work is left out, and a
    short convolution is such work. A loop counts each turn. Where a kernel does more than it must, the definition
    counts:

    - Attention and `site.map_queries` count the pairs that causality and the window leave.
    - Experts count those that a token chooses.
    - Linear attention counts its recurrence: a product with the state for each read, write and erasure.

    Args:
        params: A `TransformerParams`, a `StackParams` or one block. Shapes from `jax.eval_shape` will do.
        cfg: The model's settings.
        length: The number of tokens in the sequence. An encoder-decoder also gets a source of this length.
        inputs: One sequence's input, or its shape, with no batch axis. Give it if an embedding of your own takes
            something other than token ids. For an encoder-decoder it is the source, which may have another length.
        cond: The conditioning for that sequence, if a part reads `site.cond`. Give it as for a call with no batch axis.
        context: Likewise, what cross-attention attends to in a model with no encoder. The default is
            `[length, d_model]`.

    Returns:
        A report that prints as a table by part. Its `params` is the number of weights. Its `flops` are those of one
        sequence, divided by `length`. Its `state_bytes` is the least cache that the sequence needs: the keys, values
        and states that parts keep through their site. Reading that raises `ValueError` if the model cannot be decoded,
        as when it is not causal. Its `rows` hold the lines of the table.

    Raises:
        ValueError: If a part does work that cannot be counted. Examples are a `while_loop` round a matrix product, a
            Pallas kernel, an FFT and a callback.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=64, num_heads=4, num_layers=2, vocab_size=100, causal=True, window=32)
        >>> shapes = jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg)
        >>> cost = jf.cost(shapes, cfg, length=1000)
        >>> cost.params, round(cost.flops), cost.state_bytes
        (112868, 225538, 32768)
    """
    checks.instance("cfg", cfg, Config)
    length = checks.positive_int("length", length, checks.MOST_TOKENS)
    if not isinstance(params, TransformerParams | StackParams):
        if slots.is_mix_up(params, BlockParams):
            raise TypeError(f"cost takes a TransformerParams, a StackParams or one block, got {type(params).__name__}")
        params, cfg = StackParams((params,), None), of_one_layer(cfg).replace(num_layers=1, scan_layers=False)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        params, cfg = _plain(params, cfg)
        inputs, cond, context = _shapes((inputs, cond, context))
        flops, context = _flops(params, cfg, length, inputs, cond, context)
        try:
            state, why_no_state = _state_bytes(params, cfg, length, entry.given(cond=cond, context=context)), None
        except (ValueError, TypeError) as error:
            state, why_no_state = collections.Counter(), str(error)

    weights = collections.Counter[Name]()
    for name, part in _named_parts(params):
        weights[name] += _weights(part)
    rows = [
        PartCost(*name, weights[name], flops[name] / length, None if why_no_state else state[name])
        for name in dict.fromkeys([*weights, *flops, *state])
        if weights[name] or flops[name] or state[name]
    ]
    return Cost(weights.total(), flops.total() / length, rows, why_no_state)


def _shapes(tree: Any) -> Any:
    """They lie on no mesh. Leaves that are not arrays stay as they are."""

    def shape_of(x: Any) -> Any:
        is_array = static_leaves.is_array_type(type(x)) or isinstance(x, jax.ShapeDtypeStruct)
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array else x

    return jax.tree.map(shape_of, tree)


def _plain(params: Any, cfg: Config) -> tuple[Any, Config]:
    """The model's shapes, with looped layers and no choice of back end."""
    if isinstance(params, TransformerParams):
        inner, plain = _plain(params.stack, cfg)
        if params.encoder is None or cfg.encoder is None:
            return _shapes(params).replace(stack=inner), plain
        encoder, of_encoder = _plain(params.encoder, cfg.encoder)
        return _shapes(params).replace(stack=inner, encoder=encoder), plain.replace(encoder=of_encoder)
    params = _shapes(params)
    read_layers(params.blocks, cfg)
    pattern = cfg.layer_pattern and [{**each, "backend": "auto"} for each in cfg.layer_pattern]
    plain = cfg.replace(scan_layers=False, remat=False, backend="auto", layer_pattern=pattern)
    return params.replace(blocks=unstack_layers(params.blocks)) if cfg.scan_layers else params, plain


def _stream_dtype(params: Any, cfg: Config) -> Any:
    first = floats_of(params.embedding if isinstance(params, TransformerParams) else params)
    return cfg.dtype or (first[0].dtype if first else cfg.param_dtype)


def _input_for(params: Any, cfg: Config, length: int, given: Any) -> Any:
    if given is not None:
        return given
    if isinstance(params, StackParams):
        return jax.ShapeDtypeStruct((length, cfg.d_model), _stream_dtype(params, cfg))
    if isinstance(embedding := our_embedding(params.embedding), Signal):
        return jax.ShapeDtypeStruct(embedding.input_shape(length), _stream_dtype(params, cfg))
    return jax.ShapeDtypeStruct((length,), jnp.int32)


def _flops(
    params: Any, cfg: Config, length: int, inputs: Any, cond: Any, context: Any
) -> tuple[collections.Counter[Name], Any]:
    """Those of the whole sequence, and the shape of the context if there is one."""
    flops, is_whole = collections.Counter[Name](), isinstance(params, TransformerParams)

    def traced(fn: Any, x: Any, **keywords: Any) -> tuple[Any, Any]:
        def run(hidden: Any, x: Any, keywords: Any) -> Any:
            return fn(static_leaves.show(hidden), x, cfg, **keywords)

        try:
            with counting.IS_ON(True):
                return jax.make_jaxpr(run, return_shape=True)(static_leaves.hide(params), x, keywords)
        except Exception as error:
            error.add_note("cost traces one sequence. If the model needs inputs=, cond= or context=, give cost those.")
            raise

    def count(fn: Any, prefix: str, x: Any, **keywords: Any) -> Any:
        program, out = traced(fn, x, **keywords)
        for place, amount in flops_by_place(program).items():
            flops[_name_of_place(place, params.encoder if prefix else params, prefix)] += amount
        return _shapes(out)

    if is_whole and params.encoder is not None and cfg.encoder is not None:
        source, inputs = _input_for(params.encoder, cfg.encoder, length, inputs), None
        context = count(encode_source, f"{_ENCODER}.", source)
    elif context is None and any(layer.cross_attention for layer in period(cfg)):
        context = jax.ShapeDtypeStruct((length, cfg.d_model), _stream_dtype(params, cfg))
    if inputs is not None:
        tokens = traced(encode if is_whole else stack, inputs, cond=cond, context=context)[1].shape[:-1]
        if tokens != (length,):
            raise ValueError(
                f"inputs must be one sequence of length={length} tokens, but gives tokens of shape {tokens}"
            )
    fn = stack if not is_whole else encode if params.head is None else transformer
    count(fn, "", _input_for(params, cfg, length, inputs), cond=cond, context=context)
    return flops, context


def _state_bytes(params: Any, cfg: Config, length: int, keywords: Any) -> collections.Counter[Name]:
    if not all(layer.causal for layer in period(cfg)):
        raise ValueError("it is not causal, so it cannot be decoded")
    blocks, prefix = (params.stack.blocks, "stack.") if isinstance(params, TransformerParams) else (params.blocks, "")
    dtype = _stream_dtype(params, cfg)

    def cache_for(hidden: Any, keywords: Any) -> Any:
        params = static_leaves.show(hidden)
        groups, outside = groups_for(params, cfg, (), dtype, _of_one_token(keywords, length))
        for block, (_, stores) in zip(blocks, groups, strict=True):
            if not stores and parts.is_users(mixer := block.attention if slots.is_block(block) else block):
                raise ValueError(f"the {type(mixer).__name__} keeps nothing through its site, so its state is unknown")
        cache = caches.empty(cfg, (), length, dtype, groups, outside, rolling=True)
        of_context = remembered(params, cfg, keywords, cache, dtype)["layers"] if "context" in keywords else None
        return cache, of_context

    cache, of_context = jax.eval_shape(cache_for, static_leaves.hide(params), keywords)
    state = collections.Counter[Name]()
    for index, (block, stores) in enumerate(zip(blocks, cache.layers, strict=True)):
        for name, arrays in stores.items():
            state[_name_in_layer(block, caches.slot_that_keeps(name), prefix)] += _bytes(arrays)
        if of_context is not None:
            state[_name_in_layer(block, "cross_attention", prefix)] += _bytes(of_context[index])
    for name, arrays in (cache.outside or {}).items():
        state[_name_outside_layers(params, caches.slot_that_keeps(name), "")] += _bytes(arrays)
    return state


def _of_one_token(keywords: Any, length: int) -> Any:
    """A cache is made by a dry run on one token, so a `cond` for each token is cut to that."""
    cond = jax.tree.map(lambda x: x[:1] if x.ndim > 1 and len(x) == length else x, keywords.get("cond"))
    return keywords | entry.given(cond=cond)


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _weights(part: Any) -> int:
    def count(x: Any) -> int:
        if isinstance(x, Quantized):
            return math.prod(x.shape) + _weights(x.bias)
        return math.prod(x.shape) if hasattr(x, "shape") else 0

    return sum(map(count, jax.tree.leaves(part, is_leaf=lambda x: isinstance(x, Quantized))))


# The table's rows. A block has one for each slot, and any other layer is one row. All the layers share theirs.


def _named_parts(params: Any, prefix: str = "") -> Iterator[tuple[Name, Any]]:
    if isinstance(params, TransformerParams):
        if params.encoder is not None:
            yield from _named_parts(params.encoder, f"{_ENCODER}.")
        yield _name_outside_layers(params, "embedding", prefix), params.embedding
        yield from _named_parts(params.stack, f"{prefix}stack.")
        yield _name_outside_layers(params, "head", prefix), params.head
        return
    for block in params.blocks:
        for slot, part in zip(*parts.one_level(block)[:2], strict=True):
            yield _name_in_layer(block, slot, prefix), part
    for slot in ("score", "final_norm"):
        yield _name_outside_layers(params, slot, prefix), getattr(params, slot)


def _name_in_layer(block: Any, slot: str, prefix: str) -> Name:
    if slots.is_block(block) and callable(part := getattr(block, slot, None)):
        return f"{prefix}blocks.*.{slot}", type(part).__name__
    return f"{prefix}blocks.*", type(block).__name__


def _name_outside_layers(params: Any, slot: str, prefix: str) -> Name:
    if isinstance(params, TransformerParams) and slot == "final_norm":
        params, prefix = params.stack, f"{prefix}stack."
    return f"{prefix}{slot}", type(getattr(params, slot, None)).__name__


def _name_of_place(place: Place, params: Any, prefix: str) -> Name:
    (outer, layer_class), *inner = place or [("model", "")]
    if outer:
        return _name_outside_layers(params, outer, prefix)
    blocks, prefix = (params.stack.blocks, f"{prefix}stack.") if hasattr(params, "stack") else (params.blocks, prefix)
    for block in blocks if inner else ():
        name = _name_in_layer(block, inner[0][0], prefix)
        if type(block).__name__ == layer_class and name[1] == inner[0][1]:
            return name
    return f"{prefix}blocks.*", layer_class
