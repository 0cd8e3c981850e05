/* Pack a layer's weights into the panels that tiles.c reads. */
#include "tiles.c"

#if HAS_RUNS
#include "runs.c"
#endif

typedef struct {
    scaling scaling;
    int32_t weight_sums[PANEL_CHANNELS];
    size_t steps, channels;
    size_t entries; /* of `offsets` */
    int32_t *offsets;
    vbytes *weights;
} panel;

/* How a layer runs. Its panels follow it in memory, and then their offsets and weights. */
typedef struct {
    _Alignas(64) int form;
    int winograd;
    int in_place;      /* whether tiles read the input itself, and not a padded and converted copy of a band */
    size_t pixel, row; /* the bytes between those of what tiles read */
    size_t width;      /* the channels of a panel */
    panel *panels;
} conv_plan;

#define DEPTH_OF(form) ((form) == FLOATS ? 1 : (form) == PAIRS ? 2 : 4)

/* The weights of one step. `taken` says which of an output's weights belongs to each of the step's inputs. */
typedef struct {
    size_t offset;
    ptrdiff_t taken[4]; /* tap * depth + channel within the group; -1 for none */
    size_t groups[4];
} step_inputs;

typedef struct {
    const rq_layer *layer;
    const uint8_t *weights;
    int type;
    size_t first, channels; /* the panel's outputs */
    size_t length;          /* the weights of each */
    size_t group_of[PANEL_CHANNELS];
} panel_source;

static panel_source source_of(const rq_layer *layer, const uint8_t *weights, int type, size_t first, size_t width) {
    panel_source source = {layer, weights, type, first, RQ_MIN(width, layer->outputs - first), 0, {0}};
    source.length = (size_t)(layer->window.y.taps * layer->window.x.taps) * (layer->inputs / layer->groups);
    for (size_t n = 0; layer->groups > 1 && n < source.channels; n++)
        source.group_of[n] = (first + n) / (layer->outputs / layer->groups);
    return source;
}

/* A step's integer weights less their zero points, `depth` for each channel. The rest of the panel gets zeros. */
RQ_INLINE void read_step(const panel_source *source, const step_inputs *step, int depth, int16_t *out) {
    typedef int8_t four_bytes __attribute__((vector_size(4)));
    typedef int16_t four_shorts __attribute__((vector_size(8)));
    const int8_t *row = (const int8_t *)source->weights + source->first * source->length;
    const int8_t *zeros = source->layer->weight_zeros ? source->layer->weight_zeros + source->first : NULL;
    const size_t channels = source->channels, length = source->length;
    const ptrdiff_t start = step->taken[0];
    memset(out, 0, 4 * PANEL_CHANNELS * sizeof *out);
    if (source->layer->groups == 1 && step->taken[depth - 1] == start + depth - 1) {
        RQ_SCALAR for (size_t n = 0; n < channels; n++, row += length) {
            four_bytes bytes = {0};
            memcpy(&bytes, row + start, depth);
            four_shorts centered = __builtin_convertvector(bytes, four_shorts) - (int16_t)(zeros ? zeros[n] : 0);
            memcpy(out + n * depth, &centered, depth * sizeof *out);
        }
        return;
    }
    RQ_SCALAR for (size_t n = 0; n < channels; n++, row += length)
        UNROLL for (int i = 0; i < depth; i++) if (step->taken[i] >= 0 && step->groups[i] == source->group_of[n])
            out[n * depth + i] = (int16_t)(row[step->taken[i]] - (zeros ? zeros[n] : 0));
}

RQ_INLINE void place_pairs(vbytes *to, const int16_t *pairs, size_t vectors) {
    for (size_t v = 0; v < vectors; v++)
        UNROLL for (int i = 0; i < 2 * LANES; i++)((int16_t *)&to[v])[PAIR_PLACE(i / 2, i % 2)] =
            pairs[v * 2 * LANES + i];
}

/* Steps of zeros are left out. A weight beyond int8, as a zero point leaves it, is split over several steps.
 * It gives 0 if there is no room. */
RQ_INLINE int add_step(int form, panel *p, const panel_source *source, const step_inputs *step, int32_t *sums) {
    size_t vectors = RQ_CEIL(source->channels, LANES);
    if (form == FLOATS) {
        float *to = (float *)(p->weights + p->steps * vectors);
        RQ_SCALAR for (size_t n = 0; n < vectors * LANES; n++) {
            size_t at = (source->first + n) * source->length + (size_t)step->taken[0];
            to[n] = n >= source->channels    ? 0
                    : source->type == RQ_F32 ? ((const float *)source->weights)[at]
                                             : (float)(((const int8_t *)source->weights)[at] -
                                                       RQ_WEIGHT_ZERO(*source->layer, source->first + n));
        }
        p->offsets[p->steps++] = (int32_t)step->offset;
        return 1;
    }
    _Alignas(64) int16_t left[4 * PANEL_CHANNELS];
    read_step(source, step, DEPTH_OF(form), left);
    for (int i = 0; i < DEPTH_OF(form) * PANEL_CHANNELS; i++) sums[i] += left[i];
    for (;;) {
        int16_t any = 0;
        for (int i = 0; i < DEPTH_OF(form) * PANEL_CHANNELS; i++) any |= left[i];
        if (!any && p->steps) return 1;
        if (p->steps == source->layer->most_steps) return 0;
        vbytes *to = p->weights + p->steps * vectors;
        p->offsets[p->steps++] = (int32_t)step->offset;
        if (form == PAIRS) {
            place_pairs(to, left, vectors);
            return 1;
        }
        for (size_t v = 0; v < vectors; v++)
            for (int i = 0; i < VECTOR_BYTES; i++) {
                int16_t *weight = &left[v * VECTOR_BYTES + i], part = RQ_MAX(RQ_MIN(*weight, 127), -128);
                ((int8_t *)&to[v])[i] = (int8_t)part;
                *weight -= part;
            }
    }
}

/* Walk the inputs that the panel reads, in the order of memory, and make a step of every four bytes. */
RQ_INLINE int add_steps(int form, panel *p, const panel_source *source, const conv_plan *plan) {
    const rq_layer *layer = source->layer;
    const rq_window *window = &layer->window;
    const size_t depth = layer->inputs / layer->groups, size = 4 / DEPTH_OF(form);
    int32_t sums[4 * PANEL_CHANNELS] = {0};
    step_inputs step = {.taken = {-1}};
    for (ptrdiff_t tap = 0; tap < window->y.taps * window->x.taps; tap++) {
        size_t pixel = (size_t)(tap / window->x.taps * window->y.dilation) * plan->row +
                       (size_t)(tap % window->x.taps * window->x.dilation) * plan->pixel;
        for (size_t group = source->group_of[0]; group <= source->group_of[source->channels - 1]; group++)
            for (size_t channel = 0; channel < depth; channel++) {
                size_t offset = pixel + (group * depth + channel) * size;
                if (step.taken[0] < 0 || offset >= step.offset + 4) {
                    if (step.taken[0] >= 0 && !add_step(form, p, source, &step, sums)) return 0;
                    step = (step_inputs){offset, {-1, -1, -1, -1}, {0}};
                }
                step.taken[(offset - step.offset) / size] = tap * (ptrdiff_t)depth + (ptrdiff_t)channel;
                step.groups[(offset - step.offset) / size] = group;
            }
    }
    if (!add_step(form, p, source, &step, sums)) return 0;
    for (int i = 0; i < DEPTH_OF(form) * PANEL_CHANNELS; i++) p->weight_sums[i / DEPTH_OF(form)] += sums[i];
    return 1;
}

static void set_panel_scaling(panel *p, const panel_source *source, int32_t shift) {
    size_t vectors = RQ_CEIL(source->channels, LANES), slot = (vectors == 3 ? 4 : vectors) * LANES;
    for (size_t start = 0; start < 4 * LANES; start += slot)
        for (size_t n = 0; n < source->channels; n++)
            set_scaling(&p->scaling, start + n, source->layer, source->first + n, p->weight_sums[n], shift);
}

/* It gives the cost of a pixel in steps of one vector, or 0 if the form does not fit. */
static float pack_panels(conv_plan *plan, const rq_step *step, const uint8_t *weights, void *scratch) {
    const rq_layer *layer = step->settings;
    size_t count = RQ_CEIL(layer->outputs, plan->width);
    size_t table_bytes = ROUND_UP((layer->most_steps * (plan->form == RUNS ? 2 : 1) + 1) * sizeof(int32_t), 64);
    uint8_t *room = (uint8_t *)plan->panels + ROUND_UP(count * sizeof(panel), 64);
    float cost = 0;
    for (size_t i = 0; i < count; i++) {
        panel_source source = source_of(layer, weights, step->in[1].type, i * plan->width, plan->width);
        size_t vectors = RQ_CEIL(source.channels, LANES);
        panel *p = &plan->panels[i];
        *p =
            (panel){.channels = source.channels, .offsets = (int32_t *)room, .weights = (vbytes *)(room + table_bytes)};
        int done = plan->form == FLOATS  ? add_steps(FLOATS, p, &source, plan)
                   : plan->form == PAIRS ? add_steps(PAIRS, p, &source, plan)
                                         : add_steps(QUADS, p, &source, plan);
        float steps = done ? (float)p->steps : 0;
        p->entries = p->steps;
#if HAS_RUNS
        if (done && plan->form == RUNS) {
            steps = arrange_runs(layer, vectors, p->offsets, p->weights, &p->steps, scratch);
            p->entries = 2 * p->steps + 1;
        }
#endif
        if (steps == 0) return 0;
        cost += steps * (float)vectors;
        /* 16-bit inputs and floats start from sums of 0. */
        set_panel_scaling(p, &source,
                          step->in[0].type != RQ_U8 ? layer->input_zero
                          : plan->form == QUADS     ? QUAD_SHIFT
                                                    : 0);
        room = (uint8_t *)p->weights + ROUND_UP(p->steps * vectors * VECTOR_BYTES, 64);
    }
    (void)scratch;
    return cost;
}
