import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, close, make, normal, token_ids

import jaxformer as jf
from jaxformer import training
from jaxformer.training import loss


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"dropout": 0.2}, {"tie_embeddings": True, "logit_cap": 2.0, "logit_scale": 0.7}], ids=str
)
def test_it_equals_the_loss_of_all_the_logits(changes, monkeypatch):
    monkeypatch.setattr(loss, "_MOST_LOGITS", 1)
    monkeypatch.setattr(loss, "_LEAST_CLASSES", 5)  # Three slices of 13 classes, so the last overlaps.
    cfg, tokens, weights = SMALL.replace(num_layers=1, **changes), token_ids(3, 11), abs(normal(3, 11))
    mask = jf.Mask(np.arange(11) < np.array([[11], [4], [0]]), segments=np.arange(11) // 6)
    options = {"mask": mask, "key": jax.random.key(0)}

    def ours(params):
        return training.model_loss(params, tokens, cfg, weights=weights, **options)

    def whole(params):
        return training.next_token_loss(
            jf.transformer(params, tokens, cfg, **options), tokens, mask=mask, weights=weights
        )

    close(
        *(jax.jit(jax.value_and_grad(fn, has_aux=True))(make(jf.init_transformer, cfg)) for fn in (ours, whole)), 1e-4
    )


def test_the_gradients_scratch_with_4096_tokens_and_128000_classes():
    cfg = jf.Config(d_model=256, num_heads=4, vocab_size=128_000, causal=True, tie_embeddings=True)
    params, tokens = (
        jax.eval_shape(jf.init_transformer, jax.random.key(0), cfg),
        jax.ShapeDtypeStruct((4, 1024), jnp.int32),
    )
    program = jax.jit(jax.grad(training.model_loss, has_aux=True)).lower(params, tokens, cfg).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.7e9
