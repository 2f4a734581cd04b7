#include "geometry.h"

size_t volume(extent size) { return size.side[0] * size.side[1] * size.side[2]; }

int same_extent(extent a, extent b) { return !memcmp(&a, &b, sizeof a); }

int divides(extent local, extent global) {
    for (int axis = 0; axis < AXES; axis++)
        if (global.side[axis] % local.side[axis]) return 0;
    return 1;
}

size_t groups_in(extent global, extent local) { return volume(global) / volume(local); }

extent shrunk(extent local, size_t limit, extent most) {
    for (;;) {
        int chosen = -1, longest = AXES - 1;
        for (int axis = AXES - 1; axis >= 0; axis--) {
            if (local.side[axis] > MAX(most.side[axis], 1)) chosen = axis;
            if (local.side[axis] >= local.side[longest]) longest = axis;
        }
        if (chosen < 0 && volume(local) <= MAX(limit, 1)) return local;
        size_t *side = &local.side[chosen < 0 ? longest : chosen], factor = 2;
        while (*side % factor) factor = factor > *side / factor ? *side : factor + 1;
        *side /= factor;
    }
}

box slice_at(extent global, extent local, size_t first, size_t most) {
    box slice;
    int is_growing = 1;
    for (int axis = 0; axis < AXES; axis++) {
        size_t groups = global.side[axis] / local.side[axis], position = first % groups;
        size_t taken = is_growing ? MIN(groups - position, most) : 1;
        is_growing = is_growing && taken == groups;
        first /= groups;
        most /= groups;
        slice.offset.side[axis] = position * local.side[axis];
        slice.size.side[axis] = taken * local.side[axis];
    }
    return slice;
}
