"""Kernels for CPUs: written as LLVM IR, and cross-compiled by TVM."""
