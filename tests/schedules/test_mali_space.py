"""The space holds the shapes that won on a real Mali-T860 in TVM's TopHub."""

import pytest

from remote_tune.api.explanation import profile_target
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.limits import Target
from remote_tune.workloads.parsing import parse_operator

T860 = Target(profile_target("rk3399").device)


def candidates(ins, size, outs, kernel, stride, dtype="float32"):
    shapes = f"input=1x{ins}x{size}x{size} weight={outs}x{ins}x{kernel}x{kernel}"
    return Candidates(
        parse_operator(f"conv2d {shapes} stride={stride} pad={kernel // 2} dtype={dtype}"), T860
    )


@pytest.mark.parametrize(
    ("shape", "threads", "tile"),
    [
        ((3, 224, 64, 7, 2), 16, (4, 1, 4)),
        ((64, 56, 128, 3, 2), 224, (4, 1, 4)),
        ((64, 56, 128, 1, 2), 112, (8, 1, 2)),
        ((128, 28, 256, 3, 2), 8, (4, 2, 2)),
        ((128, 28, 256, 1, 2), 14, (8, 2, 1)),
        ((256, 14, 512, 3, 2), 7, (4, 1, 7)),
        ((256, 14, 512, 1, 2), 14, (8, 1, 1)),
        ((64, 56, 128, 3, 2, "float16"), 16, (16, 1, 1)),
        ((64, 56, 128, 3, 2, "float16"), 16, (8, 1, 4)),
    ],
)
def test_a_published_winner_is_in_the_space(shape, threads, tile):
    columns = candidates(*shape).spaces[0][1].columns
    rows = columns["group"] == threads
    for knob, value in zip(("tile_columns", "tile_lines", "tile_rows"), tile, strict=True):
        rows &= columns[knob] == value
    assert rows.any()


def test_the_search_starts_from_the_commonest_winner_and_regroups_it():
    table = candidates(64, 56, 128, 3, 2)
    config = table[table.default].config
    assert (config["tile_columns"], config["tile_lines"], config["tile_rows"]) == (4, 1, 4)
    others = [table[row].build() for row in table.regrouped(table.default, 3)]
    assert {program.source for program in others} == {table[table.default].build().source}
    assert len({program.launches[-1].local_size for program in others}) == 3
