"""An affine map whose kernel is stored in 8 or 4 bits."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxformer._core import checks, cpu_tuning, layouts, parts
from jaxformer._core.dtypes import is_narrow, widened
from jaxformer._core.parts import Part, field
from jaxformer.layers.linear import Linear, affine, with_bias
from jaxformer.site.site import Site

_GROUP = 32  # At 4 bits, this many inputs share a scale.


class Quantized(Part):
    r"""A linear layer whose kernel is stored in 8 or 4 bits.

    $$
    W_{io} = q_{oi} \cdot s_{o, g(i)}
    $$

    Here W is the kernel, q holds the integers in `values`, s is `scales`, and g(i) is the group of input i. This is
    weight-only quantization: the activations are never rounded.

    `quantize` makes a `Quantized` by rounding a kernel, and `dequantize` turns it back into floats. It goes in any slot
    that takes a `Linear`, and you can call it on an array `[*batch, d_in]`. It can also be a kernel of an `Experts`.
    Its arrays then have a leading axis for the experts.

    Attributes:
        values: The rounded weights. At 8 bits they are int8, `[d_out, d_in]`. At 4 bits they are uint8,
            `[d_out, d_in // 2]`. Each byte then holds the weight of an even-numbered input in its low 4 bits, and that
            of the next input in its high 4 bits. Each is stored as the signed value plus 8.
        scales: The scale of each group of consecutive inputs, `[d_out, groups]`, in the original kernel's dtype.
        bias: The bias, `[d_out]`, or None. It is not quantized.
        bits: 8 or 4.
    """

    values: Array = field("out", "in")
    scales: Array = field("out", "groups")
    bias: Array | None = field("out", default=None)
    bits: int = field(static=True, default=8)

    _stands_in_for: ClassVar[str] = "Linear"

    @parts.low_level
    def __call__(self, x: Array, *, site: Site | None = None) -> Array:
        return _product(self, x, is_decoding=site is not None and site.has_cache)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `kernel`, which is `(..., d_in, d_out)`."""
        *leading, d_out, stored = self.values.shape
        return (*leading, stored * 8 // self.bits, d_out)

    @property
    def kernel(self) -> Array:
        """The dequantized kernel, of shape `[..., d_in, d_out]`, in the dtype of `scales`.

        Raises:
            ValueError: If `values`, `scales` and `bits` are not in the format that `quantize` makes.
        """
        values, scales = jnp.asarray(self.values), jnp.asarray(self.scales)
        *leading, d_in, d_out = self.shape
        groups = scales.shape[-1]
        if (self.bits, values.dtype) not in ((8, jnp.int8), (4, jnp.uint8)) or d_in % groups:
            raise ValueError(
                "a Quantized needs int8 values with bits=8, or uint8 values with bits=4, and the number of groups in "
                f"its scales must divide the number of inputs; got {self}"
            )
        if self.bits == 4:
            values = jnp.stack([values & 15, values >> 4], axis=-1).reshape(*leading, d_out, d_in).astype(jnp.int8) - 8
        for_each_input = jnp.broadcast_to(widened(scales)[..., None], (*scales.shape, d_in // groups))
        for_each_input = layouts.like(for_each_input.reshape(values.shape), values)
        return (values.astype(for_each_input.dtype) * for_each_input).astype(scales.dtype).mT


@functools.partial(jax.jit, static_argnames="bits")
def rounded(kernel: Array, *, bits: int) -> Quantized:
    """`kernel` [..., in, out], with each weight rounded to the nearest multiple of its group's scale."""
    *leading, d_in, d_out = kernel.shape
    *of_leading, of_in, of_out = layouts.spec(kernel)
    if bits == 4 and d_in % 2:
        raise ValueError(
            f"bits=4 stores the weights of two inputs in each byte, but a kernel of shape {kernel.shape} has an "
            "odd number of inputs. Use bits=8 for this kernel"
        )
    size = d_in if bits == 8 else next((n for n in range(_GROUP, d_in) if d_in % n == 0), d_in)
    weights = widened(layouts.place(kernel.mT, (*of_leading, of_out))).reshape(*leading, d_out, d_in // size, size)

    most = 2 ** (bits - 1) - 1
    peaks = jnp.abs(weights).max(axis=-1)
    scales = lax.optimization_barrier((peaks / most).astype(kernel.dtype))  # The barrier keeps this rounding.
    # A tiny float16 scale has few digits. If it was rounded down, it could clip the largest weights.
    would_clip = peaks > (most + 0.5) * widened(scales)
    scales = jnp.where(would_clip, jnp.nextafter(scales, jnp.full_like(scales, jnp.inf)), scales)
    steps = weights / jnp.where(scales == 0, 1, widened(scales))[..., None]
    values = jnp.round(steps).clip(-most, most).astype(jnp.int8).reshape(*leading, d_out, d_in)
    if bits == 4:
        pairs = (values + 8).astype(jnp.uint8).reshape(*leading, d_out, d_in // 2, 2)
        values = pairs[..., 0] | (pairs[..., 1] << 4)
    return Quantized(layouts.place(values, (*of_leading, of_out, of_in), kernel), scales, None, bits)


@functools.partial(jax.jit, static_argnames="is_decoding")
def _product(params: Quantized, x: Array, *, is_decoding: bool) -> Array:
    x = checks.floats("x", x, "d_in", last=params.shape[-2])
    # Without this, XLA makes the float kernels of all layers before a decoding loop starts, and keeps them.
    x, values = lax.optimization_barrier((x, params.values))
    params = params.replace(values=values)
    if not layouts.mesh_of(params, x).empty:
        return _through_floats(params, x)
    is_a_step = is_decoding and cpu_tuning.is_few_rows(x)
    if is_a_step and (_can_scale_last(params, x) or not cpu_tuning.IGNORES_BARRIERS):
        return cpu_tuning.on_cpu(_multiply_and_sum, _through_floats, params, x)
    if cpu_tuning.IGNORES_BARRIERS and len(values) % 2 == 0:
        return cpu_tuning.on_cpu(_in_halves, _through_floats, params, x)
    return _through_floats(params, x)


def _can_scale_last(params: Quantized, x: Array) -> bool:
    """Whether each output has one scale, and the float kernel would not be rounded to 16 bits."""
    has_one_group = params.bits == 8 and params.scales.shape[-1] == 1
    return has_one_group and not (is_narrow(params.scales.dtype) or is_narrow(x.dtype))


@jax.checkpoint  # The backward pass makes the float kernel again, and does not keep it.
def _through_floats(params: Quantized, x: Array) -> Array:
    return affine(Linear(params.kernel, params.bias), x)


def _in_halves(params: Quantized, x: Array) -> Array:
    """A loop over two halves of the outputs. The compiler cannot make a float kernel before the loop's turn comes."""
    halves = jax.tree.map(lambda w: w.reshape(2, len(w) // 2, *w.shape[1:]), params)
    return jnp.concatenate(list(lax.map(lambda half: _through_floats(half, x), halves)), axis=-1)


def _multiply_and_sum(params: Quantized, x: Array) -> Array:
    """A CPU's quickest form for a few rows. Where it can scale last, it writes no float kernel."""
    rows = widened(x).reshape(-1, x.shape[-1])

    def times_rows(weights: Array) -> Array:
        if len(rows) == 1:  # With an axis for it, one row takes ten times as long on JAX 0.10.
            return (weights.astype(rows.dtype) * rows).sum(axis=-1)[None]
        return (weights.astype(rows.dtype)[None] * rows[:, None]).sum(axis=-1)

    if _can_scale_last(params, x):
        y = times_rows(params.values) * params.scales.astype(rows.dtype).T
    else:  # Fused with the unpacking, the sum would take five times as long.
        y = times_rows(lax.optimization_barrier(params.kernel.T.astype(x.dtype)))
    return with_bias(y.reshape(*x.shape[:-1], y.shape[-1]).astype(x.dtype), params.bias)
