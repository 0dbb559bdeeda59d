"""Embeddings of images and of audio, which take the place of a token table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxformer._core import checks, layouts, parts
from jaxformer._core.dtypes import widened
from jaxformer.inputs import masks
from jaxformer.inputs.config import Config, read_input
from jaxformer.inputs.masks import Mask
from jaxformer.layers.activations import ACTIVATIONS
from jaxformer.layers.linear import Linear, affine, normal
from jaxformer.site.dropout import embedding_dropout
from jaxformer.site.record import Record
from jaxformer.site.site import Site


@parts.part
class Patches(struct.PyTreeNode):
    """The patch embedding of a Vision Transformer (ViT), which turns an image into one token for each patch.

    It goes in the `embedding` slot of a `TransformerParams`, and `init_patches` makes it. The model then takes images
    `[*batch, height, width, channels]` in place of token ids. It follows Dosovitskiy et al. (2021).

    The patches become tokens row by row. Pixels beyond the last whole patch are left out. If there is a class token, it
    comes first. A mask describes these tokens, and not the pixels. It cannot have `segments`. The only position
    embeddings that are added are `grid` and `class_position`, whatever `cfg.positions` says.

    Attributes:
        filters: The projection of one patch, `[patch_height, patch_width, channels, d_model]`.
        bias: The bias of that projection, `[d_model]`, or None.
        grid: The position embedding of each patch, `[rows, columns, d_model]`, or None. For an image of another size,
            it is resized by bicubic interpolation, with the same weights as PyTorch uses.
        class_token: A learned token that goes before the patches, `[d_model]`, or None.
        class_position: A position embedding that is added to the class token, `[d_model]`, or None.
    """

    filters: Array = parts.array("height", "width", "channels", "embed")
    bias: Array | None = parts.array("embed", default=None)
    grid: Array | None = parts.array("rows", "columns", "embed", default=None)
    class_token: Array | None = parts.array("embed", default=None)
    class_position: Array | None = parts.array("embed", default=None)

    def _run(self, images: Array, *, site: Site) -> Array:
        images, record = _ready(*self.read(images), self.filters, site)
        return _finished(self.embed(images, record), images.dtype, record)

    def read(self, images: Any) -> tuple[Array, tuple[int, ...]]:
        """Check a batch of images, and work out how many tokens each becomes.

        Args:
            images: The images, `[*batch, height, width, channels]`.

        Returns:
            The images as a JAX array, and the tuple `(*batch, tokens)`. The count includes any class token.

        Raises:
            ValueError: If the images have the wrong number of channels, or are smaller than one patch.
            TypeError: If the images are not floating-point.
        """
        height, width, channels, _ = self.filters.shape
        images = checks.floats("images", images, "height", "width", "channels", last=channels)
        if not (count := (images.shape[-3] // height) * (images.shape[-2] // width)):
            raise ValueError(
                f"images must be at least as large as one patch of {height} × {width} pixels, got shape {images.shape}"
            )
        return images, (*images.shape[:-3], count + (self.class_token is not None))

    def embed(self, images: Array, scope: Record) -> Array:
        """Compute the tokens before dropout, as an internal step of the model.

        To embed images yourself, call `jaxformer.embed` with these parameters.

        Args:
            images: The images that `read` returns, `[*batch, height, width, channels]`.
            scope: The library's internal record of the current call.

        Returns:
            The tokens, `[*batch, tokens, d_model]`, in at least float32.
        """
        (height, width, channels, d_model), batch = self.filters.shape, images.shape[:-3]
        rows, columns, first = images.shape[-3] // height, images.shape[-2] // width, int(self.class_token is not None)
        layout = layouts.sharding(layouts.spec(images)[:-3], images)
        pixels = images[..., : rows * height, : columns * width, :]
        pixels = pixels.reshape(*batch, rows, height, columns, width, channels, out_sharding=layout).swapaxes(-4, -3)
        pixels = pixels.reshape(*batch, rows * columns, height * width * channels, out_sharding=layout)
        pixels = scope.clear(_pad_length(pixels, first, 0))[..., first:, :]
        x = widened(_project(self.filters, self.bias, pixels))
        if self.grid is not None:
            x = x + layouts.like(_resized(_whole(self.grid, x), rows, columns).reshape(rows * columns, d_model), x)
        if self.class_token is None:
            return x
        token = sum(_whole(part, x) for part in (self.class_token, self.class_position) if part is not None)
        return jnp.concatenate([jnp.zeros_like(x[..., :1, :]) + layouts.like(jnp.asarray(token), x), x], axis=-2)


@parts.part
class Frames(struct.PyTreeNode):
    """Whisper's audio embedding, which turns a spectrogram into one token for every two frames.

    It goes in the `embedding` slot of a `TransformerParams`, and `init_frames` makes it. The model then takes audio
    features `[*batch, frames, mels]` in place of token ids. It follows Radford et al. (2023).

    It applies two convolutions of width 3, each followed by GELU. The second has a stride of 2, so there are
    `(frames + 1) // 2` tokens. It then adds `positions`. It never adds sinusoids, whatever `cfg.positions` says.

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

    filters: Array = parts.array("width", "channels", "embed")
    bias: Array | None = parts.array("embed")
    second_filters: Array = parts.array("width", "channels", "embed")
    second_bias: Array | None = parts.array("embed")
    positions: Array | None = parts.array("positions", "embed", default=None)

    def _run(self, features: Array, *, site: Site) -> Array:
        features, record = _ready(*self.read(features), self.filters, site)
        return _finished(self.embed(features, record, record.real_frames), features.dtype, record)

    def read(self, features: Any) -> tuple[Array, tuple[int, ...]]:
        """Check a batch of audio features, and work out how many tokens each clip becomes.

        Args:
            features: The audio features, `[*batch, frames, mels]`.

        Returns:
            The features as a JAX array, and the tuple `(*batch, tokens)`.

        Raises:
            ValueError: If the features have the wrong number of mel bins, or more frames than `positions` covers.
            TypeError: If the features are not floating-point.
        """
        features = checks.floats("features", features, "frames", "mels", last=self.filters.shape[1])
        *batch, frames, _ = features.shape
        if self.positions is not None and frames > 2 * len(self.positions):
            raise ValueError(
                f"Frames.positions covers {2 * len(self.positions)} frames, but {frames} frames were given. "
                "Split the audio into shorter clips"
            )
        return features, (*batch, (frames + 1) // 2)

    def embed(self, features: Array, scope: Record, real_frames: Any = None) -> Array:
        """Compute the tokens before dropout, as an internal step of the model.

        To embed audio yourself, call `jaxformer.embed` with these parameters.

        Args:
            features: The features that `read` returns, `[*batch, frames, mels]`.
            scope: The library's internal record of the current call.
            real_frames: True for the frames that are not padding, `[*batch, frames]`. None uses the mask of the tokens.

        Returns:
            The tokens, `[*batch, tokens, d_model]`, in at least float32.
        """
        *batch_split, length_split, _ = layouts.spec(features)
        features, valid = layouts.place(features, batch_split), scope.mask.valid  # A frame needs its neighbours.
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
        return x + layouts.rows_of(_whole(self.positions, x), layouts.like(scope.positions, x[..., 0]))


def _ready(x: Array, token_shape: tuple[int, ...], filters: Array, site: Site) -> tuple[Array, Record]:
    dtype = filters.dtype if site.cfg.dtype is None else site.cfg.dtype
    return x.astype(dtype), site._record.replace(has_tokens=token_shape == site._record.shape)


def _finished(x: Array, dtype: Any, record: Record) -> Array:
    x = read_input(x, record.cfg, name="the embedding's output").astype(dtype)
    return record.clear(embedding_dropout(x, record.cfg, record.dropout_key))


def is_by_frames(mask: Mask | None, tokens: int) -> bool:
    """Whether `mask.valid` has an entry for each of the frames that make this many tokens."""
    shape = () if mask is None or mask.valid is None else jnp.asarray(mask.valid).shape
    return bool(shape) and shape[-1] != tokens and (shape[-1] + 1) // 2 == tokens


def mask_by_tokens(mask: Any, tokens: int) -> Mask | None:
    """The mask of the tokens that `Frames` makes, from one that may be by frames."""
    if not is_by_frames(mask, tokens):
        return mask
    valid = masks.read(Mask(mask.valid), jnp.asarray(mask.valid).shape).valid
    return mask.replace(valid=_from_an_even_frame(valid[..., None], valid)[..., ::2, 0])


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
