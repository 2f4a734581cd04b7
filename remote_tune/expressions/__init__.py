"""One expression language, for a model's operators, for epilogues and for kernels."""
