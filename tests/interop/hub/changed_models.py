"""The changes that `save_pretrained` accepts, made as a user would make them."""

import jax.numpy as jnp
import numpy as np
from helpers import normal

import jaxformer as jf


def grown(params, cfg, more=6):
    """With random rows for `more` tokens, in each table and in the head."""

    def longer(x, axis=0):
        if x is None:
            return None
        shape = (*x.shape[:axis], more, *x.shape[axis + 1 :])
        return jnp.concatenate([x, 0.3 * normal(*shape)], axis)

    embedding = params.embedding
    if isinstance(embedding, jf.PerLayerEmbedding):
        inner = embedding.inner.replace(tokens=longer(embedding.inner.tokens))
        params = params.replace(embedding=embedding.replace(inner=inner, layer_table=longer(embedding.layer_table)))
    elif getattr(embedding, "tokens", None) is not None:
        params = params.replace(embedding=embedding.replace(tokens=longer(embedding.tokens)))
    if isinstance(head := params.head, jf.HeadParams):
        params = params.replace(head=head.replace(kernel=longer(head.kernel, 1), bias=longer(head.bias)))
    if cfg.encoder:
        encoder, encoder_cfg = grown(params.encoder, cfg.encoder, more)
        params, cfg = params.replace(encoder=encoder), cfg.replace(encoder=encoder_cfg)
    return params, cfg.replace(vocab_size=cfg.vocab_size and cfg.vocab_size + more)


def pruned(params, cfg, keep):
    """With only the layers `keep`."""
    pattern = cfg.layer_pattern and tuple(cfg.layer_pattern[index % len(cfg.layer_pattern)] for index in keep)
    params = jf.modify(params, "stack.blocks", lambda blocks: tuple(blocks[index] for index in keep))
    if isinstance(params.embedding, jf.PerLayerEmbedding):
        columns = np.arange(params.embedding.layer_table.shape[1]).reshape(cfg.num_layers, -1)[list(keep)].ravel()
        for path in ("embedding.layer_table", "embedding.projection.kernel"):
            params = jf.modify(params, path, lambda x: x[:, columns])
    return params, cfg.replace(num_layers=len(keep), layer_pattern=pattern)


def rescaled(cfg, scaling):
    """With `scaling` in every layer, and each layer's base three times as large."""
    pattern = cfg.layer_pattern and tuple(
        {**entry, "rope_base": 3 * cfg.for_layer(index).rope_base, "rope_scaling": scaling}
        for index, entry in enumerate(cfg.layer_pattern)
    )
    return cfg.replace(rope_base=3 * cfg.rope_base, rope_scaling=scaling, max_len=160, layer_pattern=pattern)
