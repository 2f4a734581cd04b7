/* The layouts of dlpack.h and tvm/ffi/c_api.h. */
#pragma once

#include <stdint.h>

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

enum { TYPE_INT = 1, TYPE_TENSOR = 7, DEVICE_CPU = 1 };
