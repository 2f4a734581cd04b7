/* The public functions of an exported program. The build gives them the library's own name. */
#include "library.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JOIN_(prefix, suffix) prefix##_##suffix
#define JOIN(prefix, suffix) JOIN_(prefix, suffix)
#define PUBLIC(suffix) __attribute__((visibility("default"))) JOIN(LIBRARY_NAME, suffix)

typedef struct {
    backend *device;
    int has_run;
    char is_set[]; /* for each buffer */
} instance;

static _Thread_local char message[1024];

int fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return -1;
}

static int is_given(int buffer) {
    enum role role = program.buffers[buffer].role;
    return role == INPUT || role == CONSTANT || role == INOUT;
}

static int is_result(int buffer) {
    return program.buffers[buffer].role == OUTPUT || program.buffers[buffer].role == INOUT;
}

static int find(const void *self, const char *name, const void *data, int (*suits)(int)) {
    if (!self || !name || !data) return fail("an argument is NULL");
    for (int i = 0; i < program.buffer_count; i++)
        if (suits(i) && !strcmp(program.buffers[i].name, name)) return i;
    return fail("no %s is named '%s'", suits == is_given ? "input" : "output", name);
}

static int pack_if_complete(instance *self) {
    for (int i = 0; i < program.buffer_count; i++)
        if (program.buffers[i].role == CONSTANT && !self->is_set[i]) return 0;
    return backend_run(self->device, 1);
}

const char *PUBLIC(error)(void) { return message; }

const char *PUBLIC(device)(instance *self) { return self ? backend_device(self->device) : ""; }

void PUBLIC(close)(instance *self) {
    if (self && self->device) backend_close(self->device);
    free(self);
}

int PUBLIC(open)(instance **out) {
    if (!out) return fail("an argument is NULL");
    *out = NULL;
    instance *self = calloc(1, sizeof *self + (size_t)program.buffer_count);
    if (!self) return fail("out of memory");
    int status = backend_open(&self->device);
    for (int i = 0; !status && i < program.buffer_count; i++) {
        if (program.buffers[i].role != CONSTANT || !program.buffers[i].value) continue;
        status = backend_write(self->device, i, program.buffers[i].value);
        self->is_set[i] = 1;
    }
    if (!status) status = pack_if_complete(self);
    if (status) JOIN(LIBRARY_NAME, close)(self);
    else *out = self;
    return status;
}

int PUBLIC(set_input)(instance *self, const char *name, const void *data) {
    int buffer = find(self, name, data, is_given);
    if (buffer < 0) return -1;
    self->is_set[buffer] = 0;
    if (backend_write(self->device, buffer, data)) return -1;
    self->is_set[buffer] = 1;
    if (program.buffers[buffer].role == CONSTANT && pack_if_complete(self)) {
        self->is_set[buffer] = 0;
        return -1;
    }
    return 0;
}

int PUBLIC(run)(instance *self) {
    if (!self) return fail("an argument is NULL");
    for (int i = 0; i < program.buffer_count; i++)
        if (is_given(i) && !self->is_set[i])
            return fail("the input '%s' has not been set", program.buffers[i].name);
    int status = backend_run(self->device, 0);
    self->has_run = !status;
    return status;
}

int PUBLIC(get_output)(instance *self, const char *name, void *data) {
    int buffer = find(self, name, data, is_result);
    if (buffer < 0) return -1;
    if (!self->has_run) return fail("there is no '%s' until a run has succeeded", name);
    return backend_read(self->device, buffer, data);
}
