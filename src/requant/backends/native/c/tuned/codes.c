/* The stages on bytes that networks spend time in. They compute what those of plain/codes.c do. */
#include "../plain/stages.h"
#include "vectors.h"

/* A vector of codes less their zero point. */
RQ_INLINE vfloats centered(const uint8_t *codes, int32_t zero) { return as_floats(load_words(codes) - (uint32_t)zero); }

enum { ADD_CODES, MULTIPLY_CODES, SCALE_FLOATS, DIVIDE_FLOATS, DIVIDE_BY_INVERSE };

/* A vector of results, in steps of the output's grid. Those of codes fit in int32, as Python has proved. */
RQ_INLINE vfloats steps_of(int kind, const rq_stage *s, const uint8_t *left, const uint8_t *right) {
    if (kind == ADD_CODES)
        return centered(left, s->zeros[0]) * s->factors[0] + centered(right, s->zeros[1]) * s->factors[1];
    if (kind == MULTIPLY_CODES) return centered(left, s->zeros[0]) * centered(right, s->zeros[1]) * s->factors[0];
    vfloats x = (vfloats)load(left);
    if (kind == DIVIDE_BY_INVERSE) { /* One correction of the product gives the rounded quotient. */
        vfloats scale = (vfloats){0} + s->factors[0], inverse = (vfloats){0} + s->factors[1], near = x * inverse;
        return within_int32(__builtin_elementwise_fma(__builtin_elementwise_fma(-near, scale, x), inverse, near));
    }
    return within_int32(kind == SCALE_FLOATS ? x * s->factors[0] : x / s->factors[0]);
}

RQ_INLINE vbytes codes_at(int kind, const rq_stage *s, const uint8_t *left, const uint8_t *right) {
    const size_t size = kind >= SCALE_FLOATS ? sizeof(float) : 1;
    vfloats y[4];
    UNROLL for (int v = 0; v < 4; v++) y[v] = steps_of(kind, s, left + v * LANES * size, right + v * LANES);
    /* int8 codes are packed as uint8, and shifted back. */
    return pack_codes(y[0], y[1], y[2], y[3], (vshorts){0} + (int16_t)(s->zero - s->low)) + (uint8_t)s->low;
}

/* Rows of under a vector are gathered until they fill one. A longer row ends with a vector that overlaps. */
RQ_INLINE void write_bytes(int kind, const rq_stage *stage, rq_span *given) {
    const size_t size = kind >= SCALE_FLOATS ? sizeof(float) : 1;
    const rq_stage s = *stage;
    rq_flatten(given);
    const rq_span span = *given;
    const rq_rows second = span.in[kind < SCALE_FLOATS];
    if (span.channels >= VECTOR_BYTES) {
        for (size_t row = 0; row < span.rows; row++) {
            const uint8_t *left = RQ_ROW(uint8_t, span.in[0], row), *right = RQ_ROW(uint8_t, second, row);
            RQ_SCALAR for (size_t next = 0; next < span.channels; next += VECTOR_BYTES) {
                size_t i = RQ_MIN(next, span.channels - VECTOR_BYTES);
                store(RQ_ROW(uint8_t, span.out, row) + i, codes_at(kind, &s, left + i * size, right + i));
            }
        }
        return;
    }
    enum { BATCH = 8 * VECTOR_BYTES };
    uint8_t left[BATCH * sizeof(float) + 4 * VECTOR_BYTES], right[BATCH + VECTOR_BYTES], codes[BATCH];
    for (size_t first = 0, most = BATCH / span.channels; first < span.rows; first += most) {
        size_t rows = RQ_MIN(most, span.rows - first), count = rows * span.channels;
        for (size_t row = 0; row < rows; row++) {
            rq_copy_bytes(left + row * span.channels * size, RQ_ROW(uint8_t, span.in[0], first + row),
                          span.channels * size);
            if (size == 1) copy_short(right + row * span.channels, RQ_ROW(uint8_t, second, first + row), span.channels);
        }
        if (size > 1) memset(left + count * size, 0, 4 * VECTOR_BYTES); /* stale bits may be slow subnormal numbers */
        RQ_SCALAR for (size_t i = 0; i < count; i += VECTOR_BYTES)
            store(codes + i, codes_at(kind, &s, left + i * size, right + i));
        for (size_t row = 0; row < rows; row++)
            copy_short(RQ_ROW(uint8_t, span.out, first + row), codes + row * span.channels, span.channels);
    }
}

static void tuned_add_u8(const rq_stage *stage, rq_span *span) {
    if (span->in[0].step && span->in[1].step) write_bytes(ADD_CODES, stage, span);
    else rq_add_u8(stage, span);
}

static void tuned_multiply_u8(const rq_stage *stage, rq_span *span) {
    if (span->in[0].step && span->in[1].step) write_bytes(MULTIPLY_CODES, stage, span);
    else rq_multiply_u8(stage, span);
}

static void tuned_scale_to_u8(const rq_stage *stage, rq_span *span) { write_bytes(SCALE_FLOATS, stage, span); }

/* No value lies outside the measured range, so no product with the inverse overflows. */
static void tuned_divide_by_measured(const rq_stage *given, rq_span *span) {
    const float *measured = RQ_ROW(const float, span->in[1], 0), scale = measured[0];
    const rq_stage stage = {.factors = {scale, 1 / scale}, .zero = (int32_t)measured[1], .high = 255};
    (void)given;
    if (scale > 1e-20f && scale < 1e20f) write_bytes(DIVIDE_BY_INVERSE, &stage, span);
    else write_bytes(DIVIDE_FLOATS, &stage, span);
}

static void tuned_divide_to_u8(const rq_stage *stage, rq_span *span) { write_bytes(DIVIDE_FLOATS, stage, span); }
