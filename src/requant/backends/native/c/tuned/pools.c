/* Pools of bytes, one vector of channels at a time. They read up to a vector past a pixel. */
#include "../plain/windows.h"
#include "vectors.h"

/* The taps of the pixel in hand, as two loops over pointers. */
#define EACH_PIXEL(walk, pixel, channel) \
    const uint8_t *line = (const uint8_t *)rq_tap(&walk, walk.rows.first, walk.columns.first) + (channel); \
    RQ_SCALAR for (ptrdiff_t ky = walk.rows.first; ky < walk.rows.last; ky++, line += down) \
        RQ_SCALAR for (const uint8_t *pixel = line, \
                       *end = line + (size_t)(walk.columns.last - walk.columns.first) * across; \
                       pixel < end; pixel += across)

RQ_INLINE int run_pool(int averages, const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_pool pool = *(const rq_pool *)step->settings;
    const rq_rows out = rq_rows_of(&step->out, context, block);
    rq_walk walk = rq_walk_from(&pool.window, step, context, block->row);
    const size_t across = walk.pitch * (size_t)pool.window.x.dilation, channels = block->channels;
    const size_t down = walk.pitch * (size_t)(pool.window.x.size * pool.window.y.dilation);
    for (size_t row = 0, rows = block->rows; row < rows; row++, rq_advance(&walk))
        for (size_t first = 0; first < channels; first += VECTOR_BYTES) {
            size_t count = RQ_MIN(VECTOR_BYTES, channels - first);
            uint8_t *y = out.at + row * out.pitch + first * out.step;
            if (averages) {
                int32_t taps = (int32_t)((walk.rows.last - walk.rows.first) * (walk.columns.last - walk.columns.first));
                vsums sums[4] = {0};
                vfloats means[4];
                EACH_PIXEL(walk, pixel, block->channel + first)
                UNROLL for (int v = 0; v < 4; v++) sums[v] += load_words(pixel + v * LANES);
                for (size_t v = 0; v * LANES < count; v++)
                    means[v] = as_floats(sums[v] - (uint32_t)(pool.zero * taps)) * pool.scale / (float)taps;
                rq_copy_bytes(y, means, count * sizeof(float));
            } else {
                vbytes top = {0};
                EACH_PIXEL(walk, pixel, block->channel + first) top = __builtin_elementwise_max(top, load(pixel));
                if (count == VECTOR_BYTES) {
                    store(y, top);
                } else {
                    vbytes held = top;
                    copy_short(y, (const uint8_t *)&held, count);
                }
            }
        }
    return RQ_OK;
}

static int tuned_max_pool(const rq_step *step, const rq_context *context, const rq_block *block) {
    return run_pool(0, step, context, block);
}

static int tuned_average_pool(const rq_step *step, const rq_context *context, const rq_block *block) {
    return run_pool(1, step, context, block);
}
