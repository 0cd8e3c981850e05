/* Attention, a tile of queries at a time. Only that tile's scores exist, as rows of one key for each of its queries.
 * Here a tile is one query. The tuned kernel has wider ones and its own two products, and gives the same bits. */
#include "maths.h"
#include "settings.h"

#define RQ_MOST_QUERIES 64

/* The operands of one head of keys and values, and where each query of a tile lies. */
typedef struct {
    const rq_attention *settings;
    const uint8_t *keys, *values;
    const uint8_t *queries[RQ_MOST_QUERIES], *masks[2][RQ_MOST_QUERIES];
    float *out[RQ_MOST_QUERIES];
    int one_mask_row[2];
} rq_tile;

RQ_INLINE uint8_t *rq_head_row(uint8_t *start, const rq_heads *strides, size_t batch, size_t head, size_t row) {
    return start + batch * strides->batch + head * strides->head + row * strides->row;
}

/* A step's image is a head of keys, and its rows are the queries of all heads that share it. Lanes beyond `count`
 * repeat the last query. */
RQ_STATIC void rq_open_tile(rq_tile *tile, const rq_step *step, const rq_context *context, size_t first, size_t count,
                            size_t width) {
    const rq_attention *a = tile->settings = step->settings;
    const size_t image = first / step->rows, batch = image / a->heads, shared = image % a->heads;
    size_t head = shared * a->group + first % step->rows / a->queries, query = first % step->rows % a->queries;
    tile->keys = rq_head_row(rq_start(&step->in[1], context), &a->strides[1], batch, shared, 0);
    tile->values = rq_head_row(rq_start(&step->in[2], context), &a->strides[2], batch, shared, 0);
    tile->one_mask_row[0] = tile->one_mask_row[1] = 1;
    RQ_SCALAR for (size_t lane = 0; lane < width; lane++) {
        tile->queries[lane] = rq_head_row(rq_start(&step->in[0], context), &a->strides[0], batch, head, query);
        tile->out[lane] = (void *)rq_head_row(rq_start(&step->out, context), &a->strides[3], batch, head, query);
        for (size_t i = 0; i < a->mask_count; i++) {
            tile->masks[i][lane] = rq_head_row(rq_start(&a->masks[i], context), &a->strides[4 + i], batch, head, query);
            tile->one_mask_row[i] &= tile->masks[i][lane] == tile->masks[i][0];
        }
        if (lane + 1 < count && ++query == a->queries) query = 0, head++;
    }
}

#define RQ_EACH_SCORE(hint, statement) \
    RQ_SCALAR for (size_t key = 0; key < count; key++) { \
        float *restrict s = scores + key * width; \
        hint for (size_t lane = 0; lane < width; lane++) statement; \
    }

/* Apply the model's factors, roundings and masks to the scores of `count` keys, and raise `tops` to their largest. */
RQ_INLINE void rq_shape_scores(const rq_tile *tile, size_t width, float *scores, size_t first, size_t count,
                               float *restrict tops) {
    const rq_attention *a = tile->settings;
    for (size_t i = 0; i < a->step_count; i++) {
        const rq_score_step step = a->steps[i];
        const uint8_t *const *masks = tile->masks[step.mask];
        const size_t pitch = a->strides[4 + step.mask].key, start = first * pitch;
#define RQ_MASK(type, lane) (*(const type *)(const void *)(masks[lane] + start + key * pitch))
        if (step.kind == RQ_SCALE) {
            RQ_EACH_SCORE(RQ_VECTORIZE, s[lane] *= step.factor)
        } else if (step.kind == RQ_ROUND) {
            RQ_EACH_SCORE(RQ_VECTORIZE, s[lane] = rq_whole(s[lane] * step.factor, step.low, step.high) * step.value)
        } else if (step.kind == RQ_ADD_MASK && tile->one_mask_row[step.mask]) {
            RQ_EACH_SCORE(RQ_VECTORIZE, s[lane] += RQ_MASK(float, 0))
        } else if (step.kind == RQ_ADD_MASK) {
            RQ_EACH_SCORE(RQ_SCALAR, s[lane] += RQ_MASK(float, lane))
        } else if (tile->one_mask_row[step.mask]) {
            RQ_EACH_SCORE(RQ_VECTORIZE, s[lane] = (RQ_MASK(uint8_t, 0) != 0) != step.kept ? step.value : s[lane])
        } else {
            RQ_EACH_SCORE(RQ_SCALAR, s[lane] = (RQ_MASK(uint8_t, lane) != 0) != step.kept ? step.value : s[lane])
        }
    }
    RQ_EACH_SCORE(RQ_VECTORIZE, tops[lane] = RQ_MAX(s[lane], tops[lane]))
}

/* Turn scores into weights, whose shares of 1 are `shares` times as much. */
RQ_INLINE void rq_weigh(const rq_attention *a, size_t width, float *scores, float *restrict tops,
                        float *restrict shares) {
    const size_t count = a->keys;
    for (size_t lane = 0; lane < width; lane++) {
        shares[lane] = 0;
        if (a->zero_if_all_masked && tops[lane] == -RQ_INFINITY) tops[lane] = 0;
    }
    RQ_EACH_SCORE(RQ_VECTORIZE, shares[lane] += s[lane] = rq_falling_exp(s[lane] - tops[lane]))
    for (size_t lane = 0; lane < width; lane++) shares[lane] = shares[lane] == 0 ? 0 : 1 / shares[lane];
}

/* Where the model rounds the weights, they become counts of its step. */
RQ_INLINE void rq_round_weights(const rq_attention *a, size_t width, float *scores, size_t count,
                                const float *restrict shares) {
    const float factor = a->weight_factor, most = a->most_weight;
    if (factor) RQ_EACH_SCORE(RQ_VECTORIZE, s[lane] = rq_whole(s[lane] * (shares[lane] * factor), 0, most))
}

/* From a weighted sum of values to an output. */
RQ_INLINE float rq_output_factor(const rq_attention *a, float share) {
    return a->weight_factor ? a->value_scale : share;
}

RQ_STATIC int rq_attend(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_attention *a = step->settings;
    float *scores = (float *)(void *)(context->scratch + step->scratch);
    for (size_t row = block->row; row < block->row + block->rows; row++) {
        rq_tile tile;
        float top = -RQ_INFINITY, share;
        rq_open_tile(&tile, step, context, row, 1, 1);
        for (size_t key = 0; key < a->keys; key++) {
            const uint8_t *q = tile.queries[0], *k = tile.keys + key * a->strides[1].row;
            int32_t count = 0;
            float sum = 0;
            RQ_SCALAR for (size_t i = 0; i < a->depth; i++) {
                if (step->in[0].type == RQ_U8) count += (q[i] - a->zeros[0]) * (k[i] - a->zeros[1]);
                else sum = rq_fma(((const float *)(const void *)q)[i], ((const float *)(const void *)k)[i], sum);
            }
            scores[key] = (step->in[0].type == RQ_U8 ? (float)count : sum) * a->scale;
        }
        rq_shape_scores(&tile, 1, scores, 0, a->keys, &top);
        rq_weigh(a, 1, scores, &top, &share);
        rq_round_weights(a, 1, scores, a->keys, &share);
        for (size_t i = 0; i < a->value_depth; i++) {
            int32_t count = 0;
            float sum = 0;
            RQ_SCALAR for (size_t key = 0; key < a->keys; key++) {
                const uint8_t *v = tile.values + key * a->strides[2].row;
                if (step->in[2].type == RQ_U8) count += (int32_t)scores[key] * (v[i] - a->zeros[2]);
                else sum = rq_fma(scores[key], ((const float *)(const void *)v)[i], sum);
            }
            tile.out[0][i] = (step->in[2].type == RQ_U8 ? (float)count : sum) * rq_output_factor(a, share);
        }
    }
    return RQ_OK;
}
