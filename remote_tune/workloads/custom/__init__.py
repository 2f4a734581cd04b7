"""A user's own kernels: their arguments, their files and their right answers."""
