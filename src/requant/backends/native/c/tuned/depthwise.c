/* Depthwise convolutions of bytes.
 *
 * Input rows are interleaved first, so that a lane holds one channel of four rows, or of two as int16. One dot product
 * then covers a column of the window, and rows that are left over in a lane serve further output rows.
 *
 * A row is cut into slabs of one vector of channels. If that would leave many lanes empty, it is taken flat instead,
 * and a unit of `fold` pixels fills whole vectors. A group is four vectors of a unit's sums. */
#include "conv.c"

#define DEPTHWISE_BYTES (20 << 10) /* of interleaved rows at a time, so that they stay in the first cache */

typedef struct {
    scaling scaling;
    uint32_t sources[4];   /* where each vector's first tap lies in a unit of interleaved rows */
    const vbytes *weights; /* by output row, bundle, column and vector */
} depthwise_group;

typedef struct {
    _Alignas(64) int form;
    int flat;
    size_t fold, together, bundles; /* `together` output rows read `bundles` interleaved rows */
    depthwise_group *groups;
} depthwise_plan;

static size_t best_fold(size_t channels, size_t width) {
    size_t best = 1, least = SIZE_MAX;
    for (size_t fold = 1; fold <= width && fold * channels <= 1024; fold++) {
        size_t groups =
            width / fold * RQ_CEIL(fold * channels, VECTOR_BYTES) + RQ_CEIL(width % fold * channels, VECTOR_BYTES);
        size_t cost = 2 * groups + RQ_CEIL(fold * channels, VECTOR_BYTES); /* each group of a unit starts a loop */
        if (cost < least) best = fold, least = cost;
    }
    return best;
}

static void prepare_depthwise(const rq_step *step, const rq_context *context) {
    const rq_layer *layer = step->settings;
    const rq_slide *y = &layer->window.y, *x = &layer->window.x;
    const int8_t *weights = (const int8_t *)rq_start(&step->in[1], context);
    const size_t channels = layer->outputs, rows = (size_t)y->taps, columns = (size_t)x->taps;
    depthwise_plan *plan = (depthwise_plan *)(context->packed + layer->packed);
    if (plan->groups) return;
    plan->form = HAS_QUADS && !layer->weight_zeros ? QUADS : PAIRS;
    const size_t depth = DEPTH_OF(plan->form);
    plan->bundles = RQ_CEIL(rows, depth);
    plan->together = y->dilation == 1 ? (plan->bundles * depth - rows) / (size_t)y->stride + 1 : 1;
    plan->flat = 8 * ROUND_UP(channels, VECTOR_BYTES) > 9 * channels && channels <= 256 && step->share >= channels &&
                 step->in[0].pitch == channels && step->out.pitch == channels * step->out.step &&
                 (x->stride == 1 || channels % LANES == 0);
    plan->fold = plan->flat ? best_fold(channels, (size_t)x->count) : 1;
    plan->groups = (depthwise_group *)(plan + 1);
    const size_t values = plan->fold * channels, count = RQ_CEIL(values, VECTOR_BYTES), taps = plan->bundles * columns;
    vbytes *room = (vbytes *)((uint8_t *)plan->groups + ROUND_UP(count * sizeof(depthwise_group), 64));
    for (size_t at = 0; at < values; at++) {
        depthwise_group *group = &plan->groups[at / VECTOR_BYTES];
        vbytes *packed = room + at / VECTOR_BYTES * plan->together * taps * 4;
        size_t channel = at % channels, place = at % VECTOR_BYTES, lane = place % LANES;
        int32_t sum = 0;
        for (size_t tap = 0; tap < rows * columns; tap++) {
            int32_t weight = weights[tap * channels + channel] - RQ_WEIGHT_ZERO(*layer, channel);
            sum += weight;
            for (size_t output = 0; output < plan->together; output++) {
                size_t row = output * (size_t)y->stride + tap / columns;
                vbytes *to = packed + (output * taps + row / depth * columns + tap % columns) * 4 + place / LANES;
                if (plan->form == QUADS) ((int8_t *)to)[4 * lane + row % 4] = (int8_t)weight;
                else ((int16_t *)to)[PAIR_PLACE(lane, row % 2)] = (int16_t)weight;
            }
        }
        set_scaling(&group->scaling, place, layer, channel, sum, plan->form == QUADS ? QUAD_SHIFT : 0);
        group->weights = packed;
        if (lane == 0)
            group->sources[place / LANES] =
                4 * (uint32_t)(plan->flat ? at / channels * (size_t)x->stride * channels + channel : place);
    }
}

/* Interleave `count` vectors, which lie `advance` bytes apart. A null row is padding. */
RQ_INLINE void interleave_rows(int form, const uint8_t *const given[4], size_t advance, size_t count,
                               const vbytes *padding, uint8_t *to) {
    const uint8_t *rows[4];
    size_t advances[4];
    UNROLL for (int i = 0; i < DEPTH_OF(form); i++) rows[i] = given[i] ? given[i] : (const uint8_t *)padding,
                                                    advances[i] = given[i] ? advance : 0;
    RQ_SCALAR for (; count; count--, to += 4 * VECTOR_BYTES) {
        vbytes in[4], out[4];
        UNROLL for (int i = 0; i < DEPTH_OF(form); i++) in[i] =
            load(rows[i]) ^ (uint8_t)(form == QUADS ? QUAD_SHIFT : 0),
                                                        rows[i] += advances[i];
        form == QUADS ? interleave_quads(in, out) : interleave_pairs(in, out);
        UNROLL for (int v = 0; v < 4; v++) store(to + v * VECTOR_BYTES, out[v]);
    }
}

typedef struct {
    const uint8_t *input;
    size_t unit, column, bundle; /* the bytes between them, in the interleaved rows */
    size_t columns, bundles;
    size_t oldest; /* The bundles are a ring, which starts here. */
    int writes;
    size_t pitch; /* between the units of the output */
} depthwise_job;

RQ_INLINE void sum_units(int form, int rows, const depthwise_job *job, const depthwise_group *group,
                         const vbytes *weights, const uint8_t *input, uint8_t *out, size_t values) {
    const int vectors = 4;
    const scaling *s = &group->scaling;
    vsums sums[MOST_ROWS][4], held[DEPTHWISE_UNITS][4];
    EACH_SUM sums[row][v] = s->bias[v];
    size_t bundle = job->oldest;
    RQ_SCALAR do {
        const uint8_t *tap = input + bundle * job->bundle;
        size_t columns = job->columns;
        RQ_SCALAR do {
            UNROLL for (int v = 0; v < vectors; v++) {
                const uint8_t *from = tap + group->sources[v];
                __asm__("" : "+r"(from));
                vbytes w = weights[v];
                UNROLL for (int row = 0; row < rows; row++) sums[row][v] =
                    multiply_add(form, sums[row][v], load(from + row * job->unit), w);
            }
            tap += job->column, weights += 4;
        }
        while (--columns);
        bundle = bundle + 1 < job->bundles ? bundle + 1 : 0;
    }
    while (bundle != job->oldest);
    int whole = values == VECTOR_BYTES && job->writes != WRITE_FLOATS;
    uint8_t *to = whole ? out : (uint8_t *)held;
    size_t pitch = whole ? job->pitch : sizeof *held;
    if (job->writes == WRITE_CODES) write_codes(rows, vectors, s, sums, 0, to, pitch);
    else if (job->writes == WRITE_LEAKY_CODES) write_codes(rows, vectors, s, sums, 1, to, pitch);
    else EACH_SUM held[row][v] = sums[row][v];
    RQ_SCALAR for (int row = 0; !whole && row < rows; row++, out += job->pitch) {
        if (job->writes == WRITE_FLOATS) write_floats(s, out, held[row], values, 0);
        else copy_short(out, (const uint8_t *)held[row], values);
    }
}

/* The same for whole slabs of a 3x3 window. With constant distances, addresses are simple and loads are shared. */
RQ_INLINE void sum_3x3(int form, int rows, int stride, const scaling *restrict s, const vbytes *restrict weights,
                       const uint8_t *const bundles[2], size_t at, uint8_t *out, size_t pitch) {
    vsums sums[MOST_ROWS][4];
    UNROLL for (int v = 0; v < 4; v++) {
        UNROLL for (int row = 0; row < rows; row++) sums[row][v] = s->bias[v];
        UNROLL for (int tap = 0; tap < (form == QUADS ? 3 : 6); tap++) {
            const vbytes *column = (const vbytes *)(bundles[tap / 3] + at) + tap % 3 * 4 + v;
            vbytes w = weights[4 * tap + v];
            UNROLL for (int row = 0; row < rows; row++) sums[row][v] =
                multiply_add(form, sums[row][v], column[4 * row * stride], w);
        }
    }
    write_codes(rows, 4, s, sums, 0, out, pitch);
}

RQ_INLINE void run_3x3(int form, int stride, const depthwise_job *job, const scaling *s, const vbytes *weights,
                       uint8_t *out, size_t units) {
    const size_t unit = 4 * VECTOR_BYTES * (size_t)stride, pitch = job->pitch;
    const uint8_t *const bundles[2] = {job->input + job->oldest * job->bundle,
                                       job->input + (1 - job->oldest) * job->bundle};
    size_t done = 0;
    RQ_SCALAR for (; done + DEPTHWISE_UNITS <= units; done += DEPTHWISE_UNITS) {
        __asm__("" : "+r"(weights), "+r"(s)); /* or they are loaded once, and spilled */
        sum_3x3(form, DEPTHWISE_UNITS, stride, s, weights, bundles, done * unit, out + done * pitch, pitch);
    }
    RQ_SCALAR for (; done < units; done++)
        sum_3x3(form, 1, stride, s, weights, bundles, done * unit, out + done * pitch, pitch);
}

RQ_INLINE void run_units(int form, const depthwise_job *job, const depthwise_group *group, const vbytes *weights,
                         uint8_t *out, size_t units, size_t values) {
    const uint8_t *input = job->input;
    for (; units >= DEPTHWISE_UNITS;
         units -= DEPTHWISE_UNITS, input += DEPTHWISE_UNITS * job->unit, out += DEPTHWISE_UNITS * job->pitch)
        sum_units(form, DEPTHWISE_UNITS, job, group, weights, input, out, values);
    if (units == 3) sum_units(form, 3, job, group, weights, input, out, values);
    if (units == 2) sum_units(form, 2, job, group, weights, input, out, values);
    if (units == 1) sum_units(form, 1, job, group, weights, input, out, values);
}

RQ_INLINE void run_depthwise(int form, const rq_step *step, const rq_context *context, const rq_block *block,
                             const depthwise_plan *plan) {
    const rq_layer *layer = step->settings;
    const rq_slide y = layer->window.y, x = layer->window.x;
    const band rows = band_of(step, context, block);
    const rq_rows out = rq_rows_of(&step->out, context, block);
    const size_t width = (size_t)x.count, pitch = step->in[0].pitch, fold = plan->fold,
                 taps = plan->bundles * (size_t)x.taps;
    const size_t pixel = plan->flat ? layer->outputs : VECTOR_BYTES, least = fold * DEPTHWISE_UNITS;
    const size_t fitting = DEPTHWISE_BYTES / (4 * pixel * plan->bundles * (size_t)x.stride);
    const size_t stretch = ROUND_UP(RQ_CEIL(width, RQ_CEIL(width, RQ_MAX(fitting, least))), least);
    const vbytes zero = (vbytes){0} + (uint8_t)layer->input_zero;
    const band_form padding = {.out_size = 4,
                               .padding = form == QUADS ? zero ^ QUAD_SHIFT
                                                        : (vbytes)((vshorts){0} + (int16_t)layer->input_zero)};
    /* If the next output rows start one bundle further down, only their last bundle is new. */
    const int rolls = y.dilation == 1 && plan->together * (size_t)y.stride == DEPTH_OF(form);
    const int is_3x3 =
        !plan->flat && y.taps == 3 && x.taps == 3 && x.dilation == 1 && x.stride <= 2 && writes_of(step) == WRITE_CODES;
    uint8_t *scratch = context->scratch + step->scratch;
    depthwise_job job = {scratch,
                         4 * fold * (size_t)x.stride * pixel,
                         4 * (size_t)x.dilation * pixel,
                         ROUND_UP(4 * pixel * reach_of(&x, stretch), 64) + 4 * VECTOR_BYTES,
                         (size_t)x.taps,
                         plan->bundles,
                         0,
                         writes_of(step),
                         fold * out.pitch};
    for (size_t done = 0; done < block->channels; done += pixel) {
        const size_t channels = RQ_MIN(pixel, block->channels - done);
        const depthwise_group *groups = plan->groups + (block->channel + done) / VECTOR_BYTES;
        for (size_t left = 0; left < width; left += stretch) {
            const size_t outputs = RQ_MIN(stretch, width - left), units = outputs / fold,
                         rest = outputs % fold * channels;
            const ptrdiff_t start = (ptrdiff_t)left * x.stride - x.pad, end = start + (ptrdiff_t)reach_of(&x, outputs);
            const ptrdiff_t first = RQ_MIN(RQ_MAX(start, 0), end), last = RQ_MAX(RQ_MIN(end, x.size), first);
            const size_t inside = (size_t)(last - first) * pixel;
            for (size_t top = 0; top < rows.rows; top += plan->together) {
                const size_t together = RQ_MIN(plan->together, rows.rows - top);
                job.oldest = rolls && top && job.oldest + 1 < plan->bundles ? job.oldest + 1 : 0;
                for (size_t bundle = rolls && top ? plan->bundles - 1 : 0; bundle < plan->bundles; bundle++) {
                    size_t slot = job.oldest + bundle - (job.oldest + bundle < plan->bundles ? 0 : plan->bundles);
                    const uint8_t *sources[4];
                    UNROLL for (int i = 0; i < DEPTH_OF(form); i++) {
                        ptrdiff_t tap = (ptrdiff_t)bundle * DEPTH_OF(form) + i;
                        ptrdiff_t row = (ptrdiff_t)(rows.row + top) * y.stride - y.pad + tap * y.dilation;
                        int read = inside && row >= 0 && row < y.size &&
                                   (rolls || tap < y.taps + ((ptrdiff_t)together - 1) * y.stride);
                        sources[i] =
                            read ? rows.image + (size_t)(row * x.size + first) * pitch + block->channel + done : NULL;
                    }
                    uint8_t *to = put_padding(&padding, scratch + slot * job.bundle, (size_t)(first - start) * pixel);
                    interleave_rows(form, sources, plan->flat ? VECTOR_BYTES : pitch, RQ_CEIL(inside, VECTOR_BYTES),
                                    &zero, to);
                    put_padding(&padding, to + 4 * inside, (size_t)(end - last) * pixel);
                }
                for (size_t row = 0; row < together; row++) {
                    uint8_t *to = out.at + ((top + row) * width + left) * out.pitch + done * out.step;
                    for (size_t at = 0; at < fold * channels; at += VECTOR_BYTES) {
                        const depthwise_group *group = &groups[at / VECTOR_BYTES];
                        const vbytes *weights = group->weights + row * taps * 4;
                        /* The last unit may lack pixels, and so have this group whole, in part or not at all. */
                        size_t values = RQ_MIN(VECTOR_BYTES, fold * channels - at),
                               whole = units + (rest >= at + values);
                        if (is_3x3 && values == VECTOR_BYTES && x.stride == 1)
                            run_3x3(form, 1, &job, &group->scaling, weights, to, units);
                        else if (is_3x3 && values == VECTOR_BYTES)
                            run_3x3(form, 2, &job, &group->scaling, weights, to, units);
                        else run_units(form, &job, group, weights, to + at * out.step, whole, values);
                        if (rest > at && whole == units)
                            sum_units(form, 1, &job, group, weights, scratch + units * job.unit,
                                      to + units * job.pitch + at * out.step, rest - at);
                    }
                }
            }
        }
    }
}

static int tuned_depthwise(const rq_step *step, const rq_context *context, const rq_block *block) {
    const depthwise_plan *plan = (const depthwise_plan *)(context->packed + ((const rq_layer *)step->settings)->packed);
    if (HAS_QUADS && plan->form == QUADS) run_depthwise(QUADS, step, context, block, plan);
    else run_depthwise(PAIRS, step, context, block, plan);
    return RQ_OK;
}
