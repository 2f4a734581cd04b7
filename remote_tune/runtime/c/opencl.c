/* OpenCL as a backend. */
#include "memories.h"
#include "steps.h"

static int opencl_start(const settings *how, void **device) {
    return (*device = calloc(1, sizeof(driver))) ? start_driver(how, *device) : no_memory();
}

static void opencl_stop(void *device) {
    if (device) stop_driver(device);
    free(device);
}

static const char *opencl_name(void *device) { return ((driver *)device)->name; }

const backend opencl_backend = {
    .start = opencl_start,
    .stop = opencl_stop,
    .name = opencl_name,
    .allocate = allocate_memory,
    .release = release_memory,
    .write = write_memory,
    .read = read_memory,
    .map = map_memory,
    .unmap = unmap_memory,
    .load = load_steps,
    .unload = unload_steps,
    .run = run_steps,
    .report = report_step,
};
