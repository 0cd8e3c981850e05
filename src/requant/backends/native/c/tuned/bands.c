/* The input that a block of output rows reads, with its padding, in the form that tiles take. Both the reads and the
 * writes run over by up to a vector. The workspace has room for that, and later writes cover earlier ones. */
#include "panels.c"

enum { AS_IT_IS, SHIFT_BYTES, WIDEN_BYTES, SHIFT_SHORTS };

typedef struct {
    int conversion;
    size_t in_size, out_size; /* of a value */
    vbytes padding;
} band_form;

static band_form band_form_of(const rq_step *step, int form, int32_t zero) {
    if (form == FLOATS) return (band_form){AS_IT_IS, 4, 4, {0}};
    if (step->in[0].type == RQ_U16)
        return (band_form){SHIFT_SHORTS, 2, 2, (vbytes)((vshorts){0} + (int16_t)(zero - 32768))};
    if (form == PAIRS) return (band_form){WIDEN_BYTES, 1, 2, (vbytes)((vshorts){0} + (int16_t)zero)};
    int shift = form == QUADS ? QUAD_SHIFT : 0;
    return (band_form){shift ? SHIFT_BYTES : AS_IT_IS, 1, 1, (vbytes){0} + (uint8_t)(zero - shift)};
}

RQ_INLINE uint8_t *put_padding(const band_form *form, uint8_t *to, size_t values) {
    RQ_SCALAR for (size_t i = 0; i < values * form->out_size; i += VECTOR_BYTES) store(to + i, form->padding);
    return to + values * form->out_size;
}

RQ_INLINE uint8_t *put_values(const band_form *form, uint8_t *to, const uint8_t *from, size_t values) {
    size_t bytes = values * form->out_size;
    if (form->conversion == WIDEN_BYTES) {
        RQ_SCALAR for (size_t i = 0; i < bytes; i += VECTOR_BYTES) store(to + i, (vbytes)load_widened(from + i / 2));
    } else {
        uint32_t flips = form->conversion == SHIFT_BYTES    ? 0x80808080u
                         : form->conversion == SHIFT_SHORTS ? 0x80008000u
                                                            : 0;
        RQ_SCALAR for (size_t i = 0; i < bytes; i += VECTOR_BYTES)
            store(to + i, (vbytes)((vsums)load(from + i) ^ flips));
    }
    return to + bytes;
}

/* The pixels that so many outputs read, along one axis. */
RQ_INLINE size_t reach_of(const rq_slide *slide, size_t outputs) {
    return (outputs - 1) * (size_t)slide->stride + (size_t)((slide->taps - 1) * slide->dilation) + 1;
}

/* Copy `rows` by `columns` pixels, from row `top` of the image and the left end of its padding. */
static void copy_band(const rq_step *step, const band_form *given, uint8_t *to, const uint8_t *image, ptrdiff_t top,
                      size_t rows, size_t columns) {
    const rq_layer *layer = step->settings;
    const band_form form = *given;
    const size_t channels = layer->inputs, pitch = step->in[0].pitch, width = (size_t)layer->window.x.size;
    const size_t left = RQ_MIN((size_t)layer->window.x.pad, columns), inside = RQ_MIN(width, columns - left);
    const int dense = pitch == channels * form.in_size;
    for (ptrdiff_t y = top, end = top + (ptrdiff_t)rows; y < end; y++) {
        if (y < 0 || y >= layer->window.y.size) {
            to = put_padding(&form, to, columns * channels);
            continue;
        }
        const uint8_t *from = image + (size_t)y * width * pitch;
        if (dense && left == 0 && width == columns) {
            ptrdiff_t joined = RQ_MIN(end, layer->window.y.size) - y;
            to = put_values(&form, to, from, (size_t)joined * width * channels);
            y += joined - 1;
            continue;
        }
        to = put_padding(&form, to, left * channels);
        if (dense) to = put_values(&form, to, from, inside * channels);
        else
            for (size_t x = 0; x < inside; x++) to = put_values(&form, to, from + x * pitch, channels);
        to = put_padding(&form, to, (columns - left - inside) * channels);
    }
}

/* A block of whole output rows. */
typedef struct {
    const uint8_t *image;
    size_t row, rows;
} band;

RQ_INLINE band band_of(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_window *window = &((const rq_layer *)step->settings)->window;
    size_t width = (size_t)window->x.count, pixels = (size_t)window->y.count * width;
    size_t image_bytes = (size_t)(window->y.size * window->x.size) * step->in[0].pitch;
    return (band){rq_start(&step->in[0], context) + block->row / pixels * image_bytes, block->row % pixels / width,
                  block->rows / width};
}

/* starts[i] = first + i * stride, written in whole vectors. */
RQ_INLINE void count_up(uint32_t *starts, size_t count, size_t first, size_t stride) {
    vsums values;
    UNROLL for (uint32_t i = 0; i < LANES; i++) values[i] = i;
    values = values * (uint32_t)stride + (uint32_t)first;
    RQ_SCALAR for (size_t i = 0; i < count; i += LANES, values += (uint32_t)stride * LANES)
        store(starts + i, (vbytes)values);
}

RQ_INLINE int writes_of(const rq_step *step) {
    const rq_layer *layer = step->settings;
    return step->out.type == RQ_F32 ? WRITE_FLOATS : layer->negative_scales ? WRITE_LEAKY_CODES : WRITE_CODES;
}
