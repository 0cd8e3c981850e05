/* A convolution or a matrix product. Its operands are the input and the weights: int8 or float, as OHWI, or as HWO if
 * it is depthwise. The weights' pitch is the distance between those of two images, where each has its own.
 * Python has proved that the sums of 8-bit inputs, bias included, fit in int32. */
#ifndef RQ_LAYER_H
#define RQ_LAYER_H

#include "windows.h"

RQ_INLINE rq_block rq_folded(const rq_layer *layer, const rq_block *block) {
    rq_block folded = *block;
    if (layer->fold > 1) {
        folded.row /= layer->fold;
        folded.rows /= layer->fold;
        folded.channels *= layer->fold;
    }
    return folded;
}

/* The scale and the zero point of an input that was rounded on its own range. Null for any other. */
RQ_INLINE const float *rq_measured(const rq_step *step, const rq_context *context) {
    return (const float *)(void *)rq_start(&step->in[2], context);
}

RQ_INLINE const uint8_t *rq_weights_of(const rq_step *step, const rq_context *context, const rq_block *block) {
    return rq_start(&step->in[1], context) + block->row / step->rows * step->in[1].pitch;
}

#endif
