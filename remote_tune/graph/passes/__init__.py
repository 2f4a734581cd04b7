"""Rewrites of a model's graph. Each keeps its values, but for rounding that no user can see."""

from remote_tune.graph.graph import Pass
from remote_tune.graph.passes.attention import fuse_attention
from remote_tune.graph.passes.epilogues import fuse_epilogues
from remote_tune.graph.passes.exactness import mark_exact
from remote_tune.graph.passes.fusion import fuse_chains, fuse_formulas, fuse_real_chains
from remote_tune.graph.passes.layouts import choose_layouts
from remote_tune.graph.passes.multipliers import fold_multipliers
from remote_tune.graph.passes.operands import fold_padding, fold_transposes
from remote_tune.graph.passes.projections import join_projections
from remote_tune.graph.passes.reciprocals import share_reciprocals
from remote_tune.graph.passes.repeats import merge_repeats
from remote_tune.graph.passes.requantizing import simplify_rounding
from remote_tune.graph.passes.scales import fold_scales
from remote_tune.graph.passes.shared_heads import share_heads
from remote_tune.graph.passes.tables import tabulate

PASSES: tuple[Pass, ...] = (
    mark_exact,
    choose_layouts,
    merge_repeats,
    fold_scales,
    fuse_real_chains,
    tabulate,
    fuse_chains,
    simplify_rounding,
    fuse_attention,
    share_heads,
    choose_layouts,  # fusing leaves new views
    fold_padding,
    fold_transposes,
    fuse_epilogues,
    fold_multipliers,
    fuse_formulas,
    share_reciprocals,
    join_projections,
)
