/* An exported Program in use. export/tables.py writes the contents, and gives these their names. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The layout of export/templates/header.h.in. */
typedef struct {
    const char *name, *dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
    int is_output;
    float scale;
    int zero_point;
    const int64_t *min_shape;
    double frame_scale[2], frame_offset[2];
} description;

/* The range that an int8 operator's kernels assume of its weights. */
typedef struct {
    const char *tensor, *option; /* NULL where they assume none */
    int least, most;
} weight_range;

typedef struct {
    const void *backend;
    const unsigned char *encoded; /* the settings, the Program, and its shapes */
    size_t encoded_bytes;
    const void *const *constants; /* for each buffer: what is built in, or NULL; state starts so */
    void (*const *entries)(void); /* for each kernel, on a CPU */
    weight_range weights;
} contents;

typedef struct instance instance;

int open_instance(const contents *, instance **out);
void close_instance(instance *);
int set_tensor(instance *, const char *name, const void *data);
int get_tensor(instance *, const char *name, void *data);
int bind_tensor(instance *, const char *name, void *data);
int map_tensor(instance *, const char *name, void **data);
int resize_tensor(instance *, const char *name, const int64_t *shape);
int get_sizes(instance *, const char *name, int64_t *shape);
int run_instance(instance *);
int reset_state(instance *);
/* Copies a state tensor from the caller's memory if `is_taken`, and otherwise to it. */
int copy_state(instance *, const char *name, void *data, int is_taken);
int limit_threads(int count);
const char *instance_device_name(instance *);
const char *last_message(void);
int set_cache_folder(const char *folder);
