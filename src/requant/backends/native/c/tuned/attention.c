/* Attention with the queries of a tile side by side in vectors. Keys and values are read a number at a time, as a
 * layer's inputs are, so floats need no packing, and Softmax never adds across a vector. */
#include "../plain/settings.h"
#include "vectors.h"

#define KEY_CHUNK 48 /* whose scores stay in the first cache from one pass to the next */
#define KEY_FORM (HAS_QUADS ? QUADS : PAIRS)
/* Weights are the unsigned factor, which Arm's dot product lacks. */
#define VALUE_FORM (HAS_QUADS && !QUAD_SHIFT ? QUADS : PAIRS)

/* A product whose result has a row for each key, or for each channel of the values. */
typedef struct {
    const uint8_t *input;
    size_t pitch;             /* between the inputs of two rows */
    const ptrdiff_t *offsets; /* of each step's input */
    const vbytes *factors;    /* for each step, the vectors of the tile */
    size_t steps, chunk_bytes;
    vsums *out;
    float scale;              /* of scores */
    const vsums *query_terms; /* what zero points add to the scores of codes */
    const int32_t *key_terms;
} tile_product;

RQ_INLINE void multiply_rows(int form, int are_scores, int rows, int vectors, const tile_product *p, size_t first) {
    vsums sums[MOST_ROWS][4], *out = p->out + first * vectors;
    const uint8_t *inputs[MOST_ROWS];
    UNROLL for (int row = 0; row < rows; row++) {
        inputs[row] = p->input + (first + row) * p->pitch;
        __asm__("" : "+r"(inputs[row])); /* or the sum is made again at each step */
    }
    EACH_SUM sums[row][v] = !are_scores     ? out[row * vectors + v]
                            : form == QUADS ? p->query_terms[v] + (uint32_t)p->key_terms[first + row]
                                            : (vsums){0};
    const vbytes *factors = p->factors;
    const ptrdiff_t *offsets = p->offsets, *end = offsets + p->steps;
    /* Few queries wait for their cache to come from memory, where each chunk of it follows the last. */
    uintptr_t ahead = (uintptr_t)p->input + p->chunk_bytes + 4 * first * p->steps;
    RQ_SCALAR do {
        vbytes w[4];
        if (vectors == 1) __builtin_prefetch((const void *)(ahead += 4 * (size_t)rows), 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) w[v] = factors[v];
        UNROLL for (int row = 0; row < rows; row++) {
            vbytes x = form == PAIRS ? load_pair(inputs[row] + *offsets) : load_repeated(inputs[row] + *offsets);
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] =
                are_scores ? multiply_add(form, sums[row][v], x, w[v]) : multiply_add(form, sums[row][v], w[v], x);
        }
        factors += vectors;
    }
    while (++offsets < end);
    EACH_SUM out[row * vectors + v] =
        are_scores ? (vsums)((form == FLOATS ? (vfloats)sums[row][v] : as_floats(sums[row][v])) * p->scale)
                   : sums[row][v];
}

RQ_INLINE void multiply(int form, int are_scores, int vectors, const tile_product *given, size_t count) {
    const tile_product p = *given;
    const int most = vectors >= 3 || TILE_VECTORS == 2 ? 6 : 8;
    size_t row = 0;
    RQ_SCALAR for (; row + most <= count && count - row != 8 * (most == 6); row += most)
        multiply_rows(form, are_scores, most, vectors, &p, row);
    RQ_SCALAR for (; row + 4 <= count; row += 4) multiply_rows(form, are_scores, 4, vectors, &p, row);
    RQ_SCALAR for (; row < count; row++) multiply_rows(form, are_scores, 1, vectors, &p, row);
}

/* A thread's memory for one head. Python gives the same sizes. */
typedef struct {
    ptrdiff_t *depth_offsets;
    vbytes *queries;
    vsums *sums;
    float *scores;
    uint8_t *keys, *values;
    int32_t *key_terms;
} attention_room;

static attention_room room_for(const rq_attention *a, uint8_t *at) {
    const size_t keys = ROUND_UP(a->keys, 16), depth = ROUND_UP(a->depth, 8), row = RQ_MOST_QUERIES * sizeof(float);
    attention_room room;
    room.depth_offsets = (ptrdiff_t *)at;
    room.queries = (vbytes *)(at += depth * sizeof(ptrdiff_t));
    room.sums = (vsums *)(at += depth * row);
    room.scores = (float *)(at += a->value_depth * row);
    room.key_terms = (int32_t *)(at += keys * row);
    room.keys = at += keys * sizeof(int32_t);
    room.values = at + 2 * keys * depth;
    for (size_t i = 0; i < depth; i++) room.depth_offsets[i] = 4 * (ptrdiff_t)i;
    return room;
}

/* Codes of keys, each as whole steps. The padding meets zeros in the queries. */
static void pack_keys(const rq_tile *tile, const attention_room *room) {
    const rq_attention a = *tile->settings;
    const size_t pitch = ROUND_UP(a.depth, 8);
    for (size_t key = 0; key < a.keys; key++) {
        const uint8_t *codes = tile->keys + key * a.strides[1].row;
        if (KEY_FORM == PAIRS) {
            int16_t *to = (int16_t *)room->keys + key * pitch;
            RQ_SHORT_VECTORS for (size_t i = 0; i < a.depth; i++) to[i] = (int16_t)(codes[i] - a.zeros[1]);
            continue;
        }
        uint8_t *to = room->keys + key * pitch;
        int32_t sum = 0;
        RQ_SHORT_VECTORS for (size_t i = 0; i < a.depth; i++) sum += codes[i], to[i] = codes[i] ^ QUAD_SHIFT;
        room->key_terms[key] = (128 - a.zeros[0]) * (sum - (int32_t)a.depth * a.zeros[1]);
    }
}

/* Codes of values, with those of a step's keys side by side for each channel. */
static void pack_values(const rq_tile *tile, const attention_room *room) {
    const rq_attention a = *tile->settings;
    uint32_t *to = (uint32_t *)room->values;
    for (size_t key = 0; key < a.keys; key += DEPTH_OF(VALUE_FORM), to += a.value_depth) {
        const uint8_t *rows[4];
        UNROLL for (size_t i = 0; i < 4; i++) rows[i] = tile->values + RQ_MIN(key + i, a.keys - 1) * a.strides[2].row;
        RQ_SHORT_VECTORS for (size_t i = 0; i < a.value_depth; i++) to[i] =
            VALUE_FORM == QUADS
                ? (rows[0][i] | rows[1][i] << 8 | rows[2][i] << 16 | (uint32_t)rows[3][i] << 24) ^ 0x80808080u
                : (uint16_t)(rows[0][i] - a.zeros[2]) | (uint32_t)(rows[1][i] - a.zeros[2]) << 16;
    }
}

__attribute__((noinline)) static void pack_queries(int form, const rq_tile *tile, size_t vectors, vbytes *to,
                                                   vsums *terms) {
    const rq_attention a = *tile->settings;
    if (form != FLOATS) memset(to + a.depth / DEPTH_OF(form) * vectors, 0, vectors * VECTOR_BYTES);
    for (size_t lane = 0; lane < vectors * LANES; lane++) {
        const uint8_t *query = tile->queries[lane];
        uint32_t *words = (uint32_t *)to + lane;
        if (form == FLOATS) {
            RQ_SCALAR for (size_t i = 0; i < a.depth; i++) memcpy(words + i * vectors * LANES, query + 4 * i, 4);
        } else if (form == PAIRS) {
            RQ_SCALAR for (size_t i = 0; i < a.depth;
                           i++)((int16_t *)&to[i / 2 * vectors + lane / LANES])[PAIR_PLACE(lane % LANES, i % 2)] =
                (int16_t)(query[i] - a.zeros[0]);
        } else {
            int32_t sum = -128 * (int32_t)a.depth;
            size_t i = 0;
            RQ_SHORT_VECTORS for (size_t n = 0; n < a.depth; n++) sum += query[n];
            RQ_SCALAR for (uint32_t word; i + 4 <= a.depth; i += 4, words += vectors * LANES)
                memcpy(&word, query + i, 4),
                *words = word ^ 0x80808080u;
            RQ_SCALAR for (; i < a.depth; i++)((uint8_t *)words)[i % 4] = query[i] ^ 128;
            ((int32_t *)terms)[lane] = (QUAD_SHIFT - a.zeros[1]) * sum;
        }
    }
}

/* Replace the weights of `count` keys with steps, less those whose weights are all 0, as masked and rounded ones often
 * are. It gives the number of steps. */
RQ_INLINE size_t weights_to_steps(int form, int vectors, vbytes *weights, size_t count, size_t pitch,
                                  ptrdiff_t *offsets, vsums *totals) {
    size_t steps = 0;
    for (size_t key = 0; key < count; key += DEPTH_OF(form)) {
        vsums any = {0};
        UNROLL for (int v = 0; v < vectors; v++) {
            vsums parts[4], step = (vsums)weights[key * vectors + v];
            UNROLL for (size_t i = 0; form != FLOATS && i < DEPTH_OF(form); i++) parts[i] =
                key + i < count ? (vsums) __builtin_convertvector((vfloats)weights[(key + i) * vectors + v], vints)
                                : (vsums){0};
            if (form == PAIRS) step = pair_up(parts[0], parts[1]);
            if (form == QUADS) step = parts[0] | parts[1] << 8 | parts[2] << 16 | parts[3] << 24;
            if (form == QUADS) totals[v] = multiply_add(form, totals[v], (vbytes)step, (vbytes){0} + 1);
            weights[steps * vectors + v] = (vbytes)step;
            any |= step;
        }
        offsets[steps] = (ptrdiff_t)(key / DEPTH_OF(form) * pitch);
        steps += __builtin_reduce_or(any != 0) != 0;
    }
    return steps;
}

typedef void score_shaper(const rq_tile *tile, float *scores, size_t first, size_t count, float *tops);

RQ_INLINE void score_tile(int form, int vectors, const rq_tile *tile, const attention_room *room, score_shaper *shape,
                          float *tops) {
    const rq_attention *a = tile->settings;
    const size_t width = (size_t)vectors * LANES;
    vsums query_terms[4];
    pack_queries(form, tile, vectors, room->queries, query_terms);
    tile_product p = {.pitch = form == FLOATS ? a->strides[1].row : ROUND_UP(a->depth, 8) * 4 / DEPTH_OF(form),
                      .offsets = room->depth_offsets,
                      .factors = room->queries,
                      .steps = RQ_CEIL(a->depth, DEPTH_OF(form)),
                      .scale = a->scale,
                      .query_terms = query_terms};
    for (size_t first = 0; first < a->keys; first += KEY_CHUNK) {
        const size_t count = RQ_MIN(KEY_CHUNK, a->keys - first);
        p.input = (form == FLOATS ? tile->keys : room->keys) + first * p.pitch;
        p.chunk_bytes = KEY_CHUNK * p.pitch;
        p.out = (vsums *)(room->scores + first * width), p.key_terms = room->key_terms + first;
        multiply(form, 1, vectors, &p, count);
        shape(tile, (float *)p.out, first, count, tops);
    }
}

RQ_INLINE void sum_values(int form, int vectors, const rq_tile *tile, const attention_room *room, const float *shares) {
    const rq_attention *a = tile->settings;
    const size_t width = (size_t)vectors * LANES, pitch = form == FLOATS ? a->strides[2].row : 4 * a->value_depth;
    ptrdiff_t offsets[KEY_CHUNK];
    vsums totals[4] = {0};
    tile_product p = {.pitch = 4, .offsets = offsets, .chunk_bytes = KEY_CHUNK * pitch, .out = room->sums};
    RQ_SCALAR for (size_t i = 0; i < a->value_depth * vectors; i++) store(room->sums + i, (vbytes){0});
    for (size_t first = 0; first < a->keys; first += KEY_CHUNK) {
        const size_t count = RQ_MIN(KEY_CHUNK, a->keys - first);
        float *weights = room->scores + first * width;
        rq_round_weights(a, width, weights, count, shares);
        p.input = (form == FLOATS ? tile->values : room->values) + first / DEPTH_OF(form) * pitch;
        p.factors = (vbytes *)weights;
        p.steps = weights_to_steps(form, vectors, (vbytes *)weights, count, pitch, offsets, totals);
        if (p.steps) multiply(form, 0, vectors, &p, a->value_depth);
    }
    for (size_t i = 0; form != FLOATS && i < a->value_depth; i++)
        UNROLL for (int v = 0; v < vectors; v++) room->sums[i * vectors + v] =
            (vsums)as_floats(room->sums[i * vectors + v] + totals[v] * (uint32_t)(128 - a->zeros[2]));
}

RQ_INLINE void attend_tile(int vectors, const rq_step *step, const rq_tile *tile, const attention_room *room,
                           score_shaper *shape, size_t count) {
    const rq_attention *a = tile->settings;
    const size_t width = (size_t)vectors * LANES, channels = a->value_depth;
    _Alignas(64) float tops[RQ_MOST_QUERIES], shares[RQ_MOST_QUERIES];
    for (size_t lane = 0; lane < width; lane++) tops[lane] = -RQ_INFINITY;
    if (step->in[0].type == RQ_U8) score_tile(KEY_FORM, vectors, tile, room, shape, tops);
    else score_tile(FLOATS, vectors, tile, room, shape, tops);
    rq_weigh(a, width, room->scores, tops, shares);
    if (step->in[2].type == RQ_U8) sum_values(VALUE_FORM, vectors, tile, room, shares);
    else sum_values(FLOATS, vectors, tile, room, shares);
    for (size_t lane = 0; lane < count; lane++) {
        const float factor = rq_output_factor(a, shares[lane]), *sums = (const float *)room->sums + lane;
        float *out = tile->out[lane];
        RQ_SCALAR for (size_t i = 0; i < channels; i++) out[i] = sums[i * width] * factor;
    }
}

#define ATTEND(unused, vectors) \
    __attribute__((noinline)) static void shape_##vectors(const rq_tile *tile, float *scores, size_t first, \
                                                          size_t count, float *tops) { \
        rq_shape_scores(tile, (vectors) * LANES, scores, first, count, tops); \
    } \
    static void attend_##vectors(const rq_step *step, const rq_tile *tile, const attention_room *room, size_t count) { \
        attend_tile(vectors, step, tile, room, shape_##vectors, count); \
    }
#define ATTEND_NAME(unused, vectors) attend_##vectors,

EACH_WIDTH(ATTEND, )
static void (*const tile_attenders[])(const rq_step *, const rq_tile *, const attention_room *,
                                      size_t) = {EACH_WIDTH(ATTEND_NAME, )};

static int tuned_attend(const rq_step *step, const rq_context *context, const rq_block *block) {
    const attention_room room = room_for(step->settings, context->scratch + step->scratch);
    for (size_t done = 0; done < block->rows; done += TILE_VECTORS * LANES) {
        const size_t count = RQ_MIN(TILE_VECTORS * LANES, block->rows - done), vectors = RQ_CEIL(count, LANES);
        rq_tile tile;
        rq_open_tile(&tile, step, context, block->row + done, count, vectors * LANES);
        if (!done && step->in[1].type == RQ_U8) pack_keys(&tile, &room);
        if (!done && step->in[2].type == RQ_U8) pack_values(&tile, &room);
        tile_attenders[vectors - 1](step, &tile, &room, count);
    }
    return RQ_OK;
}
