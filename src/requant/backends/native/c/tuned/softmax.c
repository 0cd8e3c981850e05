/* Softmax in three passes over a block, so that no row waits for its own largest value or sum. It sums in the order of
 * `rq_sum_of_row`. */
#include "../plain/stages.h"
#include "vectors.h"

typedef float partials __attribute__((vector_size(RQ_PARTIALS * sizeof(float)), aligned(4), may_alias));
typedef int32_t partial_mask __attribute__((vector_size(RQ_PARTIALS * sizeof(float))));

/* A row's last 16 values, with zeros in the place of those that earlier vectors have counted. */
#define UNCOUNTED(row, count) \
    (partials)((partial_mask) * (const partials *)((row) + (count) - RQ_PARTIALS) & \
               ((partial_mask){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} >= \
                (int32_t)(RQ_PARTIALS - (count) % RQ_PARTIALS)))

/* Combine the upper half of the lanes with the lower, four times. */
#define HALVED(combine, all) \
    ({ \
        __auto_type eight = combine(__builtin_shufflevector(all, all, 0, 1, 2, 3, 4, 5, 6, 7), \
                                    __builtin_shufflevector(all, all, 8, 9, 10, 11, 12, 13, 14, 15)); \
        __auto_type four = combine(__builtin_shufflevector(eight, eight, 0, 1, 2, 3), \
                                   __builtin_shufflevector(eight, eight, 4, 5, 6, 7)); \
        combine(four, __builtin_shufflevector(four, four, 2, 3, 0, 1)); \
    })
#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) \
    ({ \
        __auto_type left = (a); \
        __auto_type right = (b); \
        __auto_type mask = left > right; \
        (__typeof__(left))((mask & (__typeof__(mask))left) | (~mask & (__typeof__(mask))right)); \
    })

static void tuned_softmax(const rq_stage *stage, rq_span *given) {
    const rq_span span = *given;
    const size_t count = span.channels, last = count - RQ_PARTIALS;
    if (count < RQ_PARTIALS) {
        rq_softmax(stage, given);
        return;
    }
    for (size_t row = 0; row < span.rows; row++) {
        const float *x = RQ_ROW(const float, span.in[0], row);
        float *y = RQ_ROW(float, span.out, row);
        partials tops = *(const partials *)(x + last);
        RQ_SCALAR for (size_t i = 0; i < last; i += RQ_PARTIALS) tops = LARGER(tops, *(const partials *)(x + i));
        __auto_type two = HALVED(LARGER, tops);
        float top = RQ_MAX(two[0], two[1]);
        RQ_SCALAR for (size_t i = 0; i < last; i += RQ_PARTIALS) * (partials *)(y + i) =
            *(const partials *)(x + i) - top;
        *(partials *)(y + last) = *(const partials *)(x + last) - top;
    }
    rq_span flat = {span.rows, count, {span.out}, span.out};
    rq_flatten(&flat);
    for (size_t row = 0; row < flat.rows; row++) {
        float *y = RQ_ROW(float, flat.out, row);
        RQ_VECTORIZE for (size_t i = 0; i < flat.channels; i++) y[i] = rq_expf(y[i]);
    }
    for (size_t row = 0; row < span.rows; row++) {
        float *y = RQ_ROW(float, span.out, row);
        partials sums = {0}, end = *(const partials *)(y + last);
        RQ_SCALAR for (size_t i = 0; i <= last; i += RQ_PARTIALS) sums += *(const partials *)(y + i);
        sums += UNCOUNTED(y, count);
        __auto_type two = HALVED(PLUS, sums);
        float share = 1 / (two[0] + two[1]);
        RQ_SCALAR for (size_t i = 0; i < last; i += RQ_PARTIALS) * (partials *)(y + i) *= share;
        *(partials *)(y + last) = end * share;
    }
}
