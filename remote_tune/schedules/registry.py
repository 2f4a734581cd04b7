"""Every template. A new one is its own file, and one entry here."""

from remote_tune.schedules.blocks.templates import BlockGroups, BlockTiles
from remote_tune.schedules.caches.cpu import CachedRows, FewQueries
from remote_tune.schedules.caches.groups import CachedGroups
from remote_tune.schedules.int8.depthwise import IntegerDepthwise
from remote_tune.schedules.int8.tiles import IntegerTiles
from remote_tune.schedules.int8.words import IntegerWords
from remote_tune.schedules.template import Template
from remote_tune.schedules.templates.attention import FusedAttention, StagedAttention
from remote_tune.schedules.templates.conv2d import BorderedConv2d, DirectConv2d, PointwiseConv2d
from remote_tune.schedules.templates.depthwise import Depthwise, IntegerTaps
from remote_tune.schedules.templates.depthwise_lines import DepthwiseLines, IntegerLines
from remote_tune.schedules.templates.dot import DotProducts
from remote_tune.schedules.templates.few_channels import FewChannels
from remote_tune.schedules.templates.fused_winograd import FusedWinograd
from remote_tune.schedules.templates.group_attention import GroupAttention
from remote_tune.schedules.templates.interleaved import InterleavedConv2d
from remote_tune.schedules.templates.matmul import TiledMatmul
from remote_tune.schedules.templates.own_kernel import OwnKernel
from remote_tune.schedules.templates.unfolded import UnfoldedConv2d
from remote_tune.schedules.templates.winograd import Winograd

BUILT_IN: list[Template] = [
    DirectConv2d(),
    PointwiseConv2d(),
    Depthwise(),
    Winograd(2),
    Winograd(4),
    TiledMatmul(),
    DotProducts(),
    FusedAttention(),
    StagedAttention(),
    IntegerTiles(),
    IntegerDepthwise(),
    InterleavedConv2d(),
    UnfoldedConv2d(),
    IntegerWords(),
    IntegerTaps(),
    BorderedConv2d(),
    FusedWinograd(),
    FewChannels(),
    DepthwiseLines(),
    IntegerLines(),
    GroupAttention(),
    BlockTiles(),
    BlockGroups(),
    CachedRows(),
    CachedGroups(),
    FewQueries(),
]
TEMPLATES = [*BUILT_IN, OwnKernel()]  # `interop/tvm/` adds its own when it is imported
