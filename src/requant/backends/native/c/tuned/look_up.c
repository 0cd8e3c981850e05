/* Tables of 256 bytes. */
#include "../plain/stages.h"
#include "vectors.h"

#define GATHERED_BYTES 1024

/* `count` is at least a vector. The last vector overlaps the one before. */
RQ_INLINE void look_up_run(const byte_table *table, uint8_t *to, const uint8_t *from, size_t count) {
    RQ_SCALAR for (size_t next = 0; next < count; next += VECTOR_BYTES) {
        size_t i = RQ_MIN(next, count - VECTOR_BYTES);
        store(to + i, look_up_vector(table, load(from + i)));
    }
}

static void tuned_look_up(const rq_stage *stage, rq_span *given) {
    (void)stage;
    rq_flatten(given);
    const rq_span span = *given;
    const byte_table table = load_table(span.in[1].at);
    if (span.channels >= VECTOR_BYTES) {
        for (size_t row = 0; row < span.rows; row++)
            look_up_run(&table, RQ_ROW(uint8_t, span.out, row), RQ_ROW(uint8_t, span.in[0], row), span.channels);
        return;
    }
    /* Short rows are gathered, so that they fill vectors. */
    uint8_t codes[GATHERED_BYTES], entries[GATHERED_BYTES];
    for (size_t first = 0, most = GATHERED_BYTES / span.channels; first < span.rows; first += most) {
        size_t rows = RQ_MIN(most, span.rows - first);
        const uint8_t *from = RQ_ROW(uint8_t, span.in[0], first);
        if (span.in[0].pitch != span.channels || rows * span.channels < VECTOR_BYTES) {
            for (size_t row = 0; row < rows; row++)
                copy_short(codes + row * span.channels, from + row * span.in[0].pitch, span.channels);
            from = codes;
        }
        look_up_run(&table, entries, from, RQ_MAX(rows * span.channels, VECTOR_BYTES));
        for (size_t row = 0; row < rows; row++)
            copy_short(RQ_ROW(uint8_t, span.out, first + row), entries + row * span.channels, span.channels);
    }
}
