/* Runs an exported program's kernels on the CPU. All of a library's instances share its threads. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"
#include "runtime.h"

struct backend {
    int is_counted;
    void *memory[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int instances;

/* The calling thread does its share on the tuned cluster, and is then put back. */
static void enter(cpu_set_t *before) {
    pthread_mutex_lock(&lock);
    if (!program.core_count) return;
    cpu_set_t cluster;
    CPU_ZERO(&cluster);
    for (int i = 0; i < program.core_count; i++) CPU_SET(program.cores[i], &cluster);
    sched_getaffinity(0, sizeof *before, before);
    sched_setaffinity(0, sizeof cluster, &cluster);
}

static void leave(const cpu_set_t *before) {
    if (program.core_count) sched_setaffinity(0, sizeof *before, before);
    pthread_mutex_unlock(&lock);
}

int backend_open(backend **out) {
    backend *self = *out = calloc(1, sizeof *self + sizeof(void *) * (size_t)program.buffer_count);
    if (!self) return fail("out of memory");
    for (int i = 0; i < program.buffer_count; i++)
        if (posix_memalign(&self->memory[i], 64, program.buffers[i].bytes))
            return fail("out of memory for %zu bytes", program.buffers[i].bytes);
    cpu_set_t before;
    enter(&before);
    self->is_counted = instances || !rt_start(program.threads, program.cores, program.core_count);
    instances += self->is_counted;
    leave(&before);
    return self->is_counted ? 0 : fail("cannot start %d threads", program.threads);
}

int backend_write(backend *self, int buffer, const void *data) {
    memcpy(self->memory[buffer], data, program.buffers[buffer].bytes);
    return 0;
}

int backend_read(backend *self, int buffer, void *data) {
    memcpy(data, self->memory[buffer], program.buffers[buffer].bytes);
    return 0;
}

int backend_run(backend *self, int setup) {
    int status = 0;
    cpu_set_t before;
    enter(&before);
    for (int n = 0; !status && n < program.launch_count; n++) {
        const launch_spec *launch = &program.launches[n];
        if (launch->setup != setup) continue;
        void *buffers[launch->argument_count + 1];
        for (int i = 0; i < launch->argument_count; i++)
            buffers[i] = self->memory[launch->arguments[i]];
        status = rt_run(&(rt_call){(void *)launch->entry, launch->argument_count, buffers});
        if (status)
            fail("%s %s", launch->name, status == RT_OUT_OF_MEMORY ? "ran out of memory" : "failed");
    }
    leave(&before);
    return status;
}

const char *backend_device(backend *self) {
    (void)self;
    return "CPU";
}

void backend_close(backend *self) {
    pthread_mutex_lock(&lock);
    if (self->is_counted && !--instances) rt_stop();
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < program.buffer_count; i++) free(self->memory[i]);
    free(self);
}
