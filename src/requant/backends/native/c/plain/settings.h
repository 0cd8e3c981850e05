/* The settings that a step has for its kernel. */
#ifndef RQ_SETTINGS_H
#define RQ_SETTINGS_H

#include "step.h"

/* Along the height, or along the width. */
typedef struct {
    ptrdiff_t size, count, taps, stride, dilation, pad;
} rq_slide;

typedef struct {
    rq_slide y, x;
} rq_window;

/* A convolution or a matrix product. A third operand holds the scale and the zero point of an input that was rounded on
 * its own range. */
typedef struct {
    rq_window window;
    size_t inputs, outputs, groups;
    size_t fold; /* So many neighbouring pixels of the step's output are one pixel here, to fill a vector. */
    int32_t input_zero, output_zero;
    /* For each output channel. A null pointer stands for zeros, or for no clamp. */
    const int8_t *weight_zeros;
    const int32_t *bias;
    const float *scales;
    const float *negative_scales; /* for the sums under 0, after a leaky Relu; if null, `scales` */
    const float *offsets;         /* added to a float output */
    const uint8_t *lows, *highs;  /* of a uint8 output */
    /* For the tuned kernels. */
    size_t packed;     /* where its packed weights lie */
    size_t most_steps; /* that a panel has room for */
    size_t highest_input;
    int padded;     /* whether it has padding at any size of the image */
    int free_width; /* whether the width changes between runs */
    int winograd;   /* whether that gives exact sums, and has room */
} rq_layer;

typedef struct {
    rq_window window;
    int32_t zero; /* An average reads codes or floats, and writes floats. */
    float scale;
} rq_pool;

#define RQ_MOST_AXES 8

/* Transposes, slices, broadcasts and concatenations are all copies with strides. A block's rows are the first axis. */
typedef struct {
    size_t rank;  /* at least 2 */
    size_t bytes; /* of each element, which may be a run of several values */
    size_t sizes[RQ_MOST_AXES];
    ptrdiff_t from[RQ_MOST_AXES], to[RQ_MOST_AXES];
} rq_strides;

/* Each image has `length` runs of `bytes` bytes, and each row of the step picks one. */
typedef struct {
    size_t length, bytes;
    const float *shares; /* for a blend, how far each row lies toward the next run */
} rq_picks;

/* The input is rows of `length` by `inner` values. */
typedef struct {
    size_t length, inner;
    size_t count; /* what a TopK keeps, or the rows that segments fill */
    int exclusive, reverse;
} rq_axis;

/* Sizes as data. */
typedef struct {
    size_t length;
    int64_t values[RQ_MOST_AXES];
} rq_numbers;

/* Weights of 4 bits. Each output channel has `count` blocks of `size`, and each byte has its low half first. */
typedef struct {
    size_t size, count;
    const uint8_t *codes;
    const float *scales;
    const uint8_t *zeros; /* if null, all are 8 */
    size_t packed;
} rq_blocks;

/* The bytes between neighbours in an operand of attention. Only a mask has keys along its rows. */
typedef struct {
    size_t batch, head, row, key;
} rq_heads;

enum { RQ_SCALE, RQ_ROUND, RQ_ADD_MASK, RQ_FILL };

/* Something that the model does to its scores. RQ_ROUND multiplies by `factor`, rounds, and multiplies by `value`.
 * RQ_FILL writes `value` wherever a mask of booleans differs from `kept`. */
typedef struct {
    int kind, mask, kept;
    float factor, value, low, high;
} rq_score_step;

/* The operands are queries, keys and values: floats or codes. */
typedef struct {
    size_t heads, group; /* of keys, and how many of queries share each */
    size_t queries, keys, depth, value_depth;
    rq_heads strides[6]; /* of the three operands, the output and the masks */
    int32_t zeros[3];
    float scale; /* from a product of a query and a key to a score */
    size_t mask_count, step_count;
    rq_operand masks[2];
    rq_score_step steps[6];
    int zero_if_all_masked;
    float weight_factor, most_weight, value_scale; /* Where weights are rounded: 1 / step, and the real value of 1. */
} rq_attention;

#endif
