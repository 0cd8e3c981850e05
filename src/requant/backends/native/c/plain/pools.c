/* Pools. Padding counts for nothing. */
#include "windows.h"

#define RQ_POOL(name, In, Total, Out, start, combined, result) \
    RQ_STATIC int rq_##name(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_pool pool = *(const rq_pool *)step->settings; \
        rq_rows out = rq_rows_of(&step->out, context, block); \
        rq_walk walk = rq_walk_from(&pool.window, step, context, block->row); \
        for (size_t row = 0; row < block->rows; row++, rq_advance(&walk)) { \
            int32_t taps = (int32_t)((walk.rows.last - walk.rows.first) * (walk.columns.last - walk.columns.first)); \
            for (size_t first = 0; first < block->channels; first += RQ_CHUNK) { \
                size_t count = RQ_MIN(RQ_CHUNK, block->channels - first); \
                Total totals[RQ_CHUNK]; \
                Out *y = (Out *)(void *)(out.at + row * out.pitch) + first; \
                RQ_VECTORIZE for (size_t i = 0; i < count; i++) totals[i] = start; \
                RQ_EACH_TAP (walk) { \
                    const In *x = (const In *)rq_tap(&walk, ky, kx) + block->channel + first; \
                    RQ_VECTORIZE for (size_t i = 0; i < count; i++) totals[i] = (Total)(combined); \
                } \
                RQ_VECTORIZE for (size_t i = 0; i < count; i++) y[i] = result; \
            } \
            (void)taps; \
        } \
        return RQ_OK; \
    }

#define RQ_AVERAGE ((float)(totals[i] - pool.zero * taps) * pool.scale / (float)taps)

RQ_POOL(max_pool_u8, uint8_t, uint8_t, uint8_t, 0, RQ_MAX(totals[i], x[i]), totals[i])
RQ_POOL(max_pool_u16, uint16_t, uint16_t, uint16_t, 0, RQ_MAX(totals[i], x[i]), totals[i])
RQ_POOL(max_pool, float, float, float, -RQ_INFINITY, RQ_MAX(x[i], totals[i]), totals[i])
RQ_POOL(average_pool_u8, uint8_t, int32_t, float, 0, totals[i] + x[i], RQ_AVERAGE)
RQ_POOL(average_pool_u16, uint16_t, int32_t, float, 0, totals[i] + x[i], RQ_AVERAGE)
RQ_POOL(average_pool, float, float, float, 0, totals[i] + x[i], totals[i] / (float)taps)
