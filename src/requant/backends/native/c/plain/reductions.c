/* Kernels that run along one axis. */
#include "settings.h"
#include "stages.h"

#define RQ_PARTIALS 16

/* A long row is reduced in 16 interleaved parts. The order is fixed, and so are the bits, whatever the vector's width.
 */
#define RQ_REDUCTION(name, hint, T, start, expression) \
    RQ_INLINE T rq_##name##_of(T a, T b) { return (T)(expression); } \
    RQ_INLINE T rq_##name##_of_row(const T *x, size_t length) { \
        T parts[RQ_PARTIALS]; \
        size_t at = 0; \
        if (length < RQ_PARTIALS) { \
            T total = start; \
            RQ_SCALAR for (; at < length; at++) total = rq_##name##_of(total, x[at]); \
            return total; \
        } \
        for (size_t i = 0; i < RQ_PARTIALS; i++) parts[i] = start; \
        for (; at + RQ_PARTIALS <= length; at += RQ_PARTIALS) \
            hint for (size_t i = 0; i < RQ_PARTIALS; i++) parts[i] = rq_##name##_of(parts[i], x[at + i]); \
        RQ_SCALAR for (size_t i = RQ_PARTIALS - (length - at); at < length; at++, i++) parts[i] = \
            rq_##name##_of(parts[i], x[at]); \
        RQ_UNROLL for (size_t half = RQ_PARTIALS / 2; half > 0; half /= 2) for (size_t i = 0; i < half; i++) \
            parts[i] = rq_##name##_of(parts[i], parts[i + half]); \
        return parts[0]; \
    } \
    RQ_STATIC int rq_##name(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_axis axis = *(const rq_axis *)step->settings; \
        const T *x = (const T *)(void *)rq_start(&step->in[0], context) + block->row * axis.length * axis.inner; \
        T *y = (T *)(void *)rq_start(&step->out, context) + block->row * axis.inner; \
        for (size_t row = 0; row < block->rows; row++, x += axis.length * axis.inner, y += axis.inner) { \
            if (axis.inner == 1) { \
                *y = rq_##name##_of_row(x, axis.length); \
                continue; \
            } \
            hint for (size_t i = 0; i < axis.inner; i++) y[i] = start; \
            for (size_t at = 0; at < axis.length; at++) \
                hint for (size_t i = 0; i < axis.inner; i++) y[i] = rq_##name##_of(y[i], x[at * axis.inner + i]); \
        } \
        return RQ_OK; \
    } \
    /* Combine each row of the input into the row of the output that the second operand names. */ \
    RQ_STATIC int rq_segment_##name(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_axis axis = *(const rq_axis *)step->settings; \
        const T *x = (const T *)(void *)rq_start(&step->in[0], context); \
        const int32_t *places = (const int32_t *)(void *)rq_start(&step->in[1], context); \
        T *y = (T *)(void *)rq_start(&step->out, context); \
        (void)block; \
        RQ_SCALAR for (size_t i = 0; i < axis.count * axis.inner; i++) y[i] = start; \
        for (size_t at = 0; at < axis.length; at++, x += axis.inner) { \
            if ((size_t)places[at] >= axis.count) return RQ_BAD_INDEX; \
            T *row = y + (size_t)places[at] * axis.inner; \
            RQ_SCALAR for (size_t i = 0; i < axis.inner; i++) row[i] = rq_##name##_of(row[i], x[i]); \
        } \
        return RQ_OK; \
    }

RQ_REDUCTION(sum, RQ_VECTORIZE, float, 0, a + b)
RQ_REDUCTION(product, RQ_SCALAR, float, 1, (a * b))
RQ_REDUCTION(largest, RQ_VECTORIZE, float, -RQ_INFINITY, a > b || a != a ? a : b)
RQ_REDUCTION(least, RQ_SCALAR, float, RQ_INFINITY, a < b || a != a ? a : b)
RQ_REDUCTION(sum_i64, RQ_SCALAR, uint64_t, 0, a + b)
RQ_REDUCTION(product_i64, RQ_SCALAR, uint64_t, 1, (a * b))
RQ_REDUCTION(largest_i64, RQ_SCALAR, int64_t, INT64_MIN, RQ_MAX(a, b))
RQ_REDUCTION(least_i64, RQ_SCALAR, int64_t, INT64_MAX, RQ_MIN(a, b))

#define RQ_RUNNING_SUM(name, T) \
    RQ_STATIC int rq_##name(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_axis axis = *(const rq_axis *)step->settings; \
        const T *x = (const T *)(void *)rq_start(&step->in[0], context); \
        T *y = (T *)(void *)rq_start(&step->out, context); \
        for (size_t row = block->row; row < block->row + block->rows; row++) \
            for (size_t i = 0; i < axis.inner; i++) { \
                T total = 0; \
                RQ_SCALAR for (size_t n = 0; n < axis.length; n++) { \
                    size_t at = (row * axis.length + (axis.reverse ? axis.length - 1 - n : n)) * axis.inner + i; \
                    y[at] = axis.exclusive ? total : total + x[at]; \
                    total += x[at]; \
                } \
            } \
        return RQ_OK; \
    }

RQ_RUNNING_SUM(running_sum, float)
RQ_RUNNING_SUM(running_sum_i64, uint64_t)

/* With a constant length, the compiler takes several rows at a time. */
RQ_INLINE void rq_short_softmax(const float *x, float *y, size_t rows, size_t length) {
    RQ_VECTORIZE for (size_t row = 0; row < rows; row++) {
        float top = x[row * length], weights[4], total = 0;
        RQ_UNROLL for (size_t i = 1; i < length; i++) top = rq_largest_of(top, x[row * length + i]);
        RQ_UNROLL for (size_t i = 0; i < length; i++) total += weights[i] = rq_expf(x[row * length + i] - top);
        RQ_UNROLL for (size_t i = 0; i < length; i++) y[row * length + i] = weights[i] * (1 / total);
    }
}

/* A stage that needs whole rows. */
RQ_STATIC void rq_softmax(const rq_stage *stage, rq_span *given) {
    const rq_span span = *given;
    int dense = span.in[0].pitch == span.channels * sizeof(float) && span.out.pitch == span.in[0].pitch;
    (void)stage;
    if (dense && span.channels == 2) {
        rq_short_softmax(RQ_ROW(const float, span.in[0], 0), RQ_ROW(float, span.out, 0), span.rows, 2);
    } else if (dense && span.channels == 3) {
        rq_short_softmax(RQ_ROW(const float, span.in[0], 0), RQ_ROW(float, span.out, 0), span.rows, 3);
    } else {
        for (size_t row = 0; row < span.rows; row++) {
            const float *x = RQ_ROW(const float, span.in[0], row);
            float *y = RQ_ROW(float, span.out, row), top = rq_largest_of_row(x, span.channels);
            RQ_EACH(RQ_VECTORIZE, y[i] = rq_expf(x[i] - top);)
            float share = 1 / rq_sum_of_row(y, span.channels);
            RQ_EACH(RQ_VECTORIZE, y[i] *= share;)
        }
    }
}

/* Norms over whole rows, without their gains. The first factor is epsilon. */
RQ_INLINE void rq_normalize(const rq_stage *stage, const rq_span span, int centers) {
    for (size_t row = 0; row < span.rows; row++) {
        const float *x = RQ_ROW(const float, span.in[0], row);
        float *y = RQ_ROW(float, span.out, row), count = (float)span.channels;
        const float mean = centers ? rq_sum_of_row(x, span.channels) / count : 0;
        RQ_EACH(RQ_VECTORIZE, y[i] = (x[i] - mean) * (x[i] - mean);)
        const float factor = 1 / sqrtf(rq_sum_of_row(y, span.channels) / count + stage->factors[0]);
        RQ_EACH(RQ_VECTORIZE, y[i] = (x[i] - mean) * factor;)
    }
}

RQ_STATIC void rq_layer_norm(const rq_stage *stage, rq_span *span) { rq_normalize(stage, *span, 1); }

RQ_STATIC void rq_rms_norm(const rq_stage *stage, rq_span *span) { rq_normalize(stage, *span, 0); }

/* Kernels that rank. Of equal values, the one with the lower index is the better. `reverse` prefers the least. */
#define RQ_RANKING(suffix, T) \
    RQ_STATIC int rq_best_index##suffix(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_axis axis = *(const rq_axis *)step->settings; \
        int64_t *y = (int64_t *)(void *)rq_start(&step->out, context) + block->row * axis.inner; \
        for (size_t row = block->row; row < block->row + block->rows; row++) \
            for (size_t i = 0; i < axis.inner; i++) { \
                const T *x = (const T *)(void *)rq_start(&step->in[0], context) + row * axis.length * axis.inner + i; \
                size_t best = 0; \
                T top = *x; \
                RQ_SCALAR for (size_t at = 1; at < axis.length; at++) { \
                    T value = x[at * axis.inner]; \
                    int better = axis.reverse ? value < top : value > top; \
                    best = better ? at : best; \
                    top = better ? value : top; \
                } \
                *y++ = (int64_t)best; \
            } \
        return RQ_OK; \
    } \
    RQ_INLINE int rq_is_worse##suffix(const T *x, int32_t i, int32_t j) { \
        return x[i] < x[j] || (x[i] == x[j] && i > j); \
    } \
    /* Put an index into a heap that has its worst at the root, at a vacant place or below it. */ \
    RQ_STATIC void rq_sift##suffix(const T *x, int32_t *heap, size_t count, size_t place, int32_t index) { \
        for (size_t child; (child = 2 * place + 1) < count; place = child) { \
            child += child + 1 < count && rq_is_worse##suffix(x, heap[child + 1], heap[child]); \
            if (!rq_is_worse##suffix(x, heap[child], index)) break; \
            heap[place] = heap[child]; \
        } \
        heap[place] = index; \
    } \
    RQ_STATIC int rq_best_indices##suffix(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_axis axis = *(const rq_axis *)step->settings; \
        for (size_t row = block->row; row < block->row + block->rows; row++) { \
            const T *x = (const T *)(void *)rq_start(&step->in[0], context) + row * axis.length; \
            int32_t *heap = (int32_t *)(void *)rq_start(&step->out, context) + row * axis.count; \
            for (size_t at = axis.count; at-- > 0;) rq_sift##suffix(x, heap, axis.count, at, (int32_t)at); \
            for (size_t at = axis.count; at < axis.length; at++) \
                if (x[at] > x[heap[0]]) rq_sift##suffix(x, heap, axis.count, 0, (int32_t)at); \
            for (size_t left = axis.count; left-- > 1;) { \
                int32_t worst = heap[0]; \
                rq_sift##suffix(x, heap, left, 0, heap[left]); \
                heap[left] = worst; \
            } \
        } \
        return RQ_OK; \
    }

RQ_RANKING(, float)
RQ_RANKING(_i64, int64_t)
