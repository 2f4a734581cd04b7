"""Rewrites of a model's graph. Each leaves its values as they were, but for rounding."""

from remote_tune.models.graph import Pass

PASSES: tuple[Pass, ...] = ()
