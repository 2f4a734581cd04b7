/* The part of OpenCL 1.1 that is used, loaded at run time. Names and values are those of cl.h. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *handle;

enum {
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_MEM_ALLOC_HOST_PTR = 1 << 4,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_VERSION = 0x102F,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3,
};

#define OPENCL_FUNCTIONS(X)                                                                        \
    X(int, GetPlatformIDs, unsigned, handle *, unsigned *)                                         \
    X(int, GetDeviceIDs, handle, uint64_t, unsigned, handle *, unsigned *)                         \
    X(int, GetDeviceInfo, handle, unsigned, size_t, void *, size_t *)                              \
    X(handle, CreateContext, const intptr_t *, unsigned, const handle *, void *, void *, int *)    \
    X(handle, CreateCommandQueue, handle, handle, uint64_t, int *)                                 \
    X(handle, CreateBuffer, handle, uint64_t, size_t, void *, int *)                               \
    X(handle, CreateProgramWithSource, handle, unsigned, const char *const *, const size_t *,      \
      int *)                                                                                       \
    X(handle, CreateProgramWithBinary, handle, unsigned, const handle *, const size_t *,           \
      unsigned char **, int *, int *)                                                              \
    X(int, BuildProgram, handle, unsigned, const handle *, const char *, void *, void *)           \
    X(int, GetProgramInfo, handle, unsigned, size_t, void *, size_t *)                             \
    X(int, GetProgramBuildInfo, handle, handle, unsigned, size_t, void *, size_t *)                \
    X(handle, CreateKernel, handle, const char *, int *)                                           \
    X(int, SetKernelArg, handle, unsigned, size_t, const void *)                                   \
    X(int, GetKernelWorkGroupInfo, handle, handle, unsigned, size_t, void *, size_t *)             \
    X(int, EnqueueWriteBuffer, handle, handle, unsigned, size_t, size_t, const void *, unsigned,   \
      const handle *, handle *)                                                                    \
    X(int, EnqueueReadBuffer, handle, handle, unsigned, size_t, size_t, void *, unsigned,          \
      const handle *, handle *)                                                                    \
    X(int, EnqueueNDRangeKernel, handle, handle, unsigned, const size_t *, const size_t *,         \
      const size_t *, unsigned, const handle *, handle *)                                          \
    X(int, WaitForEvents, unsigned, const handle *)                                                \
    X(int, GetEventInfo, handle, unsigned, size_t, void *, size_t *)                               \
    X(int, ReleaseEvent, handle)                                                                   \
    X(int, ReleaseKernel, handle)                                                                  \
    X(int, ReleaseProgram, handle)                                                                 \
    X(int, ReleaseMemObject, handle)                                                               \
    X(int, ReleaseCommandQueue, handle)                                                            \
    X(int, ReleaseContext, handle)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);

typedef struct {
    OPENCL_FUNCTIONS(DECLARE)
    handle device, context;
    char name[256];
} driver;

/* Returns 0 if the status is, and otherwise fails with the call's name and the status. */
int checked(const char *call, int status);
#define CALL(cl, name, ...) checked("cl" #name, (cl)->name(__VA_ARGS__))

/* Loads the library, chooses a device and makes a context. */
int driver_open(driver *);
/* Builds the source, or loads the cached binary and sets *was_cached. */
int driver_build(driver *, handle *out, int *was_cached);
void driver_cache(driver *, handle built);
