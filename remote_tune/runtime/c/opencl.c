/* OpenCL as a backend, and its memory. */
#include "steps.h"

static int opencl_start(const settings *how, void **device) {
    return (*device = calloc(1, sizeof(driver))) ? start_driver(how, *device) : no_memory();
}

static void opencl_stop(void *device) {
    if (device) stop_driver(device);
    free(device);
}

static const char *opencl_name(void *device) { return ((driver *)device)->name; }

static int opencl_allocate(void *device, memory *item) {
    driver *self = device;
    size_t region[] = {item->margin, MAX(item->bytes, 1)}; /* OpenCL has no empty buffers */
    int code;
    item->view.data = item->whole =
        self->cl.CreateBuffer(self->context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR,
                              region[1] + 2 * item->margin, NULL, &code);
    TRY(checked("clCreateBuffer", code, 0));
    if (!item->margin) return 0;
    item->view.data = self->cl.CreateSubBuffer(item->whole, CL_MEM_READ_WRITE,
                                               CL_BUFFER_CREATE_TYPE_REGION, region, &code);
    return checked("clCreateSubBuffer", code, 0);
}

static void opencl_release(void *device, memory *item) {
    driver *self = device;
    if (!item->whole || is_forked()) return;
    if (item->margin && item->view.data) self->cl.ReleaseMemObject(item->view.data);
    self->cl.ReleaseMemObject(item->whole);
}

static int opencl_write(void *device, memory *item, const void *data) {
    driver *self = device;
    TRY(refuse_if_forked());
    if (!item->bytes) return 0;
    return CALL(self, EnqueueWriteBuffer, self->queue, item->view.data, 1, 0, item->bytes, data, 0,
                NULL, NULL);
}

static int opencl_read(void *device, memory *item, void *data) {
    driver *self = device;
    TRY(refuse_if_forked());
    if (!item->bytes) return 0;
    return CALL(self, EnqueueReadBuffer, self->queue, item->view.data, 1, 0, item->bytes, data, 0,
                NULL, NULL);
}

static int opencl_map(void *device, memory *item, unsigned char **whole) {
    driver *self = device;
    int code;
    *whole = self->cl.EnqueueMapBuffer(self->queue, item->whole, 1, CL_MAP_READ | CL_MAP_WRITE, 0,
                                       item->bytes + 2 * item->margin, 0, NULL, NULL, &code);
    return checked("clEnqueueMapBuffer", code, 0);
}

static int opencl_unmap(void *device, memory *item, unsigned char *whole) {
    driver *self = device;
    TRY(CALL(self, EnqueueUnmapMemObject, self->queue, item->whole, whole, 0, NULL, NULL));
    return CALL(self, Finish, self->queue);
}

const backend opencl_backend = {
    .start = opencl_start,
    .stop = opencl_stop,
    .name = opencl_name,
    .allocate = opencl_allocate,
    .release = opencl_release,
    .write = opencl_write,
    .read = opencl_read,
    .map = opencl_map,
    .unmap = opencl_unmap,
    .load = load_steps,
    .unload = unload_steps,
    .run = run_steps,
    .report = report_step,
};
