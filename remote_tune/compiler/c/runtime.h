/* What TVM's CPU kernels need in order to run with no TVM: threads, workspace and a way in. */
#pragma once

enum { RT_FAILED = -1, RT_OUT_OF_MEMORY = -2 };

typedef struct {
    void *kernel; /* a __tvm_ffi_ function */
    int count;
    void **buffers; /* each aligned to 64 bytes */
} rt_call;

/* Starts threads - 1 helpers. With cores given, all threads keep to them, the caller too. */
int rt_start(int threads, const int *cores, int core_count);
void rt_stop(void);
int rt_run(const rt_call *call);
int rt_time(const rt_call *calls, int count, int repeat, double *seconds);
