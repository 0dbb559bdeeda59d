"""The block, and what is built of it: stacks, embeddings, heads and whole models."""
