/* OpenCL's memory, as a backend has it. A Mali shares it with the CPU, so buffers are mapped. */
#pragma once

#include "backend.h"

int allocate_memory(void *device, memory *);
void release_memory(void *device, memory *);
int write_memory(void *device, memory *, const void *data);
int read_memory(void *device, memory *, void *data);
int map_memory(void *device, memory *, enum access, unsigned char **whole);
int unmap_memory(void *device, memory *, unsigned char *whole);
