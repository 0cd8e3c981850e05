/* 3x3 convolutions by Winograd's F(4,3), exactly: 36 products for 4x4 outputs, where the direct way has 144.
 *
 * The transforms are scaled to whole numbers. Those of inputs and weights fit in int16, and the result is 576 times
 * the sum, modulo 2^32. 9 has an inverse modulo 2^32, so the sum comes back if it is under 2^25, as Python has proved.
 */
#include "sliding.c"

#define POINTS 36
#define MOST_TILES 36 /* that are transformed together */
#define INVERSE_OF_9 0x38E38E39u

RQ_INLINE void transform_weights(const vshorts *g, size_t in, vshorts *u, size_t out) {
    vshorts outer = g[0] + g[2 * in], spread = g[0] + 4 * g[2 * in];
    u[0] = 6 * g[0];
    u[out] = -4 * (outer + g[in]);
    u[2 * out] = -4 * (outer - g[in]);
    u[3 * out] = spread + 2 * g[in];
    u[4 * out] = spread - 2 * g[in];
    u[5 * out] = 6 * g[2 * in];
}

RQ_INLINE void transform_inputs(const vshorts d[6], vshorts v[6]) {
    vshorts even = d[4] - d[2], odd = d[3] - d[1], far_even = d[4] - d[2] * 4, far_odd = d[3] - d[1] * 4;
    v[0] = (d[0] - d[2]) * 4 + even;
    v[1] = far_even + far_odd;
    v[2] = far_even - far_odd;
    v[3] = even + odd * 2;
    v[4] = even - odd * 2;
    v[5] = d[5] - d[3] - odd * 4;
}

RQ_INLINE void transform_sums(const vsums m[6], vsums y[4]) {
    vsums near_sum = m[1] + m[2], near_gap = m[1] - m[2], far_sum = m[3] + m[4], far_gap = m[3] - m[4];
    y[0] = m[0] + near_sum + far_sum;
    y[1] = near_gap + (far_gap << 1);
    y[2] = near_sum + (far_sum << 2);
    y[3] = near_gap + (far_gap << 3) + (m[5] << 2);
}

/* A panel holds the steps of each of the 36 points in turn. All share one table of offsets. */
static void pack_winograd(conv_plan *plan, const rq_step *step, const uint8_t *weights) {
    const rq_layer *layer = step->settings;
    size_t count = RQ_CEIL(layer->outputs, plan->width), steps = RQ_CEIL(layer->inputs, 2);
    int32_t *offsets = (int32_t *)((uint8_t *)plan->panels + ROUND_UP(count * sizeof(panel), 64));
    vbytes *room = (vbytes *)(offsets + ROUND_UP(steps, 16));
    count_up((uint32_t *)offsets, steps, 0, 4);
    for (size_t i = 0; i < count; i++) {
        panel_source source = source_of(layer, weights, RQ_I8, i * plan->width, plan->width);
        size_t vectors = RQ_CEIL(source.channels, LANES);
        panel *p = &plan->panels[i];
        *p = (panel){.steps = steps, .channels = source.channels, .offsets = offsets, .weights = room};
        int32_t sums[2 * PANEL_CHANNELS] = {0};
        for (size_t pair = 0; pair < steps; pair++) {
            vshorts taps[9][TILE_VECTORS], half[6][3];
            RQ_SCALAR for (size_t tap = 0; tap < 9; tap++) {
                ptrdiff_t first = (ptrdiff_t)(tap * layer->inputs + 2 * pair);
                step_inputs inputs = {.taken = {first, 2 * pair + 1 < layer->inputs ? first + 1 : -1}};
                _Alignas(64) int16_t pairs[4 * PANEL_CHANNELS];
                read_step(&source, &inputs, 2, pairs);
                for (int n = 0; n < 2 * PANEL_CHANNELS; n++) sums[n] += pairs[n];
                place_pairs((vbytes *)taps[tap], pairs, vectors);
            }
            for (size_t v = 0; v < vectors; v++) {
                vshorts *to = (vshorts *)room + pair * vectors + v;
                for (size_t x = 0; x < 3; x++) transform_weights(&taps[x][v], 3 * TILE_VECTORS, &half[0][x], 3);
                for (size_t y = 0; y < 6; y++)
                    transform_weights(half[y], 1, to + 6 * y * steps * vectors, steps * vectors);
            }
        }
        for (int n = 0; n < PANEL_CHANNELS; n++) p->weight_sums[n] = sums[2 * n] + sums[2 * n + 1];
        set_panel_scaling(p, &source, 0);
        room += POINTS * steps * vectors;
    }
}

/* From 6x6 pixels to one row of each point's matrix. */
static void transform_tile(const uint8_t *pixels, size_t pixel, size_t row, uint8_t *to, size_t point_bytes) {
    for (size_t channel = 0; channel < pixel; channel += 2 * LANES) {
        vshorts half[6][6], d[6], v[6];
        const uint8_t *from = pixels + channel;
        UNROLL for (int y = 0; y < 6; y++, from += row) {
            UNROLL for (int x = 0; x < 6; x++) d[x] = load_widened(from + x * pixel);
            transform_inputs(d, half[y]);
        }
        uint8_t *out = to + 2 * channel;
        UNROLL for (int x = 0; x < 6; x++, out += point_bytes) {
            UNROLL for (int y = 0; y < 6; y++) d[y] = half[y][x];
            transform_inputs(d, v);
            UNROLL for (int y = 0; y < 6; y++) store(out + 6 * y * point_bytes, (vbytes)v[y]);
        }
    }
}

/* From the 36 points of a tile to its outputs, of which `rows` by `columns` lie in the image. */
static void finish_tile(const tile_job *job, const uint8_t *points, size_t point_bytes, uint8_t *out, size_t row_pitch,
                        size_t rows, size_t columns) {
    const scaling *s = job->scaling;
    const size_t channels = job->channels, pitch = job->pitch;
    vsums sums[4][4][4];
    RQ_SCALAR for (size_t v = 0; v * LANES < channels; v++) {
        vsums half[6][4], m[6], y[4];
        const uint8_t *from = points + v * VECTOR_BYTES;
        UNROLL for (int row = 0; row < 6; row++, from += 6 * point_bytes) {
            UNROLL for (int x = 0; x < 6; x++) m[x] = (vsums)load(from + x * point_bytes);
            transform_sums(m, half[row]);
        }
        UNROLL for (int x = 0; x < 4; x++) {
            UNROLL for (int row = 0; row < 6; row++) m[row] = half[row][x];
            transform_sums(m, y);
            UNROLL for (int row = 0; row < 4; row++) sums[row][x][v] =
                (vsums)((vints)(y[row] * INVERSE_OF_9) >> 6) + s->bias[v];
        }
    }
    for (size_t row = 0; row < rows; row++, out += row_pitch) {
        if (job->writes == WRITE_FLOATS) {
            for (size_t x = 0; x < columns; x++) write_floats(s, out + x * pitch, sums[row][x], channels, 0);
            continue;
        }
        vbytes held[4];
        int whole = columns == 4 && channels % LANES == 0, leaky = job->writes == WRITE_LEAKY_CODES;
        uint8_t *to = whole ? out : (uint8_t *)held;
        size_t step = whole ? pitch : sizeof *held;
#define WRITE_ROW(vectors) \
    case vectors: \
        leaky ? write_codes(4, vectors, s, sums[row], 1, to, step) \
              : write_codes(4, vectors, s, sums[row], 0, to, step); \
        break;
        switch (RQ_CEIL(channels, LANES)) {
            WRITE_ROW(1)
            WRITE_ROW(2)
#if TILE_VECTORS == 4
            WRITE_ROW(3) WRITE_ROW(4)
#endif
        }
        for (size_t x = 0; !whole && x < columns; x++) copy_short(out + x * pitch, (const uint8_t *)&held[x], channels);
    }
}

static void run_winograd(const rq_step *step, const rq_context *context, const rq_block *block, const conv_plan *plan) {
    static const scaling no_bias;
    const rq_layer *layer = step->settings;
    const band rows = band_of(step, context, block);
    const rq_rows out = rq_rows_of(&step->out, context, block);
    const size_t width = (size_t)layer->window.x.count, across = RQ_CEIL(width, 4), down = RQ_CEIL(rows.rows, 4);
    const size_t tiles = across * down, pixel = layer->inputs, row = (4 * across + 2) * pixel;
    const size_t together = RQ_MIN(ROUND_UP(RQ_CEIL(tiles, RQ_CEIL(tiles, MOST_TILES)), 6), tiles);
    /* The odd cache line keeps the 36 matrices out of each other's sets. */
    const size_t tile_bytes = ROUND_UP(2 * pixel, 64), inputs_bytes = (together * tile_bytes) | 64;
    const size_t sums_pitch = TILE_VECTORS * VECTOR_BYTES, sums_bytes = ((together + MOST_ROWS) * sums_pitch) | 64;
    uint32_t *starts = (uint32_t *)(context->scratch + step->scratch);
    uint8_t *inputs = (uint8_t *)(starts + 64), *sums = inputs + POINTS * inputs_bytes,
            *pixels = sums + POINTS * sums_bytes;
    band_form form = band_form_of(step, RUNS, layer->input_zero);
    copy_band(step, &form, pixels, rows.image, (ptrdiff_t)rows.row - layer->window.y.pad, 4 * down + 2, 4 * across + 2);
    for (size_t first = 0; first < tiles; first += together) {
        size_t count = RQ_MIN(together, tiles - first);
        count_up(starts, count, 0, tile_bytes);
        count_up(starts + count, MOST_ROWS, 0, 0);
        for (size_t i = 0, y = first / across, x = first % across; i < count; i++, y += ++x == across, x *= x != across)
            transform_tile(pixels + 4 * (y * row + x * pixel), pixel, row, inputs + i * tile_bytes, inputs_bytes);
        for (size_t done = 0; done < block->channels; done += plan->width) {
            const panel *p = &plan->panels[(block->channel + done) / plan->width];
            size_t point_weights = p->steps * RQ_CEIL(p->channels, LANES);
            tile_job job = {inputs,   starts,     p->offsets, p->weights, p->steps, p->channels,
                            &no_bias, WRITE_SUMS, sums,       sums_pitch, NULL};
            for (int point = 0; point < POINTS;
                 point++, job.input += inputs_bytes, job.out += sums_bytes, job.weights += point_weights) {
                job.ahead = (const uint8_t *)(job.weights + point_weights);
                run_panel(PAIRS, &job, count);
            }
            job.scaling = &p->scaling, job.writes = writes_of(step), job.pitch = out.pitch;
            for (size_t i = 0, y = first / across, x = first % across; i < count;
                 i++, y += ++x == across, x *= x != across)
                finish_tile(&job, sums + i * sums_pitch, sums_bytes,
                            out.at + 4 * (y * width + x) * out.pitch + done * out.step, width * out.pitch,
                            RQ_MIN(4, rows.rows - 4 * y), RQ_MIN(4, width - 4 * x));
        }
    }
}
