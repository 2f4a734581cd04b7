#define _GNU_SOURCE
#include "runtime.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "abi.h"

enum { MAX_THREADS = 256, SPINS = 20000, MAX_BLOCKS = 1024, ALIGNMENT = 64 };

/* The layout of tvm/runtime/c_backend_api.h. */
typedef struct {
    void *sync_handle;
    int32_t num_task;
} group;

typedef int (*task_function)(int task, group *, void *closure);
typedef int (*packed_function)(void *, const any *, int32_t, any *);

static struct {
    int threads;
    pthread_t helpers[MAX_THREADS];
    task_function task; /* NULL tells the helpers to end */
    void *closure;
    _Alignas(ALIGNMENT) atomic_int epoch;
    _Alignas(ALIGNMENT) atomic_int pending;
    atomic_int sleepers, status, busy;
} pool = {.threads = 1};

static struct {
    atomic_flag lock;
    atomic_int exhausted;
    int count;
    struct {
        void *data;
        size_t size;
        pthread_t owner;
        int in_use;
    } blocks[MAX_BLOCKS];
} workspace;

static void relax(int spin) {
    if (spin % 256 == 255) sched_yield(); /* the thread that we wait for may share our core */
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static void *help(void *argument) {
    for (int seen = 0;; seen++) {
        /* Kernels follow each other within microseconds, and waking a thread takes longer. */
        for (int spin = 0; pool.epoch == seen; spin++) {
            if (spin < SPINS) {
                relax(spin);
                continue;
            }
            pool.sleepers++;
            syscall(SYS_futex, &pool.epoch, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            pool.sleepers--;
            spin = SPINS;
        }
        if (!pool.task) return NULL;
        group all = {NULL, pool.threads};
        if (pool.task((int)(intptr_t)argument, &all, pool.closure)) pool.status = RT_FAILED;
        pool.pending--;
    }
}

static void announce(task_function task, void *closure) {
    pool.task = task;
    pool.closure = closure;
    pool.pending = pool.threads - 1;
    pool.epoch++;
    if (pool.sleepers) syscall(SYS_futex, &pool.epoch, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static int parallel_launch(task_function task, void *closure, int requested) {
    (void)requested;
    if (pool.threads == 1 || atomic_exchange(&pool.busy, 1)) {
        group alone = {NULL, 1};
        return task(0, &alone, closure);
    }
    group all = {NULL, pool.threads};
    pool.status = 0;
    announce(task, closure);
    int status = task(0, &all, closure);
    for (unsigned spin = 0; pool.pending; spin++) relax(spin % 256);
    if (!status) status = pool.status;
    pool.busy = 0;
    return status;
}

/* A thread gets its own block back, which is then still in its cache. */
static void *allocate(int device_type, int device_id, uint64_t size, int code, int bits) {
    (void)device_type, (void)device_id, (void)code, (void)bits;
    pthread_t self = pthread_self();
    void *data = NULL;
    while (atomic_flag_test_and_set(&workspace.lock)) sched_yield();
    int at = 0;
    while (at < workspace.count && (workspace.blocks[at].in_use || workspace.blocks[at].size < size ||
                                    workspace.blocks[at].owner != self))
        at++;
    if (at == workspace.count && at < MAX_BLOCKS && size <= SIZE_MAX / 2 &&
        !posix_memalign(&data, ALIGNMENT, size)) {
        workspace.blocks[at].data = data;
        workspace.blocks[at].size = size;
        workspace.blocks[at].owner = self;
        workspace.count++;
    }
    if (at < workspace.count) {
        workspace.blocks[at].in_use = 1;
        data = workspace.blocks[at].data;
    } else {
        workspace.exhausted = 1;
    }
    atomic_flag_clear(&workspace.lock);
    return data;
}

static int release(int device_type, int device_id, void *data) {
    (void)device_type, (void)device_id;
    while (atomic_flag_test_and_set(&workspace.lock)) sched_yield();
    for (int at = 0; at < workspace.count; at++)
        if (workspace.blocks[at].data == data) workspace.blocks[at].in_use = 0;
    atomic_flag_clear(&workspace.lock);
    return 0;
}

/* TVM's objects hold these as weak, empty pointers. */
void *__TVMBackendParallelLaunch = (void *)parallel_launch;
void *__TVMBackendAllocWorkspace = (void *)allocate;
void *__TVMBackendFreeWorkspace = (void *)release;

static void pin(pthread_t thread, const int *cores, int count) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int i = 0; i < count; i++) CPU_SET(cores[i], &set);
    if (count) pthread_setaffinity_np(thread, sizeof set, &set);
}

int rt_start(int threads, const int *cores, int core_count) {
    if (threads < 1 || threads > MAX_THREADS) return RT_FAILED;
    pool.epoch = 0;
    pool.helpers[0] = pthread_self();
    for (pool.threads = 1; pool.threads < threads; pool.threads++) {
        if (pthread_create(&pool.helpers[pool.threads], NULL, help, (void *)(intptr_t)pool.threads)) {
            rt_stop();
            return RT_FAILED;
        }
    }
    /* With cores to spare, Linux knows best which of them are free. */
    for (int i = 0; i < threads; i++) {
        if (threads == core_count) pin(pool.helpers[i], cores + i, 1);
        else pin(pool.helpers[i], cores, core_count);
    }
    return 0;
}

void rt_stop(void) {
    announce(NULL, NULL);
    while (pool.threads > 1) pthread_join(pool.helpers[--pool.threads], NULL);
    while (workspace.count) free(workspace.blocks[--workspace.count].data);
}

int rt_run(const rt_call *call) {
    /* Kernels are built without assertions, and read nothing but the data pointers. */
    tensor tensors[call->count + 1];
    any arguments[call->count + 1], result = {0};
    for (int i = 0; i < call->count; i++) {
        tensors[i] = (tensor){.data = call->buffers[i], .device_type = DEVICE_CPU};
        arguments[i] = (any){.type_index = TYPE_TENSOR};
        arguments[i].pointer = &tensors[i];
    }
    int status = ((packed_function)call->kernel)(NULL, arguments, call->count, &result);
    return status && atomic_exchange(&workspace.exhausted, 0) ? RT_OUT_OF_MEMORY : status;
}

int rt_time(const rt_call *calls, int count, int repeat, double *seconds) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    while (repeat--) {
        for (int i = 0; i < count; i++) {
            int status = rt_run(&calls[i]);
            if (status) return status;
        }
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    *seconds = (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
    return 0;
}

#ifdef __arm__
/* Named by LLVM's unwind tables. Nothing here throws, so they are never called. */
void __aeabi_unwind_cpp_pr0(void) {}
void __aeabi_unwind_cpp_pr1(void) {}
#endif
