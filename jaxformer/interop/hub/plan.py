"""A model's params with, at each leaf, the place in a checkpoint that holds it. Reading and writing both follow it."""

import dataclasses
import operator
from typing import Any

import numpy as np

from jaxformer.inputs.config import Config
from jaxformer.interop.hub.family import Family, Head, Layer, Names, Settings
from jaxformer.interop.hub.places import Modules, Place, Stacked, split_linear, tensor, transposed
from jaxformer.layers.attention import AttentionParams
from jaxformer.layers.experts import Experts
from jaxformer.layers.ffn import FeedForwardParams
from jaxformer.layers.linear import Linear
from jaxformer.layers.norms import Norm, Scale
from jaxformer.layers.relative_bias import RelativeBias
from jaxformer.models.block import BlockParams
from jaxformer.models.embedding import EmbeddingParams
from jaxformer.models.heads import HeadParams, TaskHead
from jaxformer.models.images_and_audio import Frames, Patches
from jaxformer.models.stack import StackParams
from jaxformer.models.transformer import TransformerParams


@dataclasses.dataclass(frozen=True)
class Plan:
    family: Family
    settings: Settings
    cfg: Config
    head: Head | None
    labels: int = 0  # For a task's head.

    @property
    def prefix(self) -> str:
        if self.head is None:
            return ""
        return self.family.prefix if self.head.prefix is None else self.head.prefix

    @property
    def task(self) -> Head | None:
        """The head, if it is a task's."""
        return self.head if self.head is not None and self.head.classifier is not None else None

    @property
    def pad_id(self) -> int | None:
        """The token that a decoder's classifier passes over at the end of a text."""
        is_decoder_classifier = self.task is not None and self.task.pooling == "last" and self.cfg.encoder is None
        pad = self.settings.get("pad_token_id")
        return operator.index(pad) if is_decoder_classifier and pad is not None else None

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    def with_encoder_table(self, *modules: str) -> "Plan":
        """With a table of the encoder's own, in the first of these modules that the file has."""
        assert self.family.encoder_names is not None and self.cfg.encoder is not None
        family = self.family.replace(encoder_names={**self.family.encoder_names, "tokens": modules})
        cfg = self.cfg.replace(encoder=self.cfg.encoder.replace(vocab_size=self.cfg.vocab_size))
        return self.replace(family=family, cfg=cfg)

    def model(self) -> TransformerParams:
        family, cfg = self.family, self.cfg
        embedding, encoder = self._embedding(family.names, cfg), None
        if cfg.tie_embeddings and self.head is not None and self.head.kernel is not None:
            names = (*embedding.tokens.names, f"{self.head.kernel}.weight")
            embedding = embedding.replace(tokens=dataclasses.replace(embedding.tokens, names=names))
        embedding = family.embedding(embedding, Layer(Modules(self.prefix), self.settings, cfg, 0))
        if family.encoder_names is not None and cfg.encoder is not None:
            without_table = {**family.encoder_names, "tokens": None}
            of_source = self._embedding(without_table if family.shares_table else family.encoder_names, cfg.encoder)
            encoder = TransformerParams(of_source, self._stack(family.encoder_names, cfg.encoder), None)
        return TransformerParams(embedding, self._stack(family.names, cfg), self._head(), encoder)

    def _norm(self, part: str, module: str | None, size: int) -> Norm | None:
        if module is None or module.removeprefix(self.prefix) in self.family.absent:
            return None
        has_bias = self.cfg.norm == "layer" and self.family.has_bias(self.settings, part)
        scale = tensor(f"{module}.weight", size, offset=self.family.norm_offset)
        return Norm(scale, tensor(f"{module}.bias", size) if has_bias else None)

    def _in_full(self, names: Names, start: str = "") -> dict[str, Any]:
        return {part: self.prefix + start + name for part, name in names.items() if isinstance(name, str)}

    def _embedding(self, names: Names, cfg: Config) -> Any:
        modules, d = self._in_full(names), cfg.d_model
        if "patches" in modules:
            return self._patches(modules, d)
        positions = self._positions(modules["positions"], cfg.max_len or 0, d) if "positions" in modules else None
        if "frames" in modules:
            layers = [(modules["frames"], self.settings["num_mel_bins"]), (modules["second_frames"], d)]
            arrays: list[Any] = []
            for module, channels in layers:
                arrays += [
                    Place((f"{module}.weight",), (d, channels, 3), (3, channels, d), np.transpose),
                    tensor(f"{module}.bias", d),
                ]
            return Frames(*arrays, positions)  # type: ignore[call-arg]
        tables = [names["tokens"]] if isinstance(names["tokens"], str) else names["tokens"] or ()
        shape = (cfg.vocab_size or 0, d)
        tokens = Place(tuple(f"{self.prefix}{name}.weight" for name in tables), shape, shape) if tables else None
        types = modules.get("token_types") and tensor(
            f"{modules['token_types']}.weight", self.settings["type_vocab_size"], d
        )
        return EmbeddingParams(tokens, positions, types, self._norm("embedding_norm", modules.get("embedding_norm"), d))

    def _positions(self, module: str, rows: int, d: int) -> Any:
        skip, make = self.family.unused_positions, self.family.fixed_positions
        view, default = (lambda x: x[skip:]) if skip else None, (lambda: make(rows, d)) if make else None
        return Place((f"{module}.weight",), (skip + rows, d), (rows, d), view, default=default)

    def _patches(self, modules: Names, d: int) -> Any:
        image, patch = (np.broadcast_to(self.settings[name], 2).tolist() for name in ("image_size", "patch_size"))
        rows, columns, channels = image[0] // patch[0], image[1] // patch[1], self.settings["num_channels"]
        filters, grid = (f"{modules['patches']}.weight",), ((modules["grid"],), (1, 1 + rows * columns, d))
        places: list[Any] = [
            Place(filters, (d, channels, *patch), (*patch, channels, d), lambda x: x.transpose(2, 3, 1, 0)),
            tensor(f"{modules['patches']}.bias", d),
            Place(*grid, (rows, columns, d), lambda x: x[0, 1:]),
            Place((modules["class_token"],), (1, 1, d), (d,), lambda x: x[0, 0]),
            Place(*grid, (d,), lambda x: x[0, 0]),
        ]
        return Patches(*places)

    def _stack(self, names: Names, cfg: Config) -> StackParams:
        modules, score = self._in_full(names), None
        if "score" in modules:
            table = tensor(f"{modules['score']}.weight", self.settings["relative_attention_num_buckets"], cfg.num_heads)
            score = RelativeBias(table, self.settings["relative_attention_max_distance"], not cfg.causal)
        blocks = tuple(self._layer(names, cfg.for_layer(index), index) for index in range(cfg.num_layers))
        return StackParams(blocks, self._norm("final_norm", modules.get("final_norm"), cfg.d_model), score)

    def _layer(self, names: Names, cfg: Config, index: int) -> Any:
        start = names["layer"].format(index)
        block = self._block(self._in_full(names, start), names, cfg)
        return self.family.layer(block, Layer(Modules(self.prefix + start), self.settings, cfg, index))

    def _block(self, modules: Names, names: Names, cfg: Config) -> BlockParams:
        """The usual block, as far as the table of names describes it."""
        d, heads, kv_heads = cfg.d_model, cfg.num_heads * cfg.head_size, cfg.kv_heads * cfg.head_size
        shapes = {"query": (d, heads), "key": (d, kv_heads), "value": (d, kv_heads), "out": (heads, d)}
        shapes |= {f"cross_{part}": shape for part, shape in shapes.items()}
        shapes |= {"gate": (d, cfg.ffn_size), "up": (d, cfg.ffn_size), "down": (cfg.ffn_size, d)}
        shapes = {part: shapes[part] for part in modules if part in shapes}

        def linear(part: str) -> Any:
            together = {other: shape for other, shape in shapes.items() if modules[other] == modules.get(part)}
            return self._linear(part, modules[part], together) if together else None

        def norm(part: str, size: int = d) -> Norm | None:
            return self._norm(part, modules.get(part), size)

        def post(sublayer: str) -> Any:
            scale = modules.get(f"{sublayer}_scale")
            return Scale(tensor(scale, d)) if scale else norm(f"{sublayer}_post")

        sizes = (heads, kv_heads) if self.family.norms_span_heads else (cfg.head_size,) * 2
        projections = ("query", "key", "value", "out")
        attention = AttentionParams(*map(linear, projections), *map(norm, ("query_norm", "key_norm"), sizes))  # type: ignore
        cross = AttentionParams(*(linear(f"cross_{part}") for part in projections)) if "cross_out" in modules else None
        ffn = (
            self._experts(modules, names, cfg)
            if cfg.num_experts and "router" in modules
            else FeedForwardParams(*map(linear, ("up", "down", "gate")))
        )
        return BlockParams(
            attention, norm("attention_norm"), ffn, norm("ffn_norm"), post("attention"), post("ffn"),
            cross, norm("cross_attention_norm"),
        )  # fmt: skip

    def _linear(self, part: str, module: str, together: dict[str, tuple[int, int]]) -> Linear:
        """One of the maps that lie side by side in a module. Most have it to themselves."""
        d_in, widths = together[part][0], [width for _, width in together.values()]
        kernel = (tensor if self.family.kernels_are_in_out else transposed)(f"{module}.weight", d_in, sum(widths))
        bias = tensor(f"{module}.bias", sum(widths)) if self.family.has_bias(self.settings, part) else None
        groups = self.cfg.num_heads if self.family.fused_by_head else 1
        return split_linear(Linear(kernel, bias), widths, groups)[list(together).index(part)]

    def _experts(self, modules: Names, names: Names, cfg: Config) -> Experts:
        def kernels(part: str, d_in: int, d_out: int) -> Any:
            starts = [modules["expert"].format(index) for index in range(count)]
            return Stacked(
                tuple(transposed(f"{start}{names[f'expert_{part}']}.weight", d_in, d_out) for start in starts)
            )

        d, units, count = cfg.d_model, cfg.ffn_size, cfg.num_experts or 0
        router = Linear(transposed(f"{modules['router']}.weight", d, count))
        if "all_downs" in modules:  # Two tensors hold them all, with each one's gate above its up.
            both = tensor(modules["all_gates_and_ups"], count, 2 * units, d)
            gate = both.narrowed((count, d, units), lambda x: x[:, :units].mT)
            up = both.narrowed((count, d, units), lambda x: x[:, units:].mT)
            down = tensor(modules["all_downs"], count, d, units).narrowed((count, units, d), lambda x: x.mT)
        else:
            gate, up, down = kernels("gate", d, units), kernels("up", d, units), kernels("down", units, d)
        return Experts(router, up, down, gate, self.family.renormalize_experts)

    def _head(self) -> HeadParams | TaskHead | None:
        head, d, vocab = self.head, self.cfg.d_model, self.cfg.vocab_size or 0
        if head is None:
            return None
        transform, norm = None, self._norm("head_norm", head.norm, d)
        if head.transform is not None:
            bias = tensor(f"{head.transform}.bias", d) if self.family.has_bias(self.settings, "transform") else None
            transform = Linear(transposed(f"{head.transform}.weight", d, d), bias)
        if head.classifier is not None:
            kernel = transposed(
                f"{head.classifier}.weight", 2 * d if head.pooling == "first_and_mean" else d, self.labels
            )
            has_bias = True
            if head.classifier == "score":  # A decoder's, which has none where it classifies whole sequences.
                has_bias = head.pooling is None and self.settings.get("token_classification_bias", True)
            classifier = Linear(kernel, tensor(f"{head.classifier}.bias", self.labels) if has_bias else None)
            return TaskHead(classifier, transform, norm, head.pooling, head.activation, self.pad_id)
        bias = Place(head.bias, (vocab,), (vocab,)) if head.bias else None
        if head.bias == ("final_logits_bias",):
            bias = Place(
                head.bias, (1, vocab), (vocab,), lambda x: x[0], default=lambda: np.zeros((1, vocab), np.float32)
            )
        kernel = None if self.cfg.tie_embeddings else transposed(f"{head.kernel}.weight", d, vocab)
        return HeadParams(transform, norm, kernel, bias)  # type: ignore[arg-type]
