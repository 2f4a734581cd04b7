/* A kernel that uses an exported library as an application would, so that any board that runs
 * trials can try an export. Its arguments are the library's bytes, the input, the output, and text
 * for a failure. The host defines LIBRARY_BYTES, MESSAGE_BYTES, OUTPUT_BYTES and FOLDER. */
#include "abi.h"

static void *open_file(int file, const char *path, const char *bytes) {
    for (ssize_t left = LIBRARY_BYTES, count; left; left -= count, bytes += count)
        if ((count = write(file, bytes, left)) <= 0) return NULL;
    return dlopen(path, RTLD_NOW);
}

/* From memory, or else from a file where the kernel or Android's policy forbids that. */
static void *load(const char *bytes) {
    char path[] = FOLDER "/remote-tune-selftest-XXXXXX", link[32];
    int file = (int)syscall(SYS_memfd_create, "export", 0);
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    void *library = open_file(file, link, bytes);
    if (library || (file = mkstemp(path)) < 0) return library;
    library = open_file(file, path, bytes);
    unlink(path);
    close(file);
    return library;
}

static const char *use(void *library, const void *input, void *output) {
    int (*open_model)(void **) = dlsym(library, "model_open");
    int (*set_input)(void *, const char *, const void *) = dlsym(library, "model_set_input");
    int (*run)(void *) = dlsym(library, "model_run");
    int (*get_output)(void *, const char *, void *) = dlsym(library, "model_get_output");
    void (*close_model)(void *) = dlsym(library, "model_close");
    const char *(*error)(void) = dlsym(library, "model_error");
    void *model;
    if (open_model(&model)) return error();
    int failed = set_input(model, "image", input) || run(model) || get_output(model, "scores", output);
    close_model(model);
    return failed ? error() : "";
}

PUBLIC int __tvm_ffi_call(void *self, const any *arguments, int32_t count, any *result) {
    (void)self, (void)count, (void)result;
    static void *library;
    void *data[4];
    for (int i = 0; i < 4; i++) data[i] = ((tensor *)arguments[i].pointer)->data;
    memset(data[2], 0, OUTPUT_BYTES);
    memset(data[3], 0, MESSAGE_BYTES);
    if (!library) library = load(data[0]);
    const char *message = library ? use(library, data[1], data[2]) : dlerror();
    snprintf(data[3], MESSAGE_BYTES, "%s", message ? message : "cannot store the library");
    return 0;
}
