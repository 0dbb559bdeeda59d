"""The train state, and one optimizer step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxformer._core import checks, parts, static_leaves
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import as_shapes
from jaxformer.layers.lora import LoRA
from jaxformer.training import freezing, gradients, progress
from jaxformer.training.freezing import Trainable


@parts.grown("copies", "loss_scale")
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
        copies: Float32 copies of the trained weights that are stored in fewer than 32 bits, or None if there are none.
            These are also known as master weights. The optimizer updates them, and `params` holds them rounded. If you
            give a weight in `params` another value, the next step uses that value.
        loss_scale: The factor by which the next step first tries to scale the loss, if it computes in float16.
    """

    params: Any
    opt_state: Any
    key: Array
    step: Array
    skipped: Array
    trainable: Trainable | None = struct.field(pytree_node=False, default=None)
    copies: Any = None
    loss_scale: Any = None


def init_state(
    params: Any,
    optimizer: optax.GradientTransformation,
    key: Array,
    *,
    trainable: str | type[LoRA] | Sequence[str | type[LoRA]] | None = None,
) -> TrainState:
    """Create the `TrainState` at step 0.

    The state has its own copy of the arrays that are trained, so `params` and `key` stay usable. To free that memory,
    keep no other reference to `params`. Frozen arrays are not copied.

    If `params` are sharded, the optimizer's moments are sharded in the same way. The rest of the state is replicated.

    Trained weights that are stored in fewer than 32 bits get float32 copies, in which small updates add up. The
    optimizer sees those copies, so its state is in float32 too.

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
    params = jax.tree.map(jnp.asarray, static_leaves.hide_all_but_numbers(params))
    chosen = freezing.choose(params, trainable)
    donated, frozen = freezing.split(params, chosen)
    params = freezing.filled(jax.tree.map(jnp.copy, donated), frozen)
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    key = jax.random.fold_in(key, 0)  # A buffer of the state's own, so that the caller's key outlives the first step.
    opt_state = optimizer.init(jax.tree.map(widened, freezing.trained_part(params, chosen)))
    state = with_precision(TrainState(params, opt_state, key, jnp.int32(0), jnp.int32(0), chosen))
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


def with_precision(state: TrainState) -> TrainState:
    """`state` with float32 copies made from its params, and with the loss scale that a run starts with."""
    trained = freezing.trained_part(state.params, state.trainable)
    return state.replace(copies=gradients.copies_of(trained, trained), loss_scale=jnp.float32(gradients.HIGHEST_SCALE))


def _with_own_buffers(state: TrainState) -> TrainState:
    """One buffer cannot be donated twice, yet some optimizers keep the params, or one array in two places."""
    seen: set[int] = set()

    def unshared(x: Array) -> Array:
        if isinstance(x, jax.core.Tracer) or not x.size:
            return x
        buffer = x.addressable_data(0).unsafe_buffer_pointer()
        is_shared = buffer in seen
        seen.add(buffer)
        return x.copy() if is_shared else x

    return jax.tree.map(unshared, state)


def make_step(
    loss_fn: Callable[[Any, Any, Array], Any],
    optimizer: optax.GradientTransformation,
    *,
    microbatches: int = 1,
    has_aux: bool = False,
    post_update: Callable[[Any, Any], Any] | None = None,
    scale_loss: bool = True,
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
    by 1 whether or not the step is skipped. After 50 skipped steps in a row, the next call raises an error. Inside your
    own `jit` or `scan` it cannot, so read `state.skipped` there.

    If the backward pass uses float16, the step scales the loss so that small gradients do not round to zero.
    The optimizer and the metrics see unscaled values. If the scaled gradient overflows, the step computes it again with
    a lower scale. A loss that you scale yourself needs no change.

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
            without `has_aux`. Trained weights that are stored in 16 bits reach it as their float32 copies.
        scale_loss: Whether a backward pass in float16 gets loss scaling. Pass False if a `custom_vjp` of yours is not
            linear in its cotangent, as one that clips it, since it would see scaled values. Also pass False to take
            `jax.grad` through a float16 step.

    Returns:
        The function `step(state, batch)`, which returns the new `TrainState` and the metrics.

    Raises:
        TypeError: From the step, if `loss_fn` returns none of the forms above.
        ValueError: From the step, if the number of rows on each device is not a multiple of `microbatches`, or if
            `post_update` changes the structure or the shapes of the params. Also if the last 50 steps were all skipped,
            or if the params have moved between 16 and 32 bits since `init_state`.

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
    scale_loss = checks.flag("scale_loss", scale_loss)
    if not (post_update is None or callable(post_update)):
        raise TypeError(f"post_update must be a function (params, aux), got {type(post_update).__name__}")
    gradient = gradients.of_batch if microbatches == 1 else functools.partial(gradients.of_microbatches, microbatches)

    def step(state: TrainState, frozen: Any, batch: Any) -> tuple[TrainState, Any, dict[str, Array]]:
        """`state.params` lacks the `frozen` arrays, which are not donated. Only those that change come back."""
        old, chosen = freezing.filled(state.params, frozen), state.trainable
        stored, key = freezing.trained_part(old, chosen), jax.random.fold_in(state.key, state.step)
        trained = gradients.in_float32(stored, state.copies)

        def loss_of_trained(trained: Any, batch: Any, key: Array) -> Any:
            params = freezing.with_trained_part(old, gradients.cast_like(trained, stored), chosen)
            return loss_fn(static_leaves.show(params), batch, key)

        gradient_at = functools.partial(gradient, loss_of_trained, has_aux, trained, batch, key)
        if scale_loss:
            found, loss_scale = gradients.with_loss_scale(gradient_at, state.loss_scale, state.step)
        else:
            found, loss_scale = gradient_at(jnp.float32(1)), state.loss_scale
        loss, weight, grads, aux = found

        old_opt_state = state.opt_state
        if state.copies is not None:  # A state that was stored without copies has 16-bit moments.
            old_opt_state = gradients.cast_like(old_opt_state, jax.eval_shape(optimizer.init, trained))
        updates, opt_state = optax.with_extra_args_support(optimizer).update(grads, old_opt_state, trained, value=loss)
        wide = freezing.filled(jax.tree.map(widened, state.params), frozen)
        wide = freezing.with_trained_part(wide, optax.apply_updates(trained, updates), chosen)
        if post_update is not None:
            wide = _checked_like(old, post_update(wide, aux))
        new, copies = gradients.cast_like(wide, old), gradients.copies_of(freezing.trained_part(wide, chosen), stored)

        norm = optax.tree.norm(jax.tree.map(lambda x: x.astype(jnp.float32), grads))
        before = old, old_opt_state, state.copies
        (new, opt_state, copies), finite = _if_finite(before, (new, opt_state, copies), loss, norm)

        params, new_frozen = freezing.split(new, chosen)
        changed = jax.tree.map(lambda before, after: None if after is before else after, frozen, new_frozen)
        skipped = state.skipped + (~finite).astype(jnp.int32)
        state = state.replace(
            params=params,
            opt_state=opt_state,
            step=state.step + 1,
            skipped=skipped,
            copies=copies,
            loss_scale=loss_scale,
        )
        metrics = {"loss": loss, "weight": weight, "grad_norm": norm, "finite": finite}
        return state, changed, metrics | ({"aux": aux} if has_aux else {})

    @functools.cache
    def compiled(tree: Any, shardings: tuple[Any, ...]) -> Any:
        return jax.jit(step, donate_argnums=0, out_shardings=(tree.unflatten(shardings), None, None))

    def keeping_layout(state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Array]]:
        progress.refuse_if_stuck(state.step)
        if state.loss_scale is None:  # It comes from a pickle or a model file that is older than that field.
            state = with_precision(state)
        # Under Auto mesh axes the compiler would otherwise be free to lay the new state out differently.
        params, frozen = freezing.split(state.params, state.trainable)
        leaves, tree = jax.tree.flatten(donated := state.replace(params=params))
        new, changed, metrics = compiled(tree, tuple(map(_named_sharding, leaves)))(donated, frozen, batch)
        if state.trainable is not None:
            new = new.replace(params=freezing.filled(new.params, jax.tree.map(_latest, frozen, changed)))
        progress.advance(state.step, new.step, metrics["finite"])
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
