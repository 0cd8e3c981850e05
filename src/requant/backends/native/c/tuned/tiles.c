/* The inner loops of convolutions and matrix products.
 *
 * A panel is the weights of up to TILE_VECTORS vectors of output channels, as a list of steps. A step reads four
 * bytes of input at an offset from each pixel's start, and multiplies them by one vector of weights for each vector
 * of channels. A tile is the sums of a panel for a few pixels, and stays in registers. */
#include "scaling.h"

/* What a step's four bytes are. RUNS are QUADS without a dot product: see runs.c. */
enum { QUADS, RUNS, PAIRS, FLOATS };
enum { WRITE_CODES, WRITE_LEAKY_CODES, WRITE_FLOATS, WRITE_SUMS };

#define MOST_ROWS 8
#define PANEL_CHANNELS (TILE_VECTORS * LANES)

typedef struct {
    const uint8_t *input;
    const uint32_t *starts; /* of each pixel's window. MOST_ROWS more can be read. */
    const int32_t *offsets; /* of each step */
    const vbytes *weights;
    size_t steps, channels;
    const scaling *scaling;
    int writes;
    uint8_t *out;
    size_t pitch;
    const uint8_t *ahead; /* the weights that are needed next */
} tile_job;

#define EACH_SUM UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < vectors; v++)

RQ_INLINE vsums multiply_add(int form, vsums sums, vbytes inputs, vbytes weights) {
#if HAS_QUADS
    if (form == QUADS) return dot_quads(sums, inputs, weights);
#endif
    return form == PAIRS ? dot_pairs(sums, inputs, weights)
                         : (vsums)__builtin_elementwise_fma((vfloats)inputs, (vfloats)weights, (vfloats)sums);
}

#if HAS_RUNS
#include "run_tiles.c"
#endif

RQ_INLINE void sum_tile(int form, int rows, int vectors, const tile_job *job, const uint32_t *starts,
                        const uint8_t *ahead, vsums sums[MOST_ROWS][4]) {
    const uint8_t *inputs[MOST_ROWS];
    UNROLL for (int row = 0; row < rows; row++) {
        inputs[row] = job->input + starts[row];
        __asm__("" : "+r"(inputs[row])); /* or the sum is made again at each step */
    }
#if HAS_RUNS
    if (form == RUNS) {
        sum_runs(rows, vectors, job, inputs, sums);
        return;
    }
#endif
    EACH_SUM sums[row][v] = job->scaling->bias[v];
    const vbytes *weights = job->weights;
    const int32_t *offsets = job->offsets, *end = offsets + job->steps;
    RQ_SCALAR do {
        ptrdiff_t offset = *offsets;
        vbytes w[4];
        UNROLL for (int v = 0; v < vectors; v++) w[v] = weights[v];
        if (vectors == TILE_VECTORS) __builtin_prefetch(ahead, 0, 2);
        UNROLL for (int row = 0; row < rows; row++) {
            vbytes x = form == PAIRS ? load_pair(inputs[row] + offset) : load_repeated(inputs[row] + offset);
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = multiply_add(form, sums[row][v], x, w[v]);
        }
        weights += vectors;
        ahead += VECTOR_BYTES;
    }
    while (++offsets < end);
}

/* A vector of codes holds four, two or one pixels. */
RQ_INLINE void write_codes(int rows, int vectors, const scaling *restrict s, vsums sums[][4], int leaky,
                           uint8_t *restrict out, size_t pitch) {
    const int slots = vectors == 3 ? 4 : vectors, together = 4 / slots;
    UNROLL for (int first = 0; first < rows; first += together) {
        vfloats y[4];
        UNROLL for (int i = 0; i < 4; i++) {
            int v = RQ_MIN(i % slots, vectors - 1);
            y[i] = scaled(s, v, sums[RQ_MIN(first + i / slots, rows - 1)][v], leaky);
        }
        vbytes codes = codes_of(s, y[0], y[1], y[2], y[3]);
        if (together > 1 && first + together <= rows && pitch == (size_t)slots * LANES) {
            store(out + first * pitch, codes);
            continue;
        }
        UNROLL for (int i = 0; i < together; i++) if (first + i < rows)
            memcpy(out + (first + i) * pitch, (uint8_t *)&codes + i * slots * LANES, vectors * LANES);
    }
}

/* A tile that lacks pixels or channels is written here from a copy. */
static void write_rest(const tile_job *job, int form, const vsums *held, uint8_t *out, size_t rows) {
    RQ_SCALAR for (size_t row = 0; row < rows; row++, held += TILE_VECTORS, out += job->pitch) {
        if (job->writes == WRITE_FLOATS) write_floats(job->scaling, out, held, job->channels, form == FLOATS);
        else copy_short(out, (const uint8_t *)held, job->channels);
    }
}

/* The first tiles each fetch a part of the next panel. */
RQ_INLINE const uint8_t *ahead_of(int rows, const tile_job *job, size_t pixel) {
    return pixel < (size_t)rows * TILE_VECTORS ? job->ahead + pixel / rows * job->steps * VECTOR_BYTES
                                               : (const uint8_t *)job->weights;
}

/* WRITE_SUMS writes whole tiles, with TILE_VECTORS for each pixel, so its output needs room for MOST_ROWS more. */
RQ_INLINE void run_tiles(int form, int rows, int vectors, const tile_job *job, size_t pixel, size_t last) {
    vsums sums[MOST_ROWS][4], held[MOST_ROWS][TILE_VECTORS];
    const size_t pitch = job->pitch;
    uint8_t *out = job->out + pixel * pitch;
    /* With few steps, even the choice of what to write takes time. So the usual cases have loops of their own. */
    if (form != FLOATS && rows == TILE_ROWS(vectors) && job->writes == WRITE_CODES &&
        job->channels == (size_t)vectors * LANES)
        for (; pixel + rows <= last; pixel += rows, out += rows * pitch) {
            sum_tile(form, rows, vectors, job, job->starts + pixel, ahead_of(rows, job, pixel), sums);
            write_codes(rows, vectors, job->scaling, sums, 0, out, pitch);
        }
    if (job->writes == WRITE_FLOATS && job->channels == (size_t)vectors * LANES)
        for (; pixel + rows <= last; pixel += rows, out += rows * pitch) {
            sum_tile(form, rows, vectors, job, job->starts + pixel, ahead_of(rows, job, pixel), sums);
            EACH_SUM store(out + row * pitch + v * VECTOR_BYTES,
                           (vbytes)real_values(job->scaling, v, sums[row][v], form == FLOATS));
        }
    if (form == PAIRS && job->writes == WRITE_SUMS)
        for (; pixel < last; pixel += rows, out += rows * sizeof *held) {
            sum_tile(form, rows, vectors, job, job->starts + pixel, ahead_of(rows, job, pixel), sums);
            EACH_SUM((vsums *)out)[row * TILE_VECTORS + v] = sums[row][v];
        }
    for (; pixel < last; pixel += rows, out += rows * pitch) {
        sum_tile(form, rows, vectors, job, job->starts + pixel, ahead_of(rows, job, pixel), sums);
        int direct = job->channels == (size_t)vectors * LANES && pixel + rows <= last && job->writes != WRITE_FLOATS;
        uint8_t *to = direct ? out : (uint8_t *)held;
        if (form == FLOATS || job->writes == WRITE_FLOATS) EACH_SUM held[row][v] = sums[row][v];
        else if (job->writes == WRITE_CODES)
            write_codes(rows, vectors, job->scaling, sums, 0, to, direct ? pitch : sizeof *held);
        else write_codes(rows, vectors, job->scaling, sums, 1, to, direct ? pitch : sizeof *held);
        if (!direct) write_rest(job, form, *held, out, RQ_MIN((size_t)rows, last - pixel));
    }
}

typedef void tile_kernel(const tile_job *job, size_t first, size_t last);

/* Each form and width has a full tile, and tiles of four pixels and of one for what is left. */
#define TILE(form, vectors, name, rows) \
    static void tiles_##form##_##vectors##_##name(const tile_job *given, size_t first, size_t last) { \
        const tile_job job = *given; \
        run_tiles(form, rows, vectors, &job, first, last); \
    }
#define TILES(form, vectors) \
    TILE(form, vectors, full, TILE_ROWS(vectors)) TILE(form, vectors, four, 4) TILE(form, vectors, one, 1)
#define TILE_NAMES(form, vectors) \
    [form][vectors - 1] = {tiles_##form##_##vectors##_full, tiles_##form##_##vectors##_four, \
                           tiles_##form##_##vectors##_one},

#if TILE_VECTORS == 4
#define EACH_WIDTH(X, form) X(form, 1) X(form, 2) X(form, 3) X(form, 4)
#else
#define EACH_WIDTH(X, form) X(form, 1) X(form, 2)
#endif
#if HAS_QUADS
#define EACH_TILE(X) EACH_WIDTH(X, QUADS) EACH_WIDTH(X, PAIRS) EACH_WIDTH(X, FLOATS)
#elif HAS_RUNS
#define EACH_TILE(X) EACH_WIDTH(X, RUNS) EACH_WIDTH(X, PAIRS) EACH_WIDTH(X, FLOATS)
#else
#define EACH_TILE(X) EACH_WIDTH(X, PAIRS) EACH_WIDTH(X, FLOATS)
#endif

EACH_TILE(TILES)
static tile_kernel *const tile_kernels[4][TILE_VECTORS][3] = {EACH_TILE(TILE_NAMES)};

static void run_panel(int form, const tile_job *job, size_t pixels) {
    size_t vectors = RQ_CEIL(job->channels, LANES), rows = TILE_ROWS(vectors);
    size_t rest = rows == 6 ? pixels % 6 : pixels % 8, full = rest > 4 ? pixels : pixels - rest;
    tile_kernel *const *kernels = tile_kernels[form][vectors - 1];
    if (full) kernels[0](job, 0, full);
    if (full < pixels) kernels[rest == 1 ? 2 : 1](job, full, pixels);
}
