/* Kernels that move data, and the blend of a linear resize. */
#include "settings.h"

/* The last two axes of a copy. */
typedef struct {
    size_t rows, columns, bytes;
    ptrdiff_t from[2], to[2];
} rq_plane;

typedef void rq_plane_copier(const rq_plane *plane, uint8_t *to, const uint8_t *from);

RQ_INLINE void rq_copy_elements(const rq_plane plane, uint8_t *to, const uint8_t *from, size_t bytes, int constant) {
    for (ptrdiff_t row = 0; row < (ptrdiff_t)plane.rows; row++) {
        RQ_SCALAR for (ptrdiff_t column = 0; column < (ptrdiff_t)plane.columns; column++) {
            uint8_t *target = to + (row * plane.to[0] + column * plane.to[1]);
            const uint8_t *source = from + (row * plane.from[0] + column * plane.from[1]);
            if (constant) memcpy(target, source, bytes);
            else rq_copy_bytes(target, source, bytes);
        }
    }
}

RQ_STATIC void rq_copy_plane(const rq_plane *plane, uint8_t *to, const uint8_t *from) {
    switch (plane->bytes) {
    case 1: rq_copy_elements(*plane, to, from, 1, 1); break;
    case 2: rq_copy_elements(*plane, to, from, 2, 1); break;
    case 4: rq_copy_elements(*plane, to, from, 4, 1); break;
    default: rq_copy_elements(*plane, to, from, plane->bytes, 0);
    }
}

RQ_INLINE int rq_copy_planes(const rq_step *step, const rq_context *context, const rq_block *block,
                             rq_plane_copier *copy) {
    const rq_strides *s = step->settings;
    size_t outer = s->rank - 2, planes = 1;
    rq_plane plane = {outer ? s->sizes[outer] : block->rows,
                      s->sizes[outer + 1],
                      s->bytes,
                      {s->from[outer], s->from[outer + 1]},
                      {s->to[outer], s->to[outer + 1]}};
    for (size_t axis = 0; axis < outer; axis++) planes *= axis ? s->sizes[axis] : block->rows;
    for (size_t number = 0; number < planes; number++) {
        ptrdiff_t from = 0, to = 0;
        size_t rest = number;
        for (size_t axis = outer; axis-- > 1; rest /= s->sizes[axis]) {
            from += (ptrdiff_t)(rest % s->sizes[axis]) * s->from[axis];
            to += (ptrdiff_t)(rest % s->sizes[axis]) * s->to[axis];
        }
        from += (ptrdiff_t)(rest + block->row) * s->from[0];
        to += (ptrdiff_t)(rest + block->row) * s->to[0];
        copy(&plane, rq_start(&step->out, context) + to, rq_start(&step->in[0], context) + from);
    }
    return RQ_OK;
}

RQ_STATIC int rq_copy(const rq_step *step, const rq_context *context, const rq_block *block) {
    return rq_copy_planes(step, context, block, rq_copy_plane);
}

RQ_STATIC int rq_write_numbers(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_numbers *numbers = step->settings;
    (void)block;
    rq_copy_bytes(rq_start(&step->out, context), numbers->values, numbers->length * sizeof(int64_t));
    return RQ_OK;
}

/* The indices are int32 or int64. If they have a pitch, each image has its own. */
RQ_STATIC int rq_gather(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_picks picks = *(const rq_picks *)step->settings;
    const uint8_t *x = rq_start(&step->in[0], context) + block->row / step->rows * picks.length * picks.bytes;
    const void *indices = rq_start(&step->in[1], context) + block->row / step->rows * step->in[1].pitch;
    uint8_t *y = rq_start(&step->out, context) + block->row * picks.bytes;
    for (size_t row = block->row % step->rows, end = row + block->rows; row < end; row++, y += picks.bytes) {
        int64_t index = step->in[1].type == RQ_I64 ? ((const int64_t *)indices)[row] : ((const int32_t *)indices)[row];
        if ((uint64_t)index >= picks.length) return RQ_BAD_INDEX;
        rq_copy_bytes(y, x + (size_t)index * picks.bytes, picks.bytes);
    }
    return RQ_OK;
}

RQ_STATIC int rq_blend(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_picks picks = *(const rq_picks *)step->settings;
    size_t count = picks.bytes / sizeof(float);
    const float *x =
        (const float *)(void *)rq_start(&step->in[0], context) + block->row / step->rows * picks.length * count;
    const int32_t *indices = (const int32_t *)(void *)rq_start(&step->in[1], context);
    float *y = (float *)(void *)rq_start(&step->out, context) + block->row * count;
    for (size_t row = block->row % step->rows, end = row + block->rows; row < end; row++, y += count) {
        float share = picks.shares[row];
        const float *below = x + (size_t)indices[row] * count, *above = share > 0 ? below + count : below;
        RQ_VECTORIZE for (size_t i = 0; i < count; i++) y[i] = below[i] + (above[i] - below[i]) * share;
    }
    return RQ_OK;
}
