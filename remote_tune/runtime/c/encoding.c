#include "encoding.h"

enum { WORD = 8 };

struct allocation {
    struct allocation *next;
    max_align_t items[];
};

void require(reader *in, int condition) {
    if (!condition) in->is_bad = 1;
}

static const unsigned char *advance(reader *in, size_t size) {
    require(in, size <= in->rest.size);
    if (in->is_bad) return NULL;
    const unsigned char *start = in->rest.data;
    in->rest = (bytes){start + size, in->rest.size - size};
    return start;
}

uint64_t take_number(reader *in) {
    uint64_t value = 0;
    const unsigned char *start = advance(in, WORD);
    if (start) memcpy(&value, start, WORD);
    return value;
}

size_t take_below(reader *in, size_t limit) {
    uint64_t value = take_number(in);
    require(in, value < limit);
    return in->is_bad ? 0 : (size_t)value;
}

/* Two such sizes can be added with no overflow. */
size_t take_size(reader *in) { return take_below(in, SIZE_MAX / 2); }

int take_flag(reader *in) { return (int)take_below(in, 2); }

double take_real(reader *in) {
    uint64_t bits = take_number(in);
    double value;
    memcpy(&value, &bits, WORD);
    require(in, value >= 0 && __builtin_isfinite(value));
    return in->is_bad ? 0 : value;
}

bytes take_bytes(reader *in) {
    size_t size = take_size(in);
    const unsigned char *start = advance(in, size + 1);
    require(in, start && !start[size]);
    return in->is_bad ? (bytes){(const unsigned char *)"", 0} : (bytes){start, size};
}

const char *take_text(reader *in) { return (const char *)take_bytes(in).data; }

void *take_list(reader *in, size_t *count, size_t item_bytes) {
    size_t wanted = take_below(in, in->rest.size / WORD + 1), total = 0; /* an item has a word */
    require(in, !__builtin_mul_overflow(wanted, item_bytes, &total) && total < SIZE_MAX / 2);
    struct allocation *made = in->is_bad ? NULL : calloc(1, sizeof *made + total);
    require(in, made != NULL);
    *count = made ? wanted : 0;
    if (!made) return NULL;
    made->next = in->allocations;
    in->allocations = made;
    return made->items;
}

void release_reader(reader *in) {
    while (in->allocations) {
        struct allocation *next = in->allocations->next;
        free(in->allocations);
        in->allocations = next;
    }
}

void put_raw(writer *out, const void *data, size_t size) {
    if (!out->is_bad && size > out->room - out->size) {
        size_t room = MAX(out->size + size + 4096, out->room + out->room / 2);
        unsigned char *larger = room > size && room > out->size ? realloc(out->data, room) : NULL;
        if (larger) out->data = larger, out->room = room;
        else out->is_bad = 1;
    }
    if (out->is_bad || !size) return;
    memcpy(out->data + out->size, data, size);
    out->size += size;
}

void put_number(writer *out, uint64_t value) { put_raw(out, &value, WORD); }

void put_real(writer *out, double value) { put_raw(out, &value, WORD); }

void put_bytes(writer *out, const void *data, size_t size) {
    put_number(out, size);
    put_raw(out, data, size);
    put_raw(out, "", 1);
}

void put_text(writer *out, const char *text) { put_bytes(out, text, strlen(text)); }
