"""The train state, and one optimizer step."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxformer._core import checks
from jaxformer._core.dtypes import is_narrow
from jaxformer._core.printing import as_shapes
from jaxformer.layers.lora import LoRA
from jaxformer.training import freezing, gradients
from jaxformer.training.freezing import Trainable


class TrainState(struct.PyTreeNode):
    """Everything that a training run needs to take its next step.

    `init_state` creates it, and `Checkpoints` saves and restores it. It is an immutable pytree, so use
    `state.replace(params=...)` to get a copy with another value in a field.

    Attributes:
        params: The whole model, including any frozen weights.
        opt_state: The Optax optimizer's state, for the weights that are trained.
        key: The run's random key, which never changes. Each step derives its own key from this one and `step`.
        step: The number of steps taken, as an int32 scalar. It includes skipped steps, so it is also the number of
            batches that the run has used.
        skipped: The number of steps that were skipped because a value was NaN or infinite, as an int32 scalar.
        trainable: `init_state`'s record of which arrays are trained, or None if all are. It is static, and is not a
            leaf. Do not set it yourself.
    """

    params: Any
    opt_state: Any
    key: Array
    step: Array
    skipped: Array
    trainable: Trainable | None = struct.field(pytree_node=False, default=None)


def init_state(
    params: Any,
    optimizer: optax.GradientTransformation,
    key: Array,
    *,
    trainable: str | type[LoRA] | Sequence[str | type[LoRA]] | None = None,
) -> TrainState:
    """Create the `TrainState` at step 0.

    **The first training step deletes the arrays of `params` that it trains**, because it donates their buffers. If you
    need them afterwards, pass `jax.tree.map(jnp.copy, params)`. Frozen arrays and `key` stay usable.

    If `params` are sharded, the optimizer's moments are sharded in the same way. The rest of the state is replicated.

    A warning is given if any trained weights are stored in fewer than 32 bits, since small updates are rounded away.

    Args:
        params: The initial parameters. Any pytree of arrays will do.
        optimizer: An Optax optimizer. Give the same one to `make_step`.
        key: The random key from which each step's key is derived, for dropout for example.
        trainable: What to train. This is a path as for `modify`, such as `"stack.blocks.*.ffn"`, or the class `LoRA`
            for all adapters, or a list of those. By default everything is trained. All other arrays are frozen, and
            integer arrays and quantized weights always are. A frozen array gets no gradient, optimizer state or
            weight decay. The optimizer sees None in its place.

    Returns:
        A `TrainState` whose `step` and `skipped` are 0.

    Raises:
        ValueError: If an entry of `trainable` matches nothing that can be trained.
        TypeError: If `trainable` is an empty list, or holds something other than paths and `LoRA`.
    """
    params = jax.tree.map(jnp.asarray, params)
    chosen = freezing.choose(params, trainable)
    trained = freezing.trained_part(params, chosen)
    if narrow := sorted({str(x.dtype) for x in jax.tree.leaves(trained) if is_narrow(x.dtype)}):
        warnings.warn(
            f"some trained params are stored in {' and '.join(narrow)}. Small updates to them are rounded away, so a "
            f"norm's scale may never change. For mixed precision, keep param_dtype=float32 and set Config's dtype",
            stacklevel=2,
        )
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    key = jax.random.fold_in(key, 0)  # A buffer of the state's own, so that the caller's key outlives the first step.
    state = TrainState(params, optimizer.init(trained), key, jnp.int32(0), jnp.int32(0), chosen)
    meshes = [
        x.sharding.mesh for x in jax.tree.leaves(params) if isinstance(getattr(x, "sharding", None), NamedSharding)
    ]

    def settle(x: Any) -> Array:
        x = jnp.asarray(x)
        x = x.astype(x.dtype) if getattr(x, "weak_type", False) else x
        if meshes and (x.ndim == 0 or not isinstance(x.sharding, NamedSharding)):
            return jax.device_put(x, NamedSharding(meshes[0], PartitionSpec()))
        return x

    return _with_own_buffers(jax.tree.map(settle, state))


def _with_own_buffers(state: TrainState) -> TrainState:
    """One buffer cannot be donated twice, yet weights may be shared, and some optimizers keep the params."""
    seen: set[int] = set()

    def unshared(x: Array) -> Array:
        if isinstance(x, jax.core.Tracer) or not x.size:
            return x
        buffer = x.addressable_data(0).unsafe_buffer_pointer()
        is_shared = buffer in seen
        seen.add(buffer)
        return x.copy() if is_shared else x

    return jax.tree.map(unshared, state)


# The value of each living `state.step` that the host knows without asking the device, by the array's id.
_KNOWN_STEPS: dict[int, int] = {}


def steps_taken(state: TrainState) -> int:
    """`int(state.step)`, with no wait for the device if `make_step` made this state from one that was asked about."""
    if id(state.step) not in _KNOWN_STEPS:
        if not isinstance(state.step, Array):
            return int(state.step)
        _remember(state.step, int(state.step))
    return _KNOWN_STEPS[id(state.step)]


def _remember(step: Array, value: int) -> None:
    _KNOWN_STEPS[id(step)] = value
    weakref.finalize(step, _KNOWN_STEPS.pop, id(step), None)


def make_step(
    loss_fn: Callable[[Any, Any, Array], Any],
    optimizer: optax.GradientTransformation,
    *,
    microbatches: int = 1,
    has_aux: bool = False,
    post_update: Callable[[Any, Any], Any] | None = None,
) -> Callable[[TrainState, Any], tuple[TrainState, dict[str, Any]]]:
    """Build a compiled function that takes one optimizer step on a batch.

    Call the result as `state, metrics = step(state, batch)`. The batch is any pytree of arrays. The step is already
    under `jax.jit`. It donates the old state's buffers, so use only the state that it returns. The new state is sharded
    like the old one.

    `metrics` is a dict with these entries, of which the first four are scalars:

    - `"loss"`: the loss, before the update.
    - `"weight"`: the weight that `loss_fn` returned, summed over the microbatches.
    - `"grad_norm"`: the global L2 norm of the gradient, before the optimizer clips or scales it.
    - `"finite"`: False if the step was skipped.
    - `"aux"`: the loss function's auxiliary output. It is present only with `has_aux=True`.

    A step is skipped if the loss, the gradient, the new params or the new optimizer state has a NaN or an infinity.
    The params and the optimizer state then stay as they were, and `state.skipped` goes up by 1. `state.step` goes up
    by 1 whether or not the step is skipped.

    Args:
        loss_fn: A function `(params, batch, key)` that returns `(loss, weight)`, as `next_token_loss` does. The loss
            is a mean, and the weight is a scalar that says how many items it is the mean of. The function may also
            return the loss alone, which gets a weight of 1. Its `key` depends only on `state.key`, `state.step` and
            the microbatch's index, so a resumed run gets the same keys.
        optimizer: The Optax optimizer that was given to `init_state`. If its `update` takes extra arguments, it gets
            the loss as `value`.
        microbatches: The number of microbatches for gradient accumulation. Every array in the batch is split along
            its leading axis, and the gradients are averaged in proportion to their weights. If the loss is a mean over
            tokens or rows, the result is the whole batch's gradient, however the batch is padded. `balance_loss` is
            not such a mean, so it balances each microbatch separately.
        has_aux: Whether `loss_fn` also returns a pytree `aux`, as `((loss, weight), aux)` or `(loss, aux)`. With
            microbatches, the float scalars in `aux` are averaged like the loss. Its other arrays are stacked along a
            new leading axis.
        post_update: A function `(params, aux)` that returns new params. It runs after the optimizer, inside the
            compiled step. Use it for state that takes no gradient, such as a running mean or the experts' routing
            bias. It gets all the params, and may change frozen ones too. Its `aux` is `metrics["aux"]`, or None
            without `has_aux`.

    Returns:
        The function `step(state, batch)`, which returns the new `TrainState` and the metrics.

    Raises:
        TypeError: From the step, if `loss_fn` returns none of the forms above.
        ValueError: From the step, if the number of rows on each device is not a multiple of `microbatches`, or if
            `post_update` changes the structure or the shapes of the params.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from jaxformer import training
        >>> def loss_fn(params, batch, key):
        ...     return jnp.mean((params - batch) ** 2)
        >>> optimizer = optax.sgd(0.25)
        >>> state = training.init_state(jnp.zeros(()), optimizer, jax.random.key(0))
        >>> step = training.make_step(loss_fn, optimizer)
        >>> state, metrics = step(state, jnp.array([1.0, 3.0]))
        >>> float(metrics["loss"]), float(state.params), int(state.step)
        (5.0, 1.0, 1)
    """
    microbatches, has_aux = checks.positive_int("microbatches", microbatches), checks.flag("has_aux", has_aux)
    if not (post_update is None or callable(post_update)):
        raise TypeError(f"post_update must be a function (params, aux), got {type(post_update).__name__}")
    gradient = gradients.of_batch if microbatches == 1 else functools.partial(gradients.of_microbatches, microbatches)

    def step(state: TrainState, frozen: Any, batch: Any) -> tuple[TrainState, Any, dict[str, Array]]:
        """`state.params` lacks the `frozen` arrays, which are not donated. Only those that change come back."""
        old, chosen = freezing.filled(state.params, frozen), state.trainable
        trained, key = freezing.trained_part(old, chosen), jax.random.fold_in(state.key, state.step)

        def loss_of_trained(trained: Any, batch: Any, key: Array) -> Any:
            return loss_fn(freezing.with_trained_part(old, trained, chosen), batch, key)

        loss, weight, grads, aux = gradient(loss_of_trained, has_aux, trained, batch, key)
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads, state.opt_state, trained, value=loss
        )
        new = freezing.with_trained_part(old, optax.apply_updates(trained, updates), chosen)
        if post_update is not None:
            new = _checked_like(old, post_update(new, aux))
        norm = optax.tree.norm(jax.tree.map(lambda x: x.astype(jnp.float32), grads))
        (new, opt_state), finite = _if_finite((old, state.opt_state), (new, opt_state), loss, norm)

        params, new_frozen = freezing.split(new, chosen)
        changed = jax.tree.map(lambda before, after: None if after is before else after, frozen, new_frozen)
        skipped = state.skipped + (~finite).astype(jnp.int32)
        state = state.replace(params=params, opt_state=opt_state, step=state.step + 1, skipped=skipped)
        metrics = {"loss": loss, "weight": weight, "grad_norm": norm, "finite": finite}
        return state, changed, metrics | ({"aux": aux} if has_aux else {})

    @functools.cache
    def compiled(tree: Any, shardings: tuple[Any, ...]) -> Any:
        return jax.jit(step, donate_argnums=0, out_shardings=(tree.unflatten(shardings), None, None))

    def keeping_layout(state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Array]]:
        # Under Auto mesh axes the compiler would otherwise be free to lay the new state out differently.
        params, frozen = freezing.split(state.params, state.trainable)
        leaves, tree = jax.tree.flatten(donated := state.replace(params=params))
        new, changed, metrics = compiled(tree, tuple(map(_named_sharding, leaves)))(donated, frozen, batch)
        if state.trainable is not None:
            new = new.replace(params=freezing.filled(new.params, jax.tree.map(_latest, frozen, changed)))
        if id(state.step) in _KNOWN_STEPS:
            _remember(new.step, _KNOWN_STEPS[id(state.step)] + 1)
        return new, metrics

    return keeping_layout


def _named_sharding(x: Any) -> NamedSharding | None:
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _latest(frozen: Array, changed: Array | None) -> Array:
    return frozen if changed is None else jax.device_put(changed, _named_sharding(frozen))


def _checked_like(old: Any, new: Any) -> Any:
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        raise ValueError(f"post_update must return params of the same structure, got {as_shapes(new)[:200]}")
    for (path, before), after in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        if jnp.shape(after) != before.shape:
            name = jax.tree_util.keystr(path)
            raise ValueError(f"post_update changed the shape of params{name} from {before.shape} to {jnp.shape(after)}")
    return jax.tree.map(jnp.asarray, new)


def _if_finite(old: Any, new: Any, loss: Array, norm: Array) -> tuple[Any, Array]:
    """`new` if all is finite and otherwise `old`, and which it is. An array that has not changed is not even read."""

    def is_sound(before: Array, after: Array) -> Array | None:
        if after is before or not _is_float(after):
            return None
        return (jnp.isfinite(after) | (before == after)).all()  # Some optimizers start a statistic at infinity.

    def chosen(before: Array, after: Array) -> Array:
        return before if after is before else jnp.where(finite, after, before).astype(before.dtype)

    sound = jax.tree.leaves(jax.tree.map(is_sound, old, new))
    finite = jnp.stack([jnp.isfinite(loss), jnp.isfinite(norm), *sound]).all()
    return jax.tree.map(chosen, old, new), finite


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
