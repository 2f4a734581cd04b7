/* Finding an OpenCL device, and building the program for it. */
#define _GNU_SOURCE
#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "library.h"

enum { MOST = 16, PATH_BYTES = 4096 };

/* The loader first. libmali comes next, for boards on which no .icd file names it. */
static const char *const LIBRARIES[] = {"libOpenCL.so.1", "libOpenCL.so", "libmali.so.1",
                                        "libmali.so",     "libMali.so",   "libGLES_mali.so"};

int checked(const char *call, int status) {
    if (!status) return 0;
    return fail("%s failed with %d%s", call, status, status == -5 ? " (CL_OUT_OF_RESOURCES)" : "");
}

static int load(driver *cl, const char *name) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL); /* drivers do not survive dlclose */
    int complete = library != NULL;
#define LOAD(result, function, ...) \
    complete = complete && (*(void **)&cl->function = dlsym(library, "cl" #function));
    OPENCL_FUNCTIONS(LOAD)
    return complete;
}

/* Rates the library's best device: the one tuned for, then any GPU, then the larger. 0: none. */
static unsigned choose(driver *cl, int *is_gpu) {
    handle platforms[MOST], devices[MOST];
    unsigned platform_count = 0, count, best = 0;
    if (cl->GetPlatformIDs(MOST, platforms, &platform_count)) return 0;
    for (unsigned p = 0; p < platform_count && p < MOST; p++) {
        if (cl->GetDeviceIDs(platforms[p], 0xFFFFFFFF, MOST, devices, &count)) continue;
        for (unsigned d = 0; d < count && d < MOST; d++) {
            char name[sizeof cl->name];
            uint64_t type;
            unsigned units;
            if (cl->GetDeviceInfo(devices[d], CL_DEVICE_NAME, sizeof name, name, NULL) ||
                cl->GetDeviceInfo(devices[d], CL_DEVICE_TYPE, sizeof type, &type, NULL) ||
                cl->GetDeviceInfo(devices[d], CL_DEVICE_MAX_COMPUTE_UNITS, sizeof units, &units, NULL))
                continue;
            unsigned gpu = !!(type & CL_DEVICE_TYPE_GPU), same = !strcmp(name, program.device_name);
            unsigned rating = same << 17 | gpu << 16 | (units % 0x8000 + 1);
            if (rating <= best) continue;
            best = rating, *is_gpu = (int)gpu, cl->device = devices[d];
            strcpy(cl->name, name);
        }
    }
    return best;
}

int driver_open(driver *cl) {
    unsigned best = 0;
    int on_gpu = 0, any_loaded = 0, status;
    for (size_t i = 0; i < sizeof LIBRARIES / sizeof *LIBRARIES && !on_gpu; i++) {
        driver other = {0};
        if (!load(&other, LIBRARIES[i])) continue;
        any_loaded = 1;
        int is_gpu = 0;
        unsigned rating = choose(&other, &is_gpu);
        if (rating > best) best = rating, on_gpu = is_gpu, *cl = other;
    }
    if (!any_loaded) /* the server may still work, since PyOpenCL's wheel has a loader of its own */
        return fail("cannot load libOpenCL.so.1 or libmali: `sudo apt install ocl-icd-libopencl1`");
    if (!best) return fail("no OpenCL driver offers a device: run `rpc_server --doctor` here");
    if (program.wants_gpu && !on_gpu)
        fprintf(stderr, "note: no GPU has OpenCL here, so kernels for %s run on %s\n",
                program.device_name, cl->name);
    cl->context = cl->CreateContext(NULL, 1, &cl->device, NULL, NULL, &status);
    return checked("clCreateContext", status);
}

static uint64_t hashed(uint64_t hash, const void *data, size_t size) { /* FNV-1a */
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3;
    return hash;
}

/* A binary is good only for this source, device and driver. */
static int cache_path(driver *cl, char path[PATH_BYTES]) {
    const char *folder = getenv("REMOTE_TUNE_BINARY_CACHE");
    if (!folder || !*folder) return 0;
    uint64_t hash = hashed(0xcbf29ce484222325, program.source, strlen(program.source));
    const unsigned facts[] = {CL_DEVICE_NAME, CL_DEVICE_VERSION, CL_DRIVER_VERSION};
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++) {
        char text[1024];
        if (cl->GetDeviceInfo(cl->device, facts[i], sizeof text, text, NULL)) return 0;
        hash = hashed(hash, text, strlen(text));
    }
    return snprintf(path, PATH_BYTES, "%s/%016llx.bin", folder, (unsigned long long)hash) < PATH_BYTES;
}

/* The file is a size, a checksum and the binary. Drivers crash on damaged binaries. */
static handle from_cache(driver *cl) {
    char path[PATH_BYTES];
    FILE *file = cache_path(cl, path) ? fopen(path, "rb") : NULL;
    if (!file) return NULL;
    uint64_t head[2];
    size_t size = fread(head, sizeof head, 1, file) && head[0] < 1u << 30 ? (size_t)head[0] : 0;
    unsigned char *binary = size ? malloc(size) : NULL;
    handle built = NULL;
    if (binary && fread(binary, size, 1, file) && hashed(size, binary, size) == head[1])
        built = cl->CreateProgramWithBinary(cl->context, 1, &cl->device, &size, &binary, NULL, NULL);
    if (built && cl->BuildProgram(built, 1, &cl->device, "", NULL, NULL)) {
        cl->ReleaseProgram(built);
        built = NULL;
    }
    free(binary);
    fclose(file);
    return built;
}

/* A cache that cannot be written costs only time, so nothing here is an error. */
void driver_cache(driver *cl, handle built) {
    char path[PATH_BYTES], draft[PATH_BYTES + 8];
    size_t size = 0;
    if (!cache_path(cl, path)) return;
    if (cl->GetProgramInfo(built, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL) || !size) return;
    unsigned char *binary = malloc(size);
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = -1;
    if (binary && !cl->GetProgramInfo(built, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL))
        file = mkstemp(draft);
    if (file >= 0) {
        uint64_t head[2] = {size, hashed(size, binary, size)};
        int whole = write(file, head, sizeof head) == sizeof head &&
                    write(file, binary, size) == (ssize_t)size;
        if (close(file) || !whole || rename(draft, path)) unlink(draft);
    }
    free(binary);
}

int driver_build(driver *cl, handle *out, int *was_cached) {
    if ((*was_cached = (*out = from_cache(cl)) != NULL)) return 0;
    int status;
    *out = cl->CreateProgramWithSource(cl->context, 1, &program.source, NULL, &status);
    if (checked("clCreateProgramWithSource", status)) return -1;
    if (!(status = cl->BuildProgram(*out, 1, &cl->device, "", NULL, NULL))) return 0;
    size_t size = 0;
    cl->GetProgramBuildInfo(*out, cl->device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = calloc(size + 1, 1);
    if (log) cl->GetProgramBuildInfo(*out, cl->device, CL_PROGRAM_BUILD_LOG, size, log, NULL);
    fail("clBuildProgram failed with %d on %s: %s", status, cl->name, log ? log : "");
    free(log);
    return -1;
}
