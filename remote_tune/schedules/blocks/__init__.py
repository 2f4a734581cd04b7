"""Kernels for matrix products whose weights are quantised in blocks."""
