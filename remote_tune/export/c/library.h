/* What the generated tables, the public functions and a device's back end share. */
#pragma once

#include <stddef.h>

enum role { INPUT, CONSTANT, OUTPUT, INOUT, SCRATCH, LOCAL, SCALAR };

typedef struct {
    const char *name;
    size_t bytes;
    enum role role;
    const void *value; /* a scalar's, or a constant's that is built in */
} buffer_spec;

typedef struct {
    const char *name;
    void (*entry)(void); /* on a CPU */
    int setup, flexible, argument_count;
    const int *arguments;
    unsigned axes;
    size_t offset[3], global[3], local[3];
} launch_spec;

typedef struct {
    int buffer_count, launch_count;
    const buffer_spec *buffers;
    const launch_spec *launches;
    int threads, core_count; /* no cores: the threads may run anywhere */
    const int *cores;
    const char *source, *device_name;
    int wants_gpu;
} program_spec;

extern const program_spec program;

/* Sets the text for model_error(), and returns the error. */
int fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef struct backend backend;

/* backend_close() takes whatever backend_open() left, even after a failure. */
int backend_open(backend **out);
int backend_write(backend *, int buffer, const void *data);
int backend_read(backend *, int buffer, void *data);
int backend_run(backend *, int setup);
const char *backend_device(backend *);
void backend_close(backend *);
