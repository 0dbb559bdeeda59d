"""Attention kernels: arrays in, arrays out, no Config."""
