/* From sums to outputs, for up to four vectors of channels. It computes what `rq_write_sums` does. */
#ifndef RQ_SCALING_H
#define RQ_SCALING_H

#include "../plain/layer.h"
#include "vectors.h"

typedef struct {
    vsums bias[4]; /* It also makes up for the input's zero point. */
    vfloats scales[4];
    vfloats others[4]; /* the negative scales, or the offsets of a float output */
    vbytes low, high;  /* If the channels fill one or two vectors, several pixels are packed together. */
    vshorts zero;
} scaling;

/* Set one of the 4 * LANES places. The bias counts on inputs that are stored less `shift`. */
static void set_scaling(scaling *s, size_t place, const rq_layer *layer, size_t channel, int32_t weight_sum,
                        int32_t shift) {
    const float *others = layer->offsets ? layer->offsets : layer->negative_scales;
    uint32_t bias = layer->bias ? (uint32_t)layer->bias[channel] : 0;
    ((uint32_t *)s->bias)[place] = bias - (uint32_t)(layer->input_zero - shift) * (uint32_t)weight_sum;
    ((float *)s->scales)[place] = layer->scales[channel];
    ((float *)s->others)[place] = others ? others[channel] : 0;
    ((uint8_t *)&s->low)[place] = layer->lows ? layer->lows[channel] : 0;
    ((uint8_t *)&s->high)[place] = layer->highs ? layer->highs[channel] : 255;
    s->zero = (vshorts){0} + (int16_t)layer->output_zero;
}

RQ_INLINE vfloats scaled(const scaling *s, int vector, vsums sums, int leaky) {
    return as_floats(sums) * (leaky ? pick_by_sign(sums, s->others[vector], s->scales[vector]) : s->scales[vector]);
}

/* Python has proved that the scaled sums fit in int32. */
RQ_INLINE vbytes codes_of(const scaling *s, vfloats a, vfloats b, vfloats c, vfloats d) {
    return __builtin_elementwise_min(__builtin_elementwise_max(pack_codes(a, b, c, d, s->zero), s->low), s->high);
}

RQ_INLINE vfloats real_values(const scaling *s, size_t vector, vsums sums, int are_floats) {
    return __builtin_elementwise_fma(are_floats ? (vfloats)sums : as_floats(sums), s->scales[vector],
                                     s->others[vector]);
}

/* Write `channels` floats from the sums of one pixel. */
RQ_INLINE void write_floats(const scaling *s, uint8_t *out, const vsums *sums, size_t channels, int are_floats) {
    RQ_SCALAR for (size_t v = 0; v * LANES < channels; v++) {
        vfloats y = real_values(s, v, sums[v], are_floats);
        if ((v + 1) * LANES <= channels) {
            store(out + v * VECTOR_BYTES, (vbytes)y);
        } else {
            vfloats held = y;
            copy_short(out + v * VECTOR_BYTES, (const uint8_t *)&held, channels % LANES * sizeof(float));
        }
    }
}

#endif
