"""Embeddings of images and of audio, which take the place of a token table."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxformer._core import checks, layouts, parts
from jaxformer._core.dtypes import widened
from jaxformer._core.parts import field
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config, read_input
from jaxformer.inputs.masks import Mask
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.linear import Linear, affine, normal
from jaxformer.models.embedding import Signal
from jaxformer.site.dropout import embedding_rate
from jaxformer.site.site import Site


class Patches(Signal):
    """The patch embedding of a Vision Transformer (ViT), which turns an image into one token for each patch.

    It goes in the `embedding` slot of a `TransformerParams`, and `init_patches` makes it. The model then takes images
    `[*batch, height, width, channels]` in place of token ids. It follows Dosovitskiy et al. (2021).

    The patches become tokens row by row. Pixels beyond the last whole patch are left out. If there is a class token, it
    comes first. A mask describes these tokens, and not the pixels. It cannot have `segments`. The only position
    embeddings that are added are `grid` and `class_position`. Without a `grid`, `cfg.positions` must be
    `"rope"`, `"alibi"` or `"none"`.

    Attributes:
        filters: The projection of one patch, `[patch_height, patch_width, channels, d_model]`.
        bias: The bias of that projection, `[d_model]`, or None.
        grid: The position embedding of each patch, `[rows, columns, d_model]`, or None. For an image of another size,
            it is resized by bicubic interpolation, with the same weights as PyTorch uses.
        class_token: A learned token that goes before the patches, `[d_model]`, or None.
        class_position: A position embedding that is added to the class token, `[d_model]`, or None.
    """

    filters: Array = field("height", "width", "channels", "embed")
    bias: Array | None = field("embed", default=None)
    grid: Array | None = field("rows", "columns", "embed", default=None)
    class_token: Array | None = field("embed", default=None)
    class_position: Array | None = field("embed", default=None)

    @parts.low_level
    def __call__(self, images: Array, *, site: Site) -> Array:
        _check_has_positions(self, self.grid, site.cfg)
        valid = site.given("mask").valid if self.token_shape(images) == site.valid.shape else None
        images = images.astype(self.filters.dtype if site.cfg.dtype is None else site.cfg.dtype)
        return _finished(self._embed(images, valid), images.dtype, valid, site)

    def token_shape(self, x: Any) -> tuple[int, ...]:
        height, width, channels, _ = self.filters.shape
        images = checks.floats("images", x, "height", "width", "channels", last=channels)
        if not (count := (images.shape[-3] // height) * (images.shape[-2] // width)):
            raise ValueError(
                f"images must be at least as large as one patch of {height} × {width} pixels, got shape {images.shape}"
            )
        return (*images.shape[:-3], count + (self.class_token is not None))

    def input_shape(self, length: int) -> tuple[int, ...]:
        (height, width, channels, _), count = self.filters.shape, length - (self.class_token is not None)
        if self.grid is not None and math.prod(self.grid.shape[:2]) == count:
            rows = self.grid.shape[0]
        else:
            rows = max((rows for rows in range(1, math.isqrt(count) + 1) if count % rows == 0), default=1)
        return rows * height, count // rows * width, channels

    def _embed(self, images: Array, valid: Array | None) -> Array:
        (height, width, channels, d_model), batch = self.filters.shape, images.shape[:-3]
        rows, columns, first = images.shape[-3] // height, images.shape[-2] // width, int(self.class_token is not None)
        layout = layouts.sharding(layouts.spec(images)[:-3], images)
        pixels = images[..., : rows * height, : columns * width, :]
        pixels = pixels.reshape(*batch, rows, height, columns, width, channels, out_sharding=layout).swapaxes(-4, -3)
        pixels = pixels.reshape(*batch, rows * columns, height * width * channels, out_sharding=layout)
        pixels = masks.zero_padding(_pad_length(pixels, first, 0), valid)[..., first:, :]
        x = widened(_project(self.filters, self.bias, pixels))
        if self.grid is not None:
            x = x + layouts.like(_resized(_whole(self.grid, x), rows, columns).reshape(rows * columns, d_model), x)
        if self.class_token is None:
            return x
        token = sum(_whole(part, x) for part in (self.class_token, self.class_position) if part is not None)
        return jnp.concatenate([jnp.zeros_like(x[..., :1, :]) + layouts.like(jnp.asarray(token), x), x], axis=-2)


class Frames(Signal):
    """Whisper's audio embedding, which turns a spectrogram into one token for every two frames.

    It goes in the `embedding` slot of a `TransformerParams`, and `init_frames` makes it. The model then takes audio
    features `[*batch, frames, mels]` in place of token ids. It follows Radford et al. (2023).

    It applies two convolutions of width 3, each followed by GELU. The second has a stride of 2, so there are
    `(frames + 1) // 2` tokens. It then adds `positions`. It never adds sinusoids. So without that table,
    `cfg.positions` must be `"rope"`, `"alibi"` or `"none"`.

    For padded clips, `mask.valid` may have one entry for each frame. Each clip then gives the same tokens as it would
    alone. `mask.valid` may instead have one entry for each token, which then stands for both of that token's frames.
    The mask cannot have `segments`.

    Attributes:
        filters: The weights of the first convolution, `[3, mels, d_model]`.
        bias: The bias of the first convolution, `[d_model]`, or None.
        second_filters: The weights of the second convolution, `[3, d_model, d_model]`.
        second_bias: The bias of the second convolution, `[d_model]`, or None.
        positions: The position embedding of each token, `[max_len, d_model]`, or None. With this table, the input may
            have at most `2 * max_len` frames.
    """

    filters: Array = field("width", "channels", "embed")
    bias: Array | None = field("embed")
    second_filters: Array = field("width", "channels", "embed")
    second_bias: Array | None = field("embed")
    positions: Array | None = field("positions", "embed", default=None)

    frames_per_token: ClassVar[int] = 2

    @parts.low_level
    def __call__(self, features: Array, *, site: Site) -> Array:
        _check_has_positions(self, self.positions, site.cfg)
        valid = site.given("mask").valid if self.token_shape(features) == site.valid.shape else None
        features = features.astype(self.filters.dtype if site.cfg.dtype is None else site.cfg.dtype)
        return _finished(self._embed(features, valid, site), features.dtype, valid, site)

    def token_shape(self, x: Any) -> tuple[int, ...]:
        features = checks.floats("features", x, "frames", "mels", last=self.filters.shape[1])
        *batch, frames, _ = features.shape
        if self.positions is not None and frames > 2 * len(self.positions):
            raise ValueError(
                f"Frames.positions covers {2 * len(self.positions)} frames, but {frames} frames were given. "
                "Split the audio into shorter clips"
            )
        return (*batch, (frames + 1) // 2)

    def input_shape(self, length: int) -> tuple[int, ...]:
        return self.frames_per_token * length, self.filters.shape[1]

    def token_mask(self, mask: Any, length: int) -> Mask | None:
        shape = () if mask is None or mask.valid is None else jnp.asarray(mask.valid).shape
        if not shape or shape[-1] == length or (shape[-1] + 1) // 2 != length:  # It is not by frames.
            return mask
        valid = masks.read(Mask(mask.valid), shape).valid
        return mask.replace(valid=_from_an_even_frame(valid[..., None], valid)[..., ::2, 0])

    def _embed(self, features: Array, valid: Any, site: Site) -> Array:
        *batch_split, length_split, _ = layouts.spec(features)
        features = layouts.place(features, batch_split)  # A frame needs its neighbours.
        real_frames = site.given("input_valid")
        if real_frames is not None:
            valid = masks.read(Mask(real_frames), features.shape[:-1]).valid
            features, valid = _from_an_even_frame(features, valid), _from_an_even_frame(valid[..., None], valid)[..., 0]
        elif valid is not None:
            valid = jnp.stack([valid, valid], axis=-1).reshape(*valid.shape[:-1], -1)[..., : features.shape[-2]]

        def convolve(filters: Array, bias: Array | None, x: Array, stride: int) -> Array:
            frames = x.shape[-2]
            x = _pad_length(masks.zero_padding(x, valid), 1, 1)
            neighbours = [jax.lax.slice_in_dim(x, start, start + frames, stride, x.ndim - 2) for start in range(3)]
            return ACTIVATIONS["gelu"](_project(filters, bias, jnp.concatenate(neighbours, axis=-1)))

        x = widened(convolve(self.second_filters, self.second_bias, convolve(self.filters, self.bias, features, 1), 2))
        if length_split and x.shape[-2] % layouts.ways(length_split, x) == 0:
            x = layouts.place(x, (*batch_split, length_split))
        if self.positions is None:
            return x
        return x + layouts.rows_of(_whole(self.positions, x), layouts.like(site.given("positions"), x[..., 0]))


def _check_has_positions(part: Signal, table: Array | None, cfg: Config) -> None:
    if table is None and cfg.positions in ("sinusoidal", "learned"):
        raise ValueError(
            f"cfg.positions is {cfg.positions!r}, but {type(part).__name__} adds only its own table of positions, "
            f"and this one has none. Give it a table, as init_patches does, or init_frames with cfg.max_len. "
            f"Or set positions to 'rope', 'alibi' or 'none'"
        )


def _finished(x: Array, dtype: Any, valid: Array | None, site: Site) -> Array:
    x = read_input(x, site.cfg, name="the embedding's output").astype(dtype)
    return masks.zero_padding(site.dropout(x, embedding_rate(site.cfg)), valid)


def _from_an_even_frame(x: Array, valid: Array) -> Array:
    """x [*batch, frames, n], one frame earlier in rows whose clip starts on an odd one. Tokens centre on even ones."""
    starts_on_odd = jnp.argmax(valid, axis=-1) % 2 == 1
    return jnp.where(layouts.like(starts_on_odd[..., None, None], x), _pad_length(x[..., 1:, :], 0, 1), x)


def _whole(weights: Array, x: Array) -> Array:
    return layouts.gathered(jnp.asarray(weights), x).astype(x.dtype)


def _project(filters: Array, bias: Array | None, x: Array) -> Array:
    return affine(Linear(layouts.gathered(jnp.asarray(filters)).reshape(-1, filters.shape[-1]), bias), x)


def _pad_length(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(before, after), (0, 0)])


def _resized(grid: Array, rows: int, columns: int) -> Array:
    if grid.shape[:2] == (rows, columns):
        return grid
    down, across = (
        jnp.asarray(_bicubic(*sizes), grid.dtype) for sizes in zip(grid.shape, (rows, columns), strict=False)
    )
    return jnp.einsum("ia,jb,abd->ijd", down, across, grid, precision="highest")


def _bicubic(old: int, new: int) -> np.ndarray:
    """[new, old]: PyTorch's weights, which published models expect. Unlike JAX's, a = -0.75 and edges repeat."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)])


@functools.partial(jax.jit, static_argnames=("image_size", "patch_size", "channels"))
def init_patches(key: Array, cfg: Config, *, image_size: int, patch_size: int, channels: int = 3) -> Patches:
    """Create the patch embedding of a Vision Transformer, for square images and square patches.

    The filters are normal with variance `1 / (patch_size**2 * channels)`, as in `init_linear`. The grid of positions
    and the class token are normal with standard deviation 0.02. If `cfg.use_bias` is True there is a bias, which starts
    at zero. `class_position` is None.

    Args:
        key: A random key.
        cfg: The config.
        image_size: The height and width of an image in pixels, at most 2¹⁶. The grid has `image_size // patch_size`
            rows and as many columns. The embedding also takes images of other sizes.
        patch_size: The height and width of a patch in pixels.
        channels: The number of channels in an image.

    Returns:
        A `Patches`, for the `embedding` slot of a `TransformerParams`.

    Raises:
        ValueError: If a size is out of range, or `patch_size` is larger than `image_size`.
    """
    patch_size = checks.positive_int("patch_size", patch_size, checks.positive_int("image_size", image_size, 2**16))
    shape, side = (patch_size, patch_size, checks.positive_int("channels", channels)), image_size // patch_size
    filters, grid, token = jax.random.split(key, 3)
    return Patches(
        filters=normal(filters, (*shape, cfg.d_model), (patch_size**2 * channels) ** -0.5, cfg.param_dtype),
        bias=jnp.zeros(cfg.d_model, cfg.param_dtype) if cfg.use_bias else None,
        grid=normal(grid, (side, side, cfg.d_model), 0.02, cfg.param_dtype),
        class_token=normal(token, (cfg.d_model,), 0.02, cfg.param_dtype),
    )


@functools.partial(jax.jit, static_argnames="mels")
def init_frames(key: Array, cfg: Config, *, mels: int) -> Frames:
    """Create an audio embedding like Whisper's.

    Each convolution's filters are normal with variance `1 / (3 * channels)`, where `channels` is the width of its
    input. If `cfg.use_bias` is True there are biases, which start at zero. If `cfg.max_len` is set, there is a table of
    that many positions, which is normal with standard deviation 0.02.

    Args:
        key: A random key.
        cfg: The config. Its `max_len` counts tokens, and each token covers two frames.
        mels: The number of features in each frame, such as the bins of a mel spectrogram.

    Returns:
        A `Frames`, for the `embedding` slot of a `TransformerParams`.
    """
    keys, d_model = jax.random.split(key, 3), cfg.d_model

    def layer(key: Array, channels: int) -> tuple[Array, Array | None]:
        filters = normal(key, (3, channels, d_model), (3 * channels) ** -0.5, cfg.param_dtype)
        return filters, jnp.zeros(d_model, cfg.param_dtype) if cfg.use_bias else None

    positions = None if cfg.max_len is None else normal(keys[2], (cfg.max_len, d_model), 0.02, cfg.param_dtype)
    return Frames(*layer(keys[0], checks.positive_int("mels", mels)), *layer(keys[1], d_model), positions)
