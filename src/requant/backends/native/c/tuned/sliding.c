/* Layers with one vector of output channels and a window three pixels wide. An ordinary tile would load an input for
 * each product, and wait for those loads. Here a tile is neighbouring pixels, and one load serves three taps. */
#include "bands.c"

#if LANES == 16
/* The panel must have every step, so that those of a tap are found by counting. */
static int slides(const rq_step *step, const conv_plan *plan, const panel *p) {
    const rq_layer *layer = step->settings;
    const rq_slide *x = &layer->window.x;
    int shaped = x->taps == 3 && x->stride == 1 && x->dilation == 1 && x->count >= MOST_ROWS && layer->inputs % 4 == 0;
    int whole =
        layer->groups == 1 && !layer->weight_zeros && p->steps == (size_t)layer->window.y.taps * 3 * layer->inputs / 4;
    return shaped && whole && plan->form == QUADS && p->channels == LANES && writes_of(step) != WRITE_FLOATS;
}

RQ_INLINE void slide_tile(int pixels, const tile_job *job, const uint8_t *input, size_t pixel, size_t quads,
                          uint8_t *out) {
    vsums sums[2 * MOST_ROWS][4];
    UNROLL for (int i = 0; i < pixels; i++) sums[i][0] = job->scaling->bias[0];
    for (size_t first = 0; first < job->steps; first += 3 * quads)
        RQ_SCALAR for (size_t step = first; step < first + quads; step++) {
            const uint8_t *from = input + job->offsets[step];
            vbytes w[3] = {job->weights[step], job->weights[step + quads], job->weights[step + 2 * quads]};
            UNROLL for (int i = 0; i < pixels + 2; i++, from += pixel) {
                __asm__("" : "+r"(from)); /* one pointer, where the compiler would keep and spill one for each pixel */
                vbytes x = load_repeated(from);
                UNROLL for (int tap = 0; tap < 3; tap++) if (i >= tap && i - tap < pixels) sums[i - tap][0] =
                    dot_quads(sums[i - tap][0], x, w[tap]);
            }
        }
    if (job->writes == WRITE_CODES) write_codes(pixels, 1, job->scaling, sums, 0, out, job->pitch);
    else write_codes(pixels, 1, job->scaling, sums, 1, out, job->pitch);
}

/* The last tile of a row overlaps the one before. */
static void run_sliding(const tile_job *given, size_t rows, size_t width, size_t pixel, size_t quads) {
    const tile_job job = *given;
    for (size_t row = 0; row < rows; row++)
        for (size_t x = 0; x < width;) {
            size_t pixels = width - x > MOST_ROWS && width >= 2 * MOST_ROWS ? 2 * MOST_ROWS : MOST_ROWS;
            size_t first = row * width + RQ_MIN(x, width - pixels);
            if (pixels == MOST_ROWS)
                slide_tile(MOST_ROWS, &job, job.input + job.starts[first], pixel, quads, job.out + first * job.pitch);
            else
                slide_tile(2 * MOST_ROWS, &job, job.input + job.starts[first], pixel, quads,
                           job.out + first * job.pitch);
            x += pixels;
        }
}
#endif
