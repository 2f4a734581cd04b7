/* What the bridge loads into a stock TVM server. Every argument is a flat tensor.
 * Kernels run in a child process, because one crash would end that server for good. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "abi.h"
#include "runtime.h"

/* bridge/remote.py has the same numbers. */
enum { GUARD_BYTES = 4096, SAMPLES = 4 };
enum { NOT_LOADED = 1, NO_MEMORY, FAILED };
enum { VERIFY, SAMPLE, BY_LAUNCH };
enum { NAMES, PLAN, CORES, TIMES, BUFFERS };

typedef struct {
    int32_t mode, threads, limit_s, setup_count, launch_count;
    int32_t launches[]; /* for each: a count, and that many buffers' numbers */
} plan;

static void *data(const any *argument) { return ((tensor *)argument->pointer)->data; }
static size_t length(const any *argument) { return (size_t)((tensor *)argument->pointer)->shape[0]; }

static int answer(any *result, int value) {
    *result = (any){.type_index = TYPE_INT, .integer = value};
    return 0;
}

/* TVM's own download finds a file in /proc empty. Gives the number of bytes. */
int __tvm_ffi_read_file(void *self, const any *args, int32_t count, any *result) {
    (void)self, (void)count;
    int file = open(data(&args[0]), O_RDONLY), total = 0, got;
    char *out = data(&args[1]);
    while (file >= 0 && (got = read(file, out + total, length(&args[1]) - total)) > 0) total += got;
    if (file >= 0) close(file);
    return answer(result, total);
}

static __typeof__(rt_time) *time_calls;

static double seconds(const plan *steps, const rt_call *calls, int count, int repeat) {
    double elapsed;
    alarm(steps->limit_s);
    int status = time_calls(calls, count, repeat, &elapsed);
    if (status) _exit(status == RT_OUT_OF_MEMORY ? NO_MEMORY : FAILED);
    return elapsed / repeat + 1e-9;
}

/* NAMES holds the library's path and then each launch's symbol, with a zero after each. */
static void run_launches(const any *args, double *times) {
    const plan *steps = data(&args[PLAN]);
    const char *name = data(&args[NAMES]);
    void *library = dlopen(name, RTLD_NOW);
    if (!library) _exit(NOT_LOADED);
    __typeof__(rt_start) *start = dlsym(library, "rt_start");
    if (!start || !(time_calls = dlsym(library, "rt_time"))) _exit(NOT_LOADED);

    rt_call calls[steps->launch_count];
    void *addresses[length(&args[PLAN])], **next = addresses;
    const int32_t *number = steps->launches;
    for (int n = 0; n < steps->launch_count; n++) {
        name += strlen(name) + 1;
        calls[n] = (rt_call){dlsym(library, name), *number++, next};
        if (!calls[n].kernel) _exit(NOT_LOADED);
        for (int i = 0; i < calls[n].count; i++)
            *next++ = (char *)data(&args[BUFFERS + *number++]) + GUARD_BYTES;
    }
    if (start(steps->threads, data(&args[CORES]), length(&args[CORES]))) _exit(NO_MEMORY);

    const rt_call *timed = calls + steps->setup_count;
    int count = steps->launch_count - steps->setup_count;
    seconds(steps, calls, steps->setup_count, 1);
    times[0] = seconds(steps, timed, count, 1); /* this one also pays for the fork's page faults */
    if (steps->mode == BY_LAUNCH)
        for (int n = 0; n < count; n++) times[n] = seconds(steps, timed + n, 1, 1);
    if (steps->mode == SAMPLE) {
        double each = times[0] < 0.05 ? seconds(steps, timed, count, 1) : times[0];
        for (int n = 0; n < (each < 0.05 ? SAMPLES : 1); n++)
            times[n] = seconds(steps, timed, count, 1 + (int)(0.0005 / each));
    }
}

/* Gives the child's wait status, or -1. TIMES comes back, and when verifying so do the buffers. */
int __tvm_ffi_run(void *self, const any *args, int32_t count, any *result) {
    (void)self;
    int returned = ((plan *)data(&args[PLAN]))->mode == VERIFY ? count : BUFFERS, status = -1;
    size_t total = 0;
    for (int i = TIMES; i < returned; i++) total += length(&args[i]);
    char *shared = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) return answer(result, -1);

    char *place = shared;
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int number = 1; number < 32; number++) signal(number, SIG_DFL);
        run_launches(args, data(&args[TIMES]));
        for (int i = TIMES; i < returned; place += length(&args[i++]))
            memcpy(place, data(&args[i]), length(&args[i]));
        _exit(0);
    }
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    for (int i = TIMES; status == 0 && i < returned; place += length(&args[i++]))
        memcpy(data(&args[i]), place, length(&args[i]));
    munmap(shared, total);
    return answer(result, status);
}
