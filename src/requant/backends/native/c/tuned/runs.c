/* Exact sums from vpmaddubsw, which is nearly twice as fast as vpmaddwd but has only 16 bits.
 *
 * The steps of a panel are put into runs. In each int16 lane of a run, the positive weights times the highest input
 * stay within 32,767, and so do the negative ones. No input can then make a lane saturate or wrap. */

/* For each int16 lane, the sum of its positive weights and then that of its negative ones. */
typedef uint16_t loads __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef struct {
    loads parts[2 * TILE_VECTORS];
} lane_loads;

typedef struct {
    lane_loads load;
    vbytes weights[TILE_VECTORS];
    int32_t offset, next; /* The steps of one weight, and then those of one run, are a linked list. */
} loose_step;

typedef struct {
    lane_loads load;
    int32_t first, length, next;
} open_run;

#define RECENT_RUNS 16 /* that a step tries, before it starts a new one */
#define RANKS 32
#define RUN_COST 0.62f /* of widening, in steps */

static uint16_t run_limit(const rq_layer *layer) {
    return (uint16_t)RQ_MIN(32767 / RQ_MAX(layer->highest_input, 1), 16384);
}

static uint16_t peak_of(const lane_loads *a, const lane_loads *b) {
    loads peak = {0};
    UNROLL for (int i = 0; i < 2 * TILE_VECTORS; i++) peak = __builtin_elementwise_max(peak, a->parts[i] + b->parts[i]);
    return __builtin_reduce_max(peak);
}

static int fits(const lane_loads *a, const lane_loads *b, uint16_t limit) {
    loads peak = {0};
    UNROLL for (int i = 0; i < 2 * TILE_VECTORS; i++) peak = __builtin_elementwise_max(peak, a->parts[i] + b->parts[i]);
    __m256i excess = _mm256_subs_epu16((__m256i)peak, _mm256_set1_epi16((short)limit));
    return _mm256_testz_si256(excess, excess);
}

static lane_loads loads_of(const vbytes *weights, size_t vectors) {
    lane_loads load = {0};
    for (size_t v = 0; v < vectors; v++) {
        vbytes positive = (vbytes)_mm256_max_epi8((__m256i)weights[v], _mm256_setzero_si256()), ones = (vbytes){0} + 1;
        load.parts[2 * v] = (loads)short_products(positive, ones);
        load.parts[2 * v + 1] = (loads)short_products(positive - weights[v], ones);
    }
    return load;
}

/* Rewrite a panel's steps as runs. A step that does not fit alone becomes two, with half of the weights each.
 * It gives their cost in steps, or 0 if there is no room for them. */
static float arrange_runs(const rq_layer *layer, size_t vectors, int32_t *offsets, vbytes *weights, size_t *steps,
                          void *scratch) {
    loose_step *loose = scratch;
    open_run *runs = (open_run *)(loose + layer->most_steps);
    uint16_t limit = run_limit(layer);
    int32_t by_rank[RANKS + 1], count = 0, run_count = 0;
    for (int rank = 0; rank <= RANKS; rank++) by_rank[rank] = -1;
    for (size_t step = 0; step < *steps; step++) {
        const vbytes *whole = weights + step * vectors;
        lane_loads load = loads_of(whole, vectors), none = {0};
        int halved = !fits(&load, &none, limit);
        if ((size_t)(count + 1 + halved) > layer->most_steps) return 0;
        for (int half = 0; half <= halved; half++, count++) {
            loose_step *made = &loose[count];
            for (size_t v = 0; v < vectors; v++) {
                typedef int8_t vsigned __attribute__((vector_size(VECTOR_BYTES)));
                vbytes lower = (vbytes)((vsigned)whole[v] >> 1);
                made->weights[v] = !halved ? whole[v] : half ? whole[v] - lower : lower;
            }
            made->load = halved ? loads_of(made->weights, vectors) : load;
            made->offset = offsets[step];
            int rank = peak_of(&made->load, &none) * RANKS / limit;
            made->next = by_rank[rank];
            by_rank[rank] = count;
        }
    }
    /* First fit, with the heaviest steps first. */
    for (int rank = RANKS; rank >= 0; rank--)
        for (int32_t at = by_rank[rank], next; at >= 0; at = next) {
            int32_t run = RQ_MAX(run_count - RECENT_RUNS, 0);
            while (run < run_count && !fits(&runs[run].load, &loose[at].load, limit)) run++;
            if (run == run_count) runs[run_count++] = (open_run){.first = -1};
            for (int i = 0; i < 2 * TILE_VECTORS; i++) runs[run].load.parts[i] += loose[at].load.parts[i];
            next = loose[at].next;
            loose[at].next = runs[run].first;
            runs[run].first = at;
            runs[run].length++;
        }
    /* Runs of one length follow each other, so that the branch that ends them is predicted. */
    int32_t *by_length = by_rank;
    for (int length = 0; length <= RANKS; length++) by_length[length] = -1;
    for (int32_t run = 0; run < run_count; run++) {
        int length = RQ_MIN(runs[run].length, RANKS);
        runs[run].next = by_length[length];
        by_length[length] = run;
    }
    for (int length = 0; length <= RANKS; length++)
        for (int32_t run = by_length[length]; run >= 0; run = runs[run].next) {
            *offsets++ = runs[run].length;
            for (int32_t at = runs[run].first; at >= 0; at = loose[at].next) {
                *offsets++ = loose[at].offset;
                for (size_t v = 0; v < vectors; v++) *weights++ = loose[at].weights[v];
            }
        }
    *offsets = 0;
    *steps = (size_t)count;
    return (float)count + RUN_COST * (float)run_count;
}
