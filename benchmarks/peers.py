"""Other people's kernels. Each peer returns its output, and a function that runs it once."""

import ctypes
import ctypes.util

import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
from onnx import helper, numpy_helper
from threadpoolctl import threadpool_limits

from remote_tune.workloads.conv2d import Conv2d


def onnx_runtime(conv, inputs, threads):
    """NCHW in and out, with constant weights and every graph optimisation on."""
    assert conv.layout == "nchw" and not (conv.bias or conv.residual) and conv.activation == "none"
    shape = {"strides": conv.stride, "pads": conv.pad, "dilations": conv.dilation}
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"], group=conv.groups, **shape)],
        "conv",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, conv.input)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, conv.output_shape)],
        [numpy_helper.from_array(inputs["weight"], "w")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    output, binding = np.empty(conv.output_shape, np.float32), session.io_binding()
    binding.bind_cpu_input("x", inputs["input"])
    binding.bind_output("y", "cpu", 0, np.float32, output.shape, output.ctypes.data)
    session.run_with_iobinding(binding)
    return output, lambda keep_alive=(output, inputs): session.run_with_iobinding(binding)


def openblas(matmul, inputs, threads):
    threadpool_limits(threads, "blas")
    a, b = inputs["a"], inputs["b"]
    output = a @ b
    return output, lambda: np.matmul(a, b, out=output)


def clblast(workload, inputs, threads):
    """With the parameters that it ships; its own tuners are not run."""
    library = ctypes.CDLL(ctypes.util.find_library("clblast"))
    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    output = np.zeros(workload.output_shape, np.float32)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(queue.context, flags, hostbuf=x) for x in (*inputs.values(), output)]
    left, right, out = (ctypes.c_void_p(buffer.int_ptr) for buffer in buffers)

    def sizes(*numbers):
        return map(ctypes.c_size_t, numbers)

    if isinstance(workload, Conv2d):
        images, channels, height, width = workload.input
        geometry = (*workload.weight[2:], *workload.pad[:2], *workload.stride, *workload.dilation)
        routine, cross_correlation = library.CLBlastSconvgemm, 151
        arguments = [
            cross_correlation,
            *sizes(channels, height, width, *geometry, workload.weight[0], images),
        ]
        arguments += [left, *sizes(0), right, *sizes(0), out, *sizes(0)]
    else:
        (m, k), n = workload.a, workload.b[1]
        routine, row_major, plain = library.CLBlastSgemm, 101, 111
        arguments = [
            row_major,
            plain,
            plain,
            *sizes(m, n, k),
            ctypes.c_float(1),
            left,
            *sizes(0, k),
        ]
        arguments += [right, *sizes(0, n), ctypes.c_float(0), out, *sizes(0, n)]

    def run(keep_alive=buffers):
        status = routine(*arguments, ctypes.byref(ctypes.c_void_p(queue.int_ptr)), None)
        assert status == 0, f"CLBlast returned {status}"
        queue.finish()

    run()
    cl.enqueue_copy(queue, output, buffers[-1])
    return output, run
