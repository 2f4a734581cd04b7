/* The arithmetic of work-groups: shrinking one to a limit, and cutting a launch into slices. */
#pragma once

#include "system.h"

enum { AXES = 3 };

typedef struct {
    size_t side[AXES]; /* 1 on an axis that a launch does not have */
} extent;

typedef struct {
    extent offset, size;
} box;

size_t volume(extent);
int same_extent(extent, extent);
int divides(extent local, extent global);
size_t groups_in(extent global, extent local);

/* A local size within the limits. Each side divides the old one, and so the global size. */
extent shrunk(extent local, size_t limit, extent most);

/* The largest box of at most `most` groups that begins at group number `first`. */
box slice_at(extent global, extent local, size_t first, size_t most);
