/* A tile's sums on AVX2 without VNNI. The steps of a run are added in int16, and widened at its end. The offsets come
 * as the number of steps in a run and then those steps, run after run, and a 0. */

RQ_INLINE void run_step(int rows, int vectors, const uint8_t *const *inputs, ptrdiff_t offset, const vbytes *weights,
                        vshorts run[MOST_ROWS][4], int first) {
    vbytes w[4];
    UNROLL for (int v = 0; v < vectors; v++) w[v] = weights[v];
    UNROLL for (int row = 0; row < rows; row++) {
        vbytes x = load_repeated(inputs[row] + offset);
        UNROLL for (int v = 0; v < vectors; v++) {
            run[row][v] = first ? short_products(x, w[v]) : run[row][v] + short_products(x, w[v]);
            KEEP_ORDER(run[row][v]);
        }
    }
}

RQ_INLINE void sum_runs(int rows, int vectors, const tile_job *job, const uint8_t *const *inputs,
                        vsums sums[MOST_ROWS][4]) {
    const vbytes *weights = job->weights;
    const int32_t *table = job->offsets;
    volatile vsums waiting[MOST_ROWS][TILE_VECTORS];
    vshorts run[MOST_ROWS][4];
#define ONE_RUN \
    { \
        const int32_t *end = table + 1 + *table; \
        run_step(rows, vectors, inputs, table[1], weights, run, 1); \
        RQ_SCALAR for (table += 2, weights += vectors; table < end; table++, weights += vectors) \
            run_step(rows, vectors, inputs, *table, weights, run, 0); \
    }
    ONE_RUN
    EACH_SUM sums[row][v] = widen_pairs(run[row][v]) + ((const volatile vsums *)job->scaling->bias)[v];
    while (*table) {
        EACH_SUM waiting[row][v] = sums[row][v];
        ONE_RUN
        EACH_SUM sums[row][v] = widen_pairs(run[row][v]) + waiting[row][v];
    }
}
