/* Convolutions and matrix products: choose a form for the layer, pack its weights, and run its tiles. */
#include "winograd.c"

#define WIDE_PIXELS 48 /* whose 16-bit sums are widened together */
/* Where the width changes between runs, weights are packed as if rows of the image lay 2^24 bytes apart. */
#define NOMINAL_ROW_BITS 24

RQ_INLINE size_t row_bytes(const rq_slide *x, const conv_plan *plan) {
    return plan->pixel * (plan->in_place ? (size_t)x->size : reach_of(x, (size_t)x->count));
}

static void lay_out(conv_plan *plan, const rq_step *step, int form) {
    const rq_layer *layer = step->settings;
    const rq_slide *y = &layer->window.y, *x = &layer->window.x;
    band_form converted = band_form_of(step, form, 0);
    plan->form = form;
    plan->in_place = converted.conversion == AS_IT_IS && !layer->padded;
    plan->pixel = plan->in_place ? step->in[0].pitch : layer->inputs * converted.out_size;
    plan->row = layer->free_width && y->taps > 1 ? (size_t)1 << NOMINAL_ROW_BITS : row_bytes(x, plan);
}

/* A panel's offsets for rows that lie `row` bytes apart. The lengths of runs among them are small, and stay. */
static const int32_t *offsets_for(const panel *p, size_t row, int32_t *restrict to) {
    const int32_t *from = p->offsets, within = (1 << NOMINAL_ROW_BITS) - 1;
    RQ_VECTORIZE for (size_t i = 0; i < ROUND_UP(p->entries, 16); i++) to[i] =
        (int32_t)((uint32_t)(from[i] & within) + (uint32_t)(from[i] >> NOMINAL_ROW_BITS) * (uint32_t)row);
    return to;
}

/* A panel was packed for an input with the scale 1 and the zero point 0. */
static const scaling *scaling_for(const panel *p, const float *measured, scaling *to) {
    for (size_t v = 0; v * LANES < p->channels; v++) {
        to->bias[v] = p->scaling.bias[v] - (vsums)load(p->weight_sums + v * LANES) * (uint32_t)measured[1];
        to->scales[v] = p->scaling.scales[v] * measured[0];
        to->others[v] = p->scaling.others[v];
    }
    return to;
}

/* The time of a layer by Winograd's method, for each pixel, in steps of one vector. */
static float winograd_cost(const rq_layer *layer) {
    float pixels = (float)(layer->window.y.count * layer->window.x.count);
    float tiles = (float)(RQ_CEIL(layer->window.y.count, 4) * RQ_CEIL(layer->window.x.count, 4));
    float vectors = (float)RQ_CEIL(layer->outputs, LANES), steps = (float)RQ_CEIL(layer->inputs, 2);
    float transforms = WINOGRAD_INPUT_COST * (float)RQ_CEIL(layer->inputs, 2 * LANES) + WINOGRAD_OUTPUT_COST * vectors;
    return (tiles * transforms + POINTS * vectors * steps * (tiles + WINOGRAD_WEIGHT_COST)) / pixels;
}

/* `only_pairs` spares weights that are packed at each run the search for a better form. */
static conv_plan *plan_conv(const rq_step *step, const uint8_t *weights, uint8_t *room, void *scratch, int only_pairs) {
    const rq_layer *layer = step->settings;
    conv_plan *plan = (conv_plan *)room;
    *plan = (conv_plan){.width = PANEL_CHANNELS, .panels = (panel *)(plan + 1)};
    while (layer->groups > 1 && plan->width > 16 && plan->width > layer->outputs / layer->groups) plan->width /= 2;
    if (step->in[0].type == RQ_U8) {
        float vectors = (float)RQ_CEIL(layer->outputs, LANES), pairs = vectors * (float)layer->most_steps;
        if (HAS_RUNS && !only_pairs &&
            (layer->inputs % 2 || layer->groups > 1 || layer->fold > 1)) { /* it has fewer steps */
            lay_out(plan, step, PAIRS);
            pairs = pack_panels(plan, step, weights, scratch);
        }
        float winograd = layer->winograd ? winograd_cost(layer) : pairs;
        if (winograd > pairs / 2 && (HAS_QUADS || (HAS_RUNS && !only_pairs))) {
            lay_out(plan, step, HAS_QUADS ? QUADS : RUNS);
            float cost = pack_panels(plan, step, weights, scratch);
            if (cost > 0 && cost <= RQ_MIN(winograd, pairs + (float)layer->inputs / 16)) return plan;
        }
        if (winograd < pairs) {
            plan->winograd = 1;
            pack_winograd(plan, step, weights);
            return plan;
        }
    }
    lay_out(plan, step, step->in[0].type == RQ_F32 ? FLOATS : PAIRS);
    pack_panels(plan, step, weights, scratch);
    return plan;
}

/* A zero in a panel would turn an infinite input of another group into NaN. */
RQ_INLINE int stays_plain(const rq_step *step) {
    return step->in[0].type == RQ_F32 && ((const rq_layer *)step->settings)->groups > 1;
}

/* Steps that repeat a layer, as those of a recurrent one do, share its plan. */
static void prepare_conv(const rq_step *step, const rq_context *context) {
    uint8_t *room = context->packed + ((const rq_layer *)step->settings)->packed;
    if (step->in[1].base == RQ_CONSTANT && !step->in[1].pitch && !((conv_plan *)room)->panels && !stays_plain(step))
        plan_conv(step, rq_start(&step->in[1], context), room, context->scratch, 0);
}

/* Sums of 16-bit inputs outgrow int32. So a tile sums only as many steps as surely fit, and doubles take the rest. */
static void run_wide_panel(const rq_layer *layer, const panel *p, const tile_job *whole, size_t pixels,
                           uint8_t *scratch) {
    typedef double vdoubles __attribute__((vector_size(2 * VECTOR_BYTES), aligned(VECTOR_BYTES)));
    const size_t vectors = RQ_CEIL(p->channels, LANES), most = layer->weight_zeros ? 128 : 255;
    vsums *sums = (vsums *)scratch;
    vdoubles *totals = (vdoubles *)(sums + (WIDE_PIXELS + MOST_ROWS) * TILE_VECTORS), shifts[TILE_VECTORS];
    for (size_t v = 0; v < vectors; v++)
        shifts[v] = __builtin_convertvector((vints)load(p->weight_sums + v * LANES), vdoubles) *
                    (double)(32768 - layer->input_zero);
    for (size_t first = 0; first < pixels; first += WIDE_PIXELS) {
        size_t count = RQ_MIN(WIDE_PIXELS, pixels - first);
        for (size_t done = 0; done < p->steps; done += most) {
            tile_job job = *whole;
            job.starts += first, job.offsets += done, job.weights += done * vectors,
                job.steps = RQ_MIN(most, p->steps - done);
            job.writes = WRITE_SUMS, job.out = scratch, job.pitch = TILE_VECTORS * VECTOR_BYTES;
            job.ahead = (const uint8_t *)(job.weights + job.steps * vectors);
            run_panel(PAIRS, &job, count);
            for (size_t row = 0; row < count; row++)
                RQ_SCALAR for (size_t v = 0, i = row * TILE_VECTORS; v < vectors; v++, i++) {
                    vdoubles total = (done ? totals[i] : shifts[v]) + __builtin_convertvector((vints)sums[i], vdoubles);
                    if (done + most < p->steps) totals[i] = total;
                    else sums[i] = (vsums) __builtin_convertvector(total, vfloats);
                }
        }
        for (size_t row = 0; row < count; row++)
            write_floats(&p->scaling, whole->out + (first + row) * whole->pitch, sums + row * TILE_VECTORS, p->channels,
                         1);
    }
}

static int tuned_conv(const rq_step *step, const rq_context *context, const rq_block *given) {
    if (stays_plain(step)) return (step->in[1].type == RQ_F32 ? rq_conv_f32 : rq_conv_f32_i8)(step, context, given);
    const rq_layer *layer = step->settings;
    const rq_slide *y = &layer->window.y, *x = &layer->window.x;
    const conv_plan *plan = (const conv_plan *)(context->packed + layer->packed);
    if (step->in[1].base != RQ_CONSTANT || step->in[1].pitch)
        plan = plan_conv(step, rq_weights_of(step, context, given), context->scratch + step->scratch + layer->packed,
                         NULL, 1);
    if (plan->winograd) {
        run_winograd(step, context, given, plan);
        return RQ_OK;
    }
    const rq_block block = rq_folded(layer, given);
    const band rows = band_of(step, context, &block);
    const rq_rows out = rq_rows_of(&step->out, context, given);
    const size_t width = (size_t)x->count, across = plan->pixel * (size_t)x->stride, row = row_bytes(x, plan),
                 down = row * (size_t)y->stride;
    const float *measured = rq_measured(step, context);
    int32_t *offsets = (int32_t *)(context->scratch + step->scratch);
    const int moves_rows = layer->free_width && y->taps > 1;
    uint8_t *wide_scratch = (uint8_t *)(offsets + (moves_rows ? ROUND_UP(2 * layer->most_steps + 1, 16) : 0));
    uint32_t *starts = (uint32_t *)(wide_scratch + (step->in[0].type == RQ_U16 ? 4 * WIDE_PIXELS * 256 : 0));
    if (width == 1 || down == width * across) count_up(starts, block.rows, 0, width == 1 ? down : across);
    else
        for (size_t i = 0; i < rows.rows; i++) count_up(starts + i * width, width, i * down, across);
    count_up(starts + block.rows, MOST_ROWS, 0, 0);
    const uint8_t *input = rows.image + rows.row * down;
    if (!plan->in_place) {
        uint8_t *copy = (uint8_t *)(starts + ROUND_UP(block.rows, 16) + 32);
        band_form form = band_form_of(step, plan->form, measured ? (int32_t)measured[1] : layer->input_zero);
        copy_band(step, &form, copy, rows.image, (ptrdiff_t)rows.row * y->stride - y->pad, reach_of(y, rows.rows),
                  reach_of(x, width));
        input = copy;
    }
    const panel *p = &plan->panels[block.channel / plan->width];
    for (size_t done = 0; done < block.channels; done += plan->width, p++) {
        const uint8_t *ahead = (const uint8_t *)(p->weights + p->steps * RQ_CEIL(p->channels, LANES));
        scaling own;
        tile_job job = {input,
                        starts,
                        moves_rows ? offsets_for(p, row, offsets) : p->offsets,
                        p->weights,
                        p->steps,
                        p->channels,
                        measured ? scaling_for(p, measured, &own) : &p->scaling,
                        writes_of(step),
                        out.at + done * out.step,
                        out.pitch * layer->fold,
                        ahead};
        if (step->in[0].type == RQ_U16) run_wide_panel(layer, p, &job, block.rows, wide_scratch);
#if LANES == 16
        else if (slides(step, plan, p)) run_sliding(&job, rows.rows, width, plan->pixel, layer->inputs / 4);
#endif
        else run_panel(plan->form, &job, block.rows);
    }
    return RQ_OK;
}
