/* Convolutions and matrix products in plain loops. The tuned kernels give the same bits. */
#include "layer.h"

/* Write the sums of `count` channels, from channel `first` on. */
RQ_STATIC void rq_write_sums(const rq_layer *layer, int type, void *out, const float *sums, size_t first, size_t count,
                             float factor) {
    const float *scales = layer->scales + first;
    if (type == RQ_F32) {
        const float *offsets = layer->offsets + first;
        RQ_VECTORIZE for (size_t i = 0; i < count; i++)((float *)out)[i] =
            rq_fma(sums[i], scales[i] * factor, offsets[i]);
        return;
    }
    const float *negative = layer->negative_scales ? layer->negative_scales + first : scales;
    RQ_SCALAR for (size_t i = 0; i < count; i++) {
        int32_t low = layer->lows ? layer->lows[first + i] : 0, high = layer->highs ? layer->highs[first + i] : 255;
        ((uint8_t *)out)[i] =
            (uint8_t)rq_code(sums[i] * (sums[i] < 0 ? negative[i] : scales[i]), layer->output_zero, low, high);
    }
}

#define RQ_WEIGHT_ZERO(layer, channel) ((layer).weight_zeros ? (layer).weight_zeros[channel] : 0)
#define RQ_BIAS(layer, channel) ((layer).bias ? (layer).bias[channel] : 0)

#define RQ_ADD_PRODUCT(a, b, sum) ((a) * (b) + (sum))

/* `Term` holds a value less its zero point. Floats are summed in the order of the weights. */
#define RQ_CONV(name, hint, add, In, Weight, Term, Sum) \
    RQ_STATIC int rq_##name(const rq_step *step, const rq_context *context, const rq_block *given) { \
        const rq_layer layer = *(const rq_layer *)step->settings; \
        const rq_block block = rq_folded(&layer, given); \
        const float *measured = rq_measured(step, context); \
        const Term zero = measured ? (Term)measured[1] : (Term)layer.input_zero; \
        const Weight *weights = (const Weight *)(const void *)rq_weights_of(step, context, given); \
        rq_rows out = rq_rows_of(&step->out, context, given); \
        rq_walk walk = rq_walk_from(&layer.window, step, context, block.row); \
        size_t depth = layer.inputs / layer.groups, group_outputs = layer.outputs / layer.groups; \
        size_t length = (size_t)(layer.window.y.taps * layer.window.x.taps) * depth; \
        int joined = layer.window.x.dilation == 1 && walk.pitch == depth * sizeof(In); /* taps with no gaps */ \
        for (size_t row = 0; row < block.rows; row++, rq_advance(&walk)) { \
            size_t run = joined ? (size_t)(walk.columns.last - walk.columns.first) * depth : depth; \
            rq_walk runs = walk; \
            if (joined && run) runs.columns.last = runs.columns.first + 1; \
            for (size_t done = 0; done < block.channels; done += RQ_CHUNK) { \
                size_t count = RQ_MIN(RQ_CHUNK, block.channels - done), first = block.channel + done; \
                float sums[RQ_CHUNK]; \
                for (size_t n = first; n < first + count; n++) { \
                    Term weight_zero = (Term)RQ_WEIGHT_ZERO(layer, n); \
                    Sum sum = (Sum)RQ_BIAS(layer, n); \
                    size_t start = layer.groups > 1 ? n / group_outputs * depth : 0; \
                    RQ_EACH_TAP (runs) { \
                        const In *x = (const In *)rq_tap(&runs, ky, kx) + start; \
                        const Weight *w = weights + n * length + (size_t)(ky * layer.window.x.taps + kx) * depth; \
                        hint for (size_t i = 0; i < run; i++) sum = \
                            add((Term)(x[i] - zero), (Term)(w[i] - weight_zero), sum); \
                    } \
                    sums[n - first] = (float)sum; \
                } \
                uint8_t *y = out.at + row * layer.fold * out.pitch + done * out.step; \
                rq_write_sums(&layer, step->out.type, y, sums, first, count, measured ? *measured : 1); \
            } \
        } \
        return RQ_OK; \
    }

RQ_CONV(conv_u8, , RQ_ADD_PRODUCT, uint8_t, int8_t, int16_t, int32_t)
RQ_CONV(conv_u16, RQ_SCALAR, RQ_ADD_PRODUCT, uint16_t, int8_t, int32_t, int64_t)
RQ_CONV(conv_f32_i8, RQ_SCALAR, rq_fma, float, int8_t, float, float)
RQ_CONV(conv_f32, RQ_SCALAR, rq_fma, float, float, float, float)

/* A product of float matrices whose sizes are free. Each image has a right operand of `length` by `inner` values. */
RQ_STATIC int rq_free_product(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_axis axis = *(const rq_axis *)step->settings;
    const float *right = (const float *)(const void *)rq_weights_of(step, context, block);
    for (size_t row = block->row; row < block->row + block->rows; row++) {
        const float *left = (const float *)(void *)rq_start(&step->in[0], context) + row * axis.length;
        float *y = (float *)(void *)rq_start(&step->out, context) + row * axis.inner;
        RQ_VECTORIZE for (size_t i = 0; i < axis.inner; i++) y[i] = 0;
        for (size_t at = 0; at < axis.length; at++)
            RQ_VECTORIZE for (size_t i = 0; i < axis.inner; i++) y[i] =
                rq_fma(left[at], right[at * axis.inner + i], y[i]);
    }
    return RQ_OK;
}

/* Python has proved that int32 holds the sums of 16-bit inputs too. */
#define RQ_DEPTHWISE(name, In, Weight, Sum) \
    RQ_STATIC int rq_##name(const rq_step *step, const rq_context *context, const rq_block *block) { \
        const rq_layer layer = *(const rq_layer *)step->settings; \
        const Weight *weights = (const Weight *)(const void *)rq_weights_of(step, context, block); \
        rq_rows out = rq_rows_of(&step->out, context, block); \
        for (size_t done = 0; done < block->channels; done += RQ_CHUNK) { \
            size_t count = RQ_MIN(RQ_CHUNK, block->channels - done), first = block->channel + done; \
            rq_walk walk = rq_walk_from(&layer.window, step, context, block->row); \
            int8_t zeros[RQ_CHUNK]; \
            RQ_SCALAR for (size_t i = 0; i < count; i++) zeros[i] = (int8_t)RQ_WEIGHT_ZERO(layer, first + i); \
            for (size_t row = 0; row < block->rows; row++, rq_advance(&walk)) { \
                Sum totals[RQ_CHUNK]; \
                float sums[RQ_CHUNK]; \
                RQ_VECTORIZE for (size_t i = 0; i < count; i++) totals[i] = (Sum)RQ_BIAS(layer, first + i); \
                RQ_EACH_TAP (walk) { \
                    const In *x = (const In *)rq_tap(&walk, ky, kx) + first; \
                    const Weight *w = weights + (size_t)(ky * layer.window.x.taps + kx) * layer.outputs + first; \
                    RQ_VECTORIZE for (size_t i = 0; i < count; i++) totals[i] += \
                        (x[i] - (Sum)layer.input_zero) * (Sum)(w[i] - zeros[i]); \
                } \
                RQ_VECTORIZE for (size_t i = 0; i < count; i++) sums[i] = (float)totals[i]; \
                rq_write_sums(&layer, step->out.type, out.at + row * out.pitch + done * out.step, sums, first, count, \
                              1); \
            } \
        } \
        return RQ_OK; \
    }

RQ_DEPTHWISE(depthwise_u8, uint8_t, int8_t, int32_t)
RQ_DEPTHWISE(depthwise_u16, uint16_t, int8_t, int32_t)
RQ_DEPTHWISE(depthwise_f32, float, float, float)
