"""Kernels for attention that read keys and values where they lie, as a decoder's cache has them."""
