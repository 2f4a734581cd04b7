"""OpenCL images, in the worker, in the memory plan and in an export."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remote_tune import Buffer, Launch, Program, Role
from remote_tune.export import manifest, tables
from remote_tune.program.memory import share_buffers
from remote_tune.program.program import Storage
from remote_tune.runtime.encoding import Settings
from remote_tune.runtime.platforms import Platform
from remote_tune.server.shells.local import architecture
from tests.support.deployment import python_module
from tests.support.programs import IMAGE_SOURCE, X, image_program


def measure(bench, program):
    weights = X.astype(program.images[0].dtype)
    return bench.run(program, inputs={"x": X, "w": weights}, expected={"y": 2 * X})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_constant_image_and_a_scratch_one_give_right_values(bench, dtype):
    (done,) = measure(bench, image_program(dtype)).measurements
    assert done.outcome == "ok", done.message


def test_a_scratch_image_that_is_not_written_whole_is_found_out(bench):
    lazy = IMAGE_SOURCE.replace("write_imagef", "if (at.y != 3) write_imagef")
    (done,) = measure(bench, image_program("float32", lazy)).measurements
    assert done.message == "128 of 1024 values are wrong: y[384] is nan, not 768.0"


def test_a_kernel_that_writes_a_constant_image_is_found_out(bench):
    program = image_program("float32")
    spoil = dataclasses.replace(program.launches[0], args=("y", "w"))
    program = dataclasses.replace(program, launches=(*program.launches, spoil))
    assert measure(bench, program).measurements[0].message == "changed its input w"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"shape": (8, 128)}, "is not (height, width, 4)"),
        ({"dtype": "int32"}, "of float16 or float32"),
        ({"role": Role.OUTPUT}, "the trial is malformed"),
        ({"shape": (1, 1 << 20, 4)}, "needs a larger image for t than"),
    ],
)
def test_an_image_that_cannot_be_is_refused(bench, change, reason):
    *others, scratch = (program := image_program("float32")).buffers
    buffers = (*others, dataclasses.replace(scratch, **change))
    assert reason in measure(bench, dataclasses.replace(program, buffers=buffers)).refusal


def test_a_device_reports_its_images_and_extensions_outside_its_identity(opencl):
    device, info = opencl.device, opencl.device.opencl
    assert min(info.max_image_size) >= 2048  # OpenCL's least
    assert "cl_khr_byte_addressable_store" in info.extensions
    bare = dataclasses.replace(info, extensions=(), max_image_size=())
    assert dataclasses.replace(device, opencl=bare).identity == device.identity


def test_an_export_holds_images(opencl, tmp_path):
    program = image_program("float16")
    weights, settings = {"w": X.astype("f2").tobytes()}, Settings(opencl.device, one_source=True)
    contents = tables.Contents(program, settings, (), program.buffers[:2], weights, {})
    library = tables.link("model", Platform(architecture()), [contents])
    (tmp_path / "libmodel.so").write_bytes(b"".join(library))
    assert (python_module(tmp_path).Model().run(-X / 2)["y"] == X / 2).all()
    described = json.dumps(manifest.manifest(program)["buffers"])
    assert (described.count("storage"), described.count('"storage": "image"')) == (2, 2)


KINDS = st.tuples(
    *map(st.sampled_from, (["float16", "float32"], [(1, 2), (2, 1), (2, 2)], Storage))
)


@given(st.lists(KINDS, min_size=1, max_size=8), st.data())
def test_shared_memory_holds_each_buffer_in_its_own_kind_while_it_is_needed(kinds, data):
    buffers = {
        str(n): Buffer(str(n), dtype, (*sides, 4), Role.SCRATCH, storage=storage)
        for n, (dtype, sides, storage) in enumerate(kinds)
    }
    uses = st.lists(st.sampled_from(list(buffers)), min_size=1, max_size=2, unique=True)
    launches = tuple(Launch("k", tuple(args)) for args in data.draw(st.lists(uses, max_size=10)))
    shared = share_buffers(Program(tuple(buffers.values()), (), launches))
    slots, holders, seen = {b.name: b for b in shared.buffers}, {}, set()
    for before, after in zip(launches, shared.launches, strict=True):
        for name, slot in zip(before.args, map(slots.get, after.args), strict=True):
            assert name not in seen or holders[slot.name] == name
            holders[slot.name] = name
            seen.add(name)
            if (own := buffers[name]).storage:
                assert slot == dataclasses.replace(own, name=slot.name)
            else:
                assert not slot.storage and slot.nbytes >= own.nbytes
        assert len(set(after.args)) == len(after.args)
    assert sum(b.nbytes for b in shared.buffers) <= sum(b.nbytes for b in buffers.values())
