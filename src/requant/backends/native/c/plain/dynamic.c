/* Quantization on a range that is measured at run time, as DynamicQuantizeLinear does it. */
#include "settings.h"
#include "stages.h"

/* Each row of the step is a run of floats, of which it writes the least and the largest. The range always holds 0. */
RQ_STATIC int rq_ranges(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_axis axis = *(const rq_axis *)step->settings;
    for (size_t row = block->row; row < block->row + block->rows; row++) {
        const float *x = (const float *)(void *)rq_start(&step->in[0], context) + row * axis.length;
        const size_t count = RQ_MIN(axis.length, axis.count - row * axis.length);
        float *y = (float *)(void *)rq_start(&step->out, context) + 2 * row;
        /* Positive floats are ordered as their bits are, and negative ones the other way round. */
        int32_t high = 0;
        uint32_t low = 0x80000000u;
        RQ_VECTORIZE for (size_t i = 0; i < count; i++) {
            uint32_t bits = x[i] == x[i] ? rq_bits(x[i]) : 0;
            high = RQ_MAX(high, (int32_t)bits);
            low = RQ_MAX(low, bits);
        }
        y[0] = rq_from_bits(low), y[1] = rq_from_bits((uint32_t)high);
    }
    return RQ_OK;
}

/* From such ranges to a scale and a zero point. */
RQ_STATIC int rq_measure(const rq_step *step, const rq_context *context, const rq_block *block) {
    float *y = (float *)(void *)rq_start(&step->out, context);
    int status = rq_ranges(step, context, block);
    float scale = y[0] == y[1] ? 1 : (y[1] - y[0]) / 255;
    y[1] = (float)rq_code(-y[0] / scale, 0, 0, 255);
    y[0] = scale;
    return status;
}

/* The second operand is the scale and the zero point. */
RQ_STAGE(divide_by_measured, uint8_t, const float *x = RQ_ROW(const float, span.in[0], row);
         const float scale = RQ_ROW(const float, span.in[1], 0)[0];
         const int32_t zero = (int32_t)RQ_ROW(const float, span.in[1], 0)[1];
         RQ_EACH(RQ_VECTORIZE, y[i] = (uint8_t)rq_code(x[i] / scale, zero, 0, 255);))
