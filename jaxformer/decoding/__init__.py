"""Decoding with a cache of keys and values, through the same block."""
