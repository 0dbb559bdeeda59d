"""Running many blocks, by a Python loop or by `lax.scan`, with remat and layer patterns."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxformer._core import callables, checks, layouts, parts
from jaxformer._core.parts import Part, field
from jaxformer.inputs import entry
from jaxformer.inputs.config import Config, period, read_input
from jaxformer.inputs.masks import Mask
from jaxformer.inputs.taps import EVERY_PART, Captures, Taps, joined, with_layer_axis
from jaxformer.layers.norms import Norm, init_norm
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.models import pieces
from jaxformer.models.block import BlockParams, init_block, run_layer
from jaxformer.models.scan import find_runs, scan_layers
from jaxformer.models.stacked_layers import read_layers, stack_layers
from jaxformer.site.cache import keeps_every_token, ring_size
from jaxformer.site.dropout import fold_in
from jaxformer.site.entries import Entries, Placement
from jaxformer.site.relations import Relations, for_cached_attention, for_self_attention
from jaxformer.site.scope import Scope
from jaxformer.site.site import run_part
from jaxformer.site.slots import Slot, naming_errors


@parts.grown("score")
class StackParams(Part):
    """The parameters of a stack of blocks.

    Attributes:
        blocks: A tuple with one entry for each layer. An entry is a `BlockParams`, or a part of your own that maps the
            residual stream to an array of the same shape. With `cfg.scan_layers=True`, the layers are stacked along a
            leading axis instead, as `stack_layers` returns them.
        final_norm: The `Norm` that is applied after the last block, with a scale of `[d_model]`, or `None`.
        score: A score function, such as a `RelativeBias`, that the self-attention of every layer shares, or `None`. It
            acts before a layer's own score function. See "Changing the block" in the manual.
    """

    blocks: Annotated[Any, BlockParams] = field("layers")
    final_norm: Annotated[Any, Norm] = field("embed", default=None)
    score: Annotated[Any, RelativeBias] = field(default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", callables.as_pytree(self.score))

    __setstate__ = callables.set_state


@entry.traceable
@entry.compiled()
def stack(
    params: StackParams,
    x: Float[ArrayLike, "*batch length d_model"],
    cfg: Config,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key: Array | None = None,
    cond: Any = None,
    context: Float[ArrayLike, "*batch S d_context"] | None = None,
    context_mask: Mask | None = None,
) -> Float[Array, "*batch length d_model"]:
    """Apply `cfg.num_layers` blocks in order, then the final norm if there is one.

    The layers run in a Python loop, or under `lax.scan` if `cfg.scan_layers` is set. Like `block`, this function never
    adds sinusoidal or learned position encodings. Every layer receives the same keywords, except that each gets its own
    dropout key. `block` explains the keywords in full.

    Args:
        params: The stack's parameters, which `init_stack` creates.
        x: The input, `[*batch, length, d_model]`.
        cfg: The model's settings.
        mask: A `Mask` for padding and sequence packing, with fields of `[*batch, length]`.
        bias: Added to the self-attention scores, `[length, length]` or `[*batch, heads or 1, length, length]`.
        positions: Each token's position, `[*batch, length]` or `[length]`. By default, real tokens are counted from 0.
        key: A JAX random key, which switches on dropout.
        cond: Any pytree of arrays, which parts of your own read as `site.cond`.
        context: The sequence that cross-attention attends to, `[*batch, S, d_context]`.
        context_mask: A `Mask` that describes `context`, with fields of `[*batch, S]`.

    Returns:
        An array with the shape of `x`, and zeros at padded tokens. Its dtype is `cfg.dtype` if that is set, and
        otherwise that of `x`.

    Raises:
        TypeError: If `params` is not a `StackParams`, or the layout of `params.blocks` does not match
            `cfg.scan_layers`. `stack_layers` and `unstack_layers` convert between the two layouts.
        ValueError: If `params` does not hold `cfg.num_layers` layers, or an input is wrong as described in `block`.

    Examples:
        >>> import jax
        >>> import jaxformer as jf
        >>> cfg = jf.Config(d_model=16, num_heads=2, num_layers=2)
        >>> params = jf.init_stack(jax.random.key(0), cfg)
        >>> x = jax.random.normal(jax.random.key(1), (2, 8, 16))
        >>> jf.stack(params, x, cfg).shape
        (2, 8, 16)
    """
    keywords = entry.given(
        mask=mask, bias=bias, positions=positions, key=key, cond=cond, context=context, context_mask=context_mask,
    )  # fmt: skip
    x = read_input(x, cfg, "length")
    scope = Scope.open(cfg, x.shape[:-1], keywords, entry.taps())
    y = run_stack(params, x, scope)
    scope.call.refuse_unread(params, period(cfg))
    return y


def init_stack(key: Array, cfg: Config) -> StackParams:
    """Create the parameters of a stack of `cfg.num_layers` blocks.

    Each block is initialised independently, as described in `init_block`. The same key gives the same weights with and
    without `cfg.scan_layers`. A pre-norm or parallel stack also gets a final norm from `init_norm`. A post-norm stack
    gets none.

    Args:
        key: A JAX random key.
        cfg: The model's settings. Layer `i` is created from `cfg.for_layer(i)`.

    Returns:
        A `StackParams`. Its `blocks` is a tuple, or the stacked layout of `stack_layers` if `cfg.scan_layers` is set.
    """
    keys = jax.random.split(key, cfg.num_layers)
    blocks: Any
    if cfg.scan_layers and cfg.layer_pattern is None:
        blocks = jax.vmap(init_block, (0, None))(keys, cfg)
    else:
        blocks = tuple(init_block(key, cfg.for_layer(index)) for index, key in enumerate(keys))
        blocks = stack_layers(blocks) if cfg.scan_layers else blocks
    return StackParams(blocks, None if cfg.norm_placement == "post" else init_norm(cfg))


def run_stack(params: StackParams, x: Array, scope: Scope) -> Array:
    """Each block in turn on a whole sequence, then the final norm."""

    def of_rows(params: StackParams, rows: tuple[Array, Mask, Array, Array]) -> Array:
        x, mask, positions, coordinates = rows
        of_piece = scope.with_call(shape=x.shape[:-1], mask=mask, positions=positions, coordinates=coordinates)
        return run_layers(params, x, of_piece.with_key(None).with_layer(sent={}))[0]

    call = scope.call
    if (rows := pieces.rows_per_piece(x.shape)) and _can_be_cut(params, x, scope):
        y = pieces.in_pieces(of_rows, params, (x, call.mask, call.positions, call.coordinates), rows)
    else:
        y = run_layers(params, x, scope)[0]
    scope.refuse_leaks()
    return call.poison_faulty_rows(y)


def _can_be_cut(params: StackParams, x: Array, scope: Scope) -> bool:
    """Whether running the batch in pieces is invisible. Dropout draws for the whole, and a user's code may mix rows."""
    layers = period(scope.layer.cfg)
    if scope.keys.inherited is not None and any(
        cfg.dropout or cfg.attention_dropout or cfg.ffn_dropout for cfg in layers
    ):
        return False
    if parts.users_parts(params) or any(callable(cfg.backend) for cfg in layers):
        return False
    if scope.layer.taps.capture or scope.layer.taps.edit or scope.layer.sent:
        return False
    is_plain = all(
        given is None
        for given in (scope.call.keywords.get("bias"), scope.call.context, scope.call.mask.pairs, scope.call.mask.rule)
    )
    return is_plain and layouts.mesh_of(params, x).empty


class _Carry(NamedTuple):
    """What goes from layer to layer."""

    x: Array
    sent: dict[str, Any]
    stores: Any  # A cache's, as a tuple. As a scan's input and output they would be copied.


def run_layers(params: StackParams, x: Array, scope: Scope, stores: Any = None) -> tuple[Array, Any]:
    """The stack's output, and the `stores` of a cache's layers with the new tokens in them.

    There is a dict of stores for each kind of layer, or one for all.
    """
    cfg = scope.layer.cfg
    checks.instance("params", params, StackParams)
    kinds, order = read_layers(params.blocks, cfg)
    configs, is_one_for_all = period(cfg), stores is not None and len(stores) < len(kinds)
    groups = (0,) * cfg.num_layers if is_one_for_all else order  # Each layer's dict of stores.
    carry = _Carry(x, scope.layer.sent, stores)
    # Where no layer keeps every token, there is no number of slots to attend over.
    has_slots = stores is None or any(map(keeps_every_token, stores))
    # Outside a loop, and a loop of one turn is none, XLA would merge the recomputation with the forward pass.
    is_in_a_loop = cfg.scan_layers and len(kinds) == len(configs) == 1
    compiled_layer = functools.cache(functools.partial(_compiled_layer, params, x, scope, has_slots, is_in_a_loop))
    classes, layers = [callables.classes_in(kind) for kind in kinds], []
    for layer, group in enumerate(groups):
        ring = None if stores is None else ring_size(carry.stores[group])
        layers.append(compiled_layer(configs[layer % len(configs)], ring, classes[order[layer]]))

    def step(carry: _Carry, block: Any, layer: int, index: Array, row: Array | None) -> tuple[_Carry, Captures]:
        if carry.stores is None:
            y, sent, _, captured = layers[layer](block, carry.x, carry.sent, None, index, None)
            return _Carry(y, sent, None), captured
        stores, group, row = list(carry.stores), groups[layer], index if is_one_for_all else row
        y, sent, stores[group], captured = layers[layer](block, carry.x, carry.sent, stores[group], index, row)
        return _Carry(y, sent, tuple(stores)), captured

    if cfg.scan_layers:
        runs = find_runs(list(zip(order, layers, strict=True)))
        carry, captures = scan_layers(step, kinds, order, runs, carry)
    else:
        carry, captures = _loop_layers(step, kinds, carry, scope.layer.taps)
    for name, value in captures.items():
        scope.layer.taps.keep(name, value)
    scope.layer.sent.update(carry.sent)
    return final_norm(params, carry.x, scope), carry.stores


def _compiled_layer(
    params: StackParams, x: Array, scope: Scope, has_slots: bool, is_in_a_loop: bool,
    cfg: Config, ring: int | None, classes: int,
) -> Any:  # fmt: skip
    """What runs the layers with this config, this size of rolling store and these classes. It is traced once.

    What the mask and the positions mean is worked out here, outside any loop.
    """
    relations, placement = _relations(x, scope, cfg, ring, has_slots)
    shared = scope.for_layers(x, cfg, None if relations is None else relations.replace(shared_score=params.score))

    def layer(block: Any, x: Array, sent: Any, stores: Any, index: Array, row: Array | None) -> Any:
        entries = None
        if scope.layer.entries is not None and placement is not None:
            entries = Entries(stores, placement, row, is_dry_run=scope.layer.entries.is_dry_run)
        of_layer = shared.with_layer(index=index, entries=entries).with_key(fold_in(scope.keys.inherited, index))
        y, sent, captured = run_layer(of_layer, block, x, sent)
        return y, sent, None if entries is None else entries.stores, captured

    return jax.jit(jax.checkpoint(layer, prevent_cse=not is_in_a_loop) if cfg.remat else layer)


def _relations(
    x: Array, scope: Scope, cfg: Config, ring: int | None, has_slots: bool
) -> tuple[Relations | None, Placement | None]:
    if scope.layer.entries is None:
        return for_self_attention(x, scope.call.mask, scope.call.keywords.get("bias"), scope.call.positions, cfg), None
    placement = scope.layer.entries.placement
    if ring is not None:
        needs_order = callable(cfg.backend) or scope.layer.taps.wants("scores") or scope.layer.taps.wants("pattern")
        placement = placement.in_ring(ring, needs_order=needs_order)
    elif not (has_slots or scope.layer.entries.is_dry_run):
        return None, placement
    are_counted = scope.call.positions_are_counted
    return for_cached_attention(
        x, scope.call.mask, scope.call.positions, placement, cfg, are_counted=are_counted
    ), placement


def _loop_layers(step: Any, blocks: Any, carry: _Carry, taps: Taps) -> tuple[_Carry, Captures]:
    captures = []
    for layer, block in enumerate(blocks):
        with naming_errors(f"blocks.{layer}"):
            carry, captured = step(carry, block, layer, jnp.int32(layer), None)
        for (path, moment), value in captured.pop(EVERY_PART, {}).items():
            taps.note(f"blocks.{layer}.{path}".strip("."), moment, value)
        captures.append(with_layer_axis(captured))
    return carry, joined(captures, [1] * len(blocks))


def final_norm(params: StackParams, x: Array, scope: Scope) -> Array:
    if params.final_norm is None:
        return x
    slot = Slot("final_norm", params.final_norm, ("embed",), has_tokens=True)
    return run_part(slot, x, scope.with_layer(index=scope.layer.cfg.num_layers))
