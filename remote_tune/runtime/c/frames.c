#include "frames.h"

enum arrival receive_some(int file, frame *it, uint64_t most_bytes) {
    unsigned char chunk[1 << 16];
    int in_head = it->head_bytes < sizeof it->size;
    size_t wanted = in_head ? sizeof it->size - it->head_bytes
                            : (size_t)MIN(it->size - it->bytes.size, sizeof chunk);
    ssize_t got = read(file, in_head ? (unsigned char *)&it->size + it->head_bytes : chunk, wanted);
    if (got <= 0) return got && (errno == EINTR || errno == EAGAIN) ? PARTIAL : BROKEN;
    if (in_head) it->head_bytes += (size_t)got;
    else put_raw(&it->bytes, chunk, (size_t)got);
    if (it->head_bytes < sizeof it->size) return PARTIAL;
    if (it->size > most_bytes || it->bytes.is_bad) return BROKEN;
    return it->bytes.size == it->size ? WHOLE : PARTIAL;
}

int send_frame(int file, const writer *head, const writer *body) {
    writer start = {0};
    put_number(&start, head->size + body->size);
    put_raw(&start, head->data, head->size);
    int is_short = body->size < 1 << 16; /* one write makes one packet */
    if (is_short) put_raw(&start, body->data, body->size);
    int status = start.is_bad || write_all(file, start.data, start.size) ||
                 (!is_short && write_all(file, body->data, body->size));
    free(start.data);
    return status;
}
