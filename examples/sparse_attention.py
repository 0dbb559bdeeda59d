"""DeepSeek's sparse attention (DeepSeek-AI, 2025, "DeepSeek-V3.2"): a small indexer picks the keys for each query.

    Iₜₛ = Σⱼ wₜⱼ ReLU(qᴵₜⱼ · kᴵₛ)        Sₜ = the k visible tokens s with the greatest Iₜₛ
    pₜ = softmax(qₜ · kₛ / √d) over Sₜ        yₜ = Σₛ pₜₛ vₛ        Lₜ = KL(mean of pₜ over heads ‖ softmax(Iₜ) over Sₜ)

The choice has no gradient, so the indexer learns from L alone, and L trains nothing else. The paper first warms the
indexer up under dense attention, and uses it with latent attention. Here it is sparse from the start, on plain heads.

The ReLU makes ties at zero common. `top_k` gives a tie to the lower index, and `site.map_queries` gives the keys in
order of arrival. So the earlier token wins, whether the sequence is padded, packed or decoded.
"""

import counting
import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

import jaxformer as jf
from jaxformer import training

CFG = jf.Config(d_model=32, num_heads=4, num_layers=2, vocab_size=counting.VOCAB, causal=True, positions="rope")


def index_loss(pattern, index_scores, is_seen):
    target = jax.lax.stop_gradient(pattern.mean(axis=0))
    log_shares = jnp.where(is_seen, jax.nn.log_softmax(index_scores), 0)
    return (xlogy(target, target) - target * log_shares).sum()


class SparseAttention(jf.Part):
    attention: jf.AttentionParams
    index_query: jf.Linear
    index_key: jf.Linear  # One head, which all of the indexer's query heads read.
    index_norm: jf.Norm
    index_weights: jf.Linear  # One output for each of those heads.
    top_k: int = jf.field(static=True)

    def attend(self, query, keys, visible):
        """For one token. It may see fewer than `top_k` keys, so some that it chooses may be hidden."""
        (q, index_q, w), (k, v, index_k) = jax.tree.map(lambda x: x.astype(jnp.float32), (query, keys))
        index_scores = w @ jax.nn.relu(index_q @ index_k.T) * index_q.size**-0.5
        index_scores, chosen = jax.lax.top_k(jnp.where(visible, index_scores, -jnp.inf), min(self.top_k, len(k)))
        k, v = (jnp.repeat(x[chosen], len(q) // x.shape[1], axis=1) for x in (k, v))
        scores = jnp.einsum("hc,shc->hs", q, k) * q.shape[-1] ** -0.5
        pattern = jax.nn.softmax(jnp.where(visible[chosen], scores, -jnp.inf))
        return jnp.einsum("hs,shc->hc", pattern, v), index_loss(pattern, index_scores, visible[chosen])

    def __call__(self, h, *, site):
        q, k, v = site.project(self.attention, h)
        detached = jax.lax.stop_gradient(h)
        w = site.apply(self.index_weights, detached)
        index_q = site.rotate(site.apply(self.index_query, detached).reshape(*w.shape, -1))
        index_k = site.apply(self.index_norm, site.apply(self.index_key, detached))
        index_k = site.rotate(index_k[..., None, :])[..., 0, :]
        z, loss = site.map_queries(self.attend, (site.rotate(q), index_q, w), (site.rotate(k), v, index_k))
        site.tap("index loss", loss)
        return site.apply(self.attention.out, z.reshape(*h.shape[:-1], -1).astype(h.dtype))


def init(key, cfg, top_k=4, index_heads=2, index_dim=8):
    keys = iter(jax.random.split(key, 1 + 3 * cfg.num_layers))

    def linear(width):
        return jf.init_linear(next(keys), cfg.d_model, width, use_bias=False, dtype=cfg.param_dtype)

    def sparse(attention):
        return SparseAttention(
            attention,
            index_query=linear(index_heads * index_dim),
            index_key=linear(index_dim),
            index_norm=jf.init_norm(cfg, size=index_dim),
            index_weights=linear(index_heads),
            top_k=top_k,
        )

    return jf.modify(jf.init_transformer(next(keys), cfg), "stack.blocks.*.attention", sparse)


def both_losses(params, tokens, cfg):
    logits, seen = jf.trace(jf.transformer, params, tokens, cfg, capture="index loss")
    loss, count = training.next_token_loss(logits, tokens)
    return loss + seen["index loss"].mean(), count


if __name__ == "__main__":
    params = counting.demonstrate(init, CFG, both_losses)
    _, seen = jf.trace(jf.transformer, params, counting.sequences(jax.random.key(3), 32), CFG, capture="index loss")
    print(f"The indexer's loss is {seen['index loss'].mean():.3f}")
