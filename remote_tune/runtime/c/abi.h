/* How a CPU kernel is called: the layouts of dlpack.h, tvm/ffi/c_api.h and c_backend_api.h. */
#pragma once

#include "system.h"

/* Kernels are built without assertions, and read nothing here but `data`. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} tensor;

typedef struct {
    int32_t type_index, padding;
    union {
        int64_t integer;
        void *pointer;
    };
} any;

typedef struct {
    void *sync_handle;
    int32_t num_task;
} task_group;

enum { TYPE_INT = 1, TYPE_TENSOR = 7, DEVICE_CPU = 1 };

typedef int (*packed_function)(void *self, const any *arguments, int32_t count, any *result);
typedef int (*task_function)(int task, task_group *, void *closure);
