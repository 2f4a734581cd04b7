/* Runs an exported program's launches on OpenCL, each held to its compiled kernel's limit. */
#include <stdlib.h>

#include "driver.h"
#include "library.h"

enum { MAX_QUEUED = 8 }; /* an RK3588 hangs or runs out of memory with many more */

typedef struct {
    handle kernel;
    size_t local[3];
} step;

struct backend {
    driver cl;
    handle queue, built, *memory;
    step *steps;
};

/* The same rule as geometry.shrink: each side stays a divisor of the global size. */
static int fit(backend *self, const launch_spec *launch, step *ready) {
    driver *cl = &self->cl;
    size_t limit, most, sides[16], *local = ready->local;
    uint64_t used, available;
    if (CALL(cl, GetKernelWorkGroupInfo, ready->kernel, cl->device, CL_KERNEL_WORK_GROUP_SIZE,
             sizeof limit, &limit, NULL) ||
        CALL(cl, GetKernelWorkGroupInfo, ready->kernel, cl->device, CL_KERNEL_LOCAL_MEM_SIZE,
             sizeof used, &used, NULL) ||
        CALL(cl, GetDeviceInfo, cl->device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof most, &most, NULL) ||
        CALL(cl, GetDeviceInfo, cl->device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof sides, sides, NULL) ||
        CALL(cl, GetDeviceInfo, cl->device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof available, &available, NULL))
        return -1;
    if (used > available) return fail("%s needs more local memory than %s has", launch->name, cl->name);
    if (limit > most) limit = most;
    for (unsigned axis = 0; axis < 3; axis++) local[axis] = launch->local[axis];
    for (;;) {
        int axis = -1, longest = 0;
        for (int a = 2; a >= 0; a--) {
            if (local[a] > sides[a]) axis = a;
            if (a == 2 || local[a] >= local[longest]) longest = a;
        }
        if (axis < 0 && local[0] * local[1] * local[2] <= limit) return 0;
        if (axis < 0) axis = longest;
        if (!launch->flexible || local[axis] == 1)
            return fail("%s has work-groups of %zux%zux%zu, and its limit on %s is %zu", launch->name,
                        local[0], local[1], local[2], cl->name, limit);
        size_t factor = 2;
        while (local[axis] % factor) factor++;
        local[axis] /= factor;
    }
}

static int prepare(backend *self, const launch_spec *launch, step *ready) {
    driver *cl = &self->cl;
    int status;
    ready->kernel = cl->CreateKernel(self->built, launch->name, &status);
    if (checked("clCreateKernel", status)) return -1;
    for (int i = 0; i < launch->argument_count; i++) {
        const buffer_spec *buffer = &program.buffers[launch->arguments[i]];
        const handle *memory = &self->memory[launch->arguments[i]];
        if (CALL(cl, SetKernelArg, ready->kernel, (unsigned)i, *memory ? sizeof *memory : buffer->bytes,
                 *memory ? (const void *)memory : buffer->value))
            return -1;
    }
    return fit(self, launch, ready);
}

int backend_open(backend **out) {
    backend *self = *out = calloc(1, sizeof *self);
    if (!self || !(self->memory = calloc((size_t)program.buffer_count, sizeof *self->memory)) ||
        !(self->steps = calloc((size_t)program.launch_count, sizeof *self->steps)))
        return fail("out of memory");
    driver *cl = &self->cl;
    int status, was_cached;
    if (driver_open(cl)) return -1;
    self->queue = cl->CreateCommandQueue(cl->context, cl->device, 0, &status);
    if (checked("clCreateCommandQueue", status) || driver_build(cl, &self->built, &was_cached))
        return -1;
    for (int i = 0; i < program.buffer_count; i++) {
        const buffer_spec *buffer = &program.buffers[i];
        if (buffer->role == LOCAL || buffer->role == SCALAR) continue;
        self->memory[i] = cl->CreateBuffer(cl->context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR,
                                           buffer->bytes, NULL, &status);
        if (checked("clCreateBuffer", status)) return -1;
    }
    for (int n = 0; n < program.launch_count; n++)
        if (prepare(self, &program.launches[n], &self->steps[n])) return -1;
    if (!was_cached) driver_cache(cl, self->built); /* only now: a T628 compiles at clCreateKernel */
    return 0;
}

int backend_write(backend *self, int buffer, const void *data) {
    return CALL(&self->cl, EnqueueWriteBuffer, self->queue, self->memory[buffer], 1, 0,
                program.buffers[buffer].bytes, data, 0, NULL, NULL);
}

int backend_read(backend *self, int buffer, void *data) {
    return CALL(&self->cl, EnqueueReadBuffer, self->queue, self->memory[buffer], 1, 0,
                program.buffers[buffer].bytes, data, 0, NULL, NULL);
}

/* A wait can succeed although a launch failed, so each event is asked too. */
static int drain(driver *cl, handle *events, unsigned count) {
    int status = count ? CALL(cl, WaitForEvents, count, events) : 0;
    for (unsigned i = 0; i < count; i++) {
        int state;
        if (CALL(cl, GetEventInfo, events[i], CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state,
                 NULL) ||
            checked("a launch", state < 0 ? state : 0))
            status = -1;
        if (CALL(cl, ReleaseEvent, events[i])) status = -1;
    }
    return status;
}

int backend_run(backend *self, int setup) {
    driver *cl = &self->cl;
    handle events[MAX_QUEUED];
    unsigned queued = 0;
    int status = 0;
    for (int n = 0; !status && n < program.launch_count; n++) {
        const launch_spec *launch = &program.launches[n];
        if (launch->setup != setup) continue;
        status = CALL(cl, EnqueueNDRangeKernel, self->queue, self->steps[n].kernel, launch->axes,
                      launch->offset, launch->global, self->steps[n].local, 0, NULL, &events[queued]);
        if (!status && ++queued == MAX_QUEUED) status = drain(cl, events, queued), queued = 0;
    }
    return drain(cl, events, queued) || status ? -1 : 0;
}

const char *backend_device(backend *self) { return self->cl.name; }

void backend_close(backend *self) {
    driver *cl = &self->cl;
    for (int n = 0; self->steps && n < program.launch_count; n++)
        if (self->steps[n].kernel) cl->ReleaseKernel(self->steps[n].kernel);
    for (int i = 0; self->memory && i < program.buffer_count; i++)
        if (self->memory[i]) cl->ReleaseMemObject(self->memory[i]);
    if (self->built) cl->ReleaseProgram(self->built);
    if (self->queue) cl->ReleaseCommandQueue(self->queue);
    if (cl->context) cl->ReleaseContext(cl->context);
    free(self->steps);
    free(self->memory);
    free(self);
}
