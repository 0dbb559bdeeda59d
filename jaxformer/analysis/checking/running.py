"""The programs that `check` runs. Each runs only a few times, so it is compiled without optimisation."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxformer._core import cpu_tuning, layouts, static_leaves
from jaxformer._core.dtypes import floats_of, is_float, with_floats
from jaxformer.analysis.checking.calls import Call
from jaxformer.analysis.checking.sample import Rows, Sample
from jaxformer.analysis.checking.subject import Subject
from jaxformer.analysis.tracing import trace
from jaxformer.decoding.context import cache_context
from jaxformer.decoding.init_cache import init_cache
from jaxformer.inputs.config import Config
from jaxformer.inputs.taps import EVERY_PART
from jaxformer.models.sharding import partition_specs
from jaxformer.site.cache import Cache


class Sharding(NamedTuple):
    mesh: Any
    fsdp: Any
    tensor: Any
    splits_length: bool = False  # Otherwise the batch is split.

    @classmethod
    def of(cls, subject: Subject, mesh: Any, fsdp: Any, tensor: Any) -> Self | None:
        if mesh is None:
            if fsdp is not None or tensor is not None:
                raise ValueError("fsdp= and tensor= name axes of a mesh, so check needs mesh= too")
            return None
        if not isinstance(mesh, jax.sharding.Mesh):
            raise TypeError(f"mesh must be a Mesh with devices, as from jax.make_mesh; got {type(mesh).__name__}")
        partition_specs(subject.params, subject.cfg, mesh, fsdp=fsdp, tensor=tensor)  # It raises if they do not fit.
        return cls(mesh, fsdp, tensor)

    @property
    def token_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.mesh.axis_names if name not in layouts.names(self.tensor))

    @property
    def ways(self) -> int:
        return int(np.prod([self.mesh.shape[name] for name in self.token_axes]))

    def put(self, params: Any, cfg: Config, rows: Rows) -> tuple[Any, Rows]:
        def on_mesh(x: Any, spec: PartitionSpec) -> Array:
            return jax.device_put(x, NamedSharding(self.mesh, spec))

        params = jax.tree.map(
            on_mesh, params, partition_specs(params, cfg, self.mesh, fsdp=self.fsdp, tensor=self.tensor)
        )
        if self.splits_length:
            return params, rows | {"x": on_mesh(rows["x"], PartitionSpec(None, self.token_axes))}
        split = jax.tree.map(lambda x: on_mesh(x, PartitionSpec(self.token_axes or None)), rows)
        return params, split | {"users_rows": rows["users_rows"]}


class Gradients(NamedTuple):
    out: Any
    of_weights: list[Any]  # For each float array among the params.
    of_input: Any  # None for token ids.
    of_parts: Any  # If traced, an ordered dict from (path, side, count) to [layers + 1, rows, length, …].


class Runner:
    """Runs calls on any copy of one subject's weights. If `is_traced`, it shows what passes between the parts."""

    def __init__(self, subject: Subject, sample: Sample, *, is_traced: bool = False) -> None:
        self.subject, self.sample, self.is_traced = subject, sample, is_traced
        options = cpu_tuning.QUICK_TO_COMPILE if jax.default_backend() == "cpu" else None
        compiled = functools.partial(jax.jit, compiler_options=options)
        self._whole_program = compiled(self._whole, static_argnums=2)
        self._decode_program, self._context_program = compiled(self.decode), compiled(self._with_context)
        self._gradient_program = compiled(self._gradients)
        self._zeros: Cache | None = None

    def outputs(self, params: Any, calls: list[Call], sharding: Sharding | None = None) -> Iterator[Any]:
        """Each call's output with one batch axis, or if traced what `EVERY_PART` captures."""
        cache = None
        for call in calls:
            with self._inputs(params, call, sharding) as (hidden, rows):
                if call.cache is None:
                    out = self._whole_program(hidden, rows, call.batch)
                else:
                    cache = self._empty_cache(hidden, call) if call.cache == "empty" else cache
                    out, cache = self._decode_program(hidden, rows, cache)
            yield jax.device_get(out)

    def gradients(self, params: Any, call: Call, cotangent: np.ndarray, sharding: Sharding | None = None) -> Gradients:
        with self._inputs(params, call, sharding) as (hidden, rows):
            return jax.device_get(self._gradient_program(hidden, rows, cotangent))

    @contextlib.contextmanager
    def _inputs(self, params: Any, call: Call, sharding: Sharding | None) -> Iterator[tuple[Any, Rows]]:
        hidden, rows = static_leaves.hide(params), self.sample.rows_of(call)
        if sharding is None:
            yield hidden, rows
            return
        with jax.set_mesh(sharding.mesh):
            yield sharding.put(hidden, self.subject.cfg, rows)

    def _whole(self, hidden: Any, rows: Rows, batch: str) -> Any:
        def run(rows: Rows) -> Any:
            x, keywords = self.sample.arguments(rows)
            out, notes = self._call(self.subject.on_whole_sequences, hidden, x, **keywords)
            return notes if self.is_traced else out

        if batch == "no axis":
            return jax.tree.map(lambda y: y[None], run(jax.tree.map(lambda x: x[0], rows)))
        if batch == "two axes":
            out = run(jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), rows))
            return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), out)
        return jax.vmap(run)(rows) if batch == "vmap" else run(rows)

    def decode(self, hidden: Any, rows: Rows, cache: Cache) -> tuple[Any, Cache]:
        x, keywords = self.sample.arguments(rows)
        keywords = {name: keywords[name] for name in keywords.keys() - {"context", "context_mask"}}
        (out, cache), notes = self._call(self.subject.with_a_cache, hidden, x, cache, **keywords)
        return notes if self.is_traced else out, cache

    def _call(self, fn: Callable[..., Any], hidden: Any, x: Any, *args: Any, **keywords: Any) -> tuple[Any, Any]:
        capture = [EVERY_PART] if self.is_traced else []
        out, captured = trace(fn, static_leaves.show(hidden), x, self.subject.cfg, *args, capture=capture, **keywords)
        return out, captured.get(EVERY_PART)

    def shapes_of_cache(self, hidden: Any, call: Call) -> Cache:
        rows, zeros = self._without_context(hidden, call)
        return jax.eval_shape(self._with_context, hidden, rows, zeros) if "context" in rows else zeros

    def _empty_cache(self, hidden: Any, call: Call) -> Cache:
        rows, zeros = self._without_context(hidden, call)
        return self._context_program(hidden, rows, zeros) if "context" in rows else zeros

    def _without_context(self, hidden: Any, call: Call) -> tuple[Rows, Cache]:
        """The inputs of one token, and a cache of zeros. Every decoded call has the same rows."""
        rows = self.sample.rows_of(Call(call.sequences, call.tokens[:, :1]))
        if self._zeros is None:
            params, cond = static_leaves.show(hidden), self.sample.arguments(rows)[1].get("cond")
            sizes = len(call.sequences), self.sample.length
            shapes = jax.eval_shape(
                lambda: init_cache(self.subject.cfg, *sizes, params=params, cond=cond, rolling=True)
            )
            self._zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return rows, self._zeros

    def _with_context(self, hidden: Any, rows: Rows, cache: Cache) -> Cache:
        params, (_, keywords) = static_leaves.show(hidden), self.sample.arguments(rows)
        mask, cond = keywords["context_mask"], keywords.get("cond")
        return cache_context(params, keywords["context"], self.subject.cfg, cache, mask=mask, cond=cond)

    def _gradients(self, hidden: Any, rows: Rows, cotangent: Array) -> Gradients:
        x, keywords = self.sample.arguments(rows)

        def run(weights: list[Array], floats: Array | None, probe: Callable[..., Array] | None) -> Array:
            params = static_leaves.show(with_floats(hidden, weights))
            edit, inputs = {} if probe is None else {EVERY_PART: probe}, x if floats is None else floats
            return trace(self.subject.on_whole_sequences, params, inputs, self.subject.cfg, edit=edit, **keywords)[0]

        weights, floats = floats_of(hidden), x if is_float(x) else None
        zeros: dict[Any, Any] = collections.OrderedDict()
        if self.is_traced:
            types: dict[Any, Any] = {}
            jax.eval_shape(lambda: run(weights, floats, _Probe(types, None)))
            layers = self.subject.cfg.num_layers + 1
            zeros.update({name: jnp.zeros((layers, *x.shape), x.dtype) for name, x in types.items()})

        def probed(weights: list[Array], floats: Array | None, zeros: Any) -> Array:
            return run(weights, floats, _Probe({}, zeros) if self.is_traced else None)

        out, pull_back = jax.vjp(probed, weights, floats, zeros)
        return Gradients(out, *pull_back(layouts.like(cotangent.astype(out.dtype), out)))


class _Probe:
    """Adds zeros to what enters and leaves each part. The gradient of those zeros is the gradient at that place."""

    def __init__(self, types: dict[Any, Any], zeros: dict[Any, Array] | None) -> None:
        self.types, self.zeros = types, zeros

    def __call__(self, place: tuple[str, str, Array], layer: Array) -> Array:
        path, side, x = place
        name = path, side, sum(known[:2] == (path, side) for known in self.types)  # Each kind of layer is traced anew.
        self.types[name] = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return x if self.zeros is None else x + layouts.like(self.zeros[name][layer], x)
