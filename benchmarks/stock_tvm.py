"""What one trial costs through stock TVM's tracker, server and runner."""

import statistics
import tempfile
import time

from tests.support.stock import HOST, start_service


def trial_ms(farm, count):
    """The median time that RPCRunner takes to run a tiny kernel once."""
    import tvm
    from tvm import te
    from tvm.s_tir import meta_schedule as ms

    _, port = start_service(farm, "rpc_tracker")
    start_service(farm, "rpc_server", "--tracker", f"{HOST}:{port}", "--key", "stock")
    x = te.placeholder((1024,), name="x")
    function = te.create_prim_func([x, te.compute(x.shape, lambda i: 2 * x[i])])
    once = ms.runner.EvaluatorConfig(number=1, repeat=1, min_repeat_ms=0)
    runner, times = ms.runner.RPCRunner(ms.runner.RPCConfig(HOST, port, "stock"), once), []
    with tempfile.TemporaryDirectory() as folder:
        tvm.tirx.build(function, "llvm").export_library(path := f"{folder}/kernel.tar")
        request = ms.runner.RunnerInput(path, "cpu", ms.arg_info.ArgInfo.from_prim_func(function))
        for _ in range(count):
            started = time.perf_counter()
            result = runner.run([request])[0].result()
            times.append((time.perf_counter() - started) * 1e3)
            assert not result.error_msg, result.error_msg
    runner.pool.shutdown()
    return statistics.median(times[1:])
