/* All kernels, for one instruction set. This file is compiled once for each, with RQ_PATH as its name. */
#include "library.h"

#ifdef RQ_TUNED
#include "../tuned/vectors.h"
#else
#define rq_copy_bytes memcpy
#endif

#include "../plain/attention.c"
#include "../plain/blocks.c"
#include "../plain/codes.c"
#include "../plain/dynamic.c"
#include "../plain/floats.c"
#include "../plain/integers.c"
#include "../plain/layers.c"
#include "../plain/moves.c"
#include "../plain/pools.c"
#include "../plain/reductions.c"

#ifdef RQ_TUNED
#include "../tuned/codes.c"
#include "../tuned/depthwise.c"
#include "../tuned/look_up.c"
#include "../tuned/pools.c"
#include "../tuned/softmax.c"
#include "../tuned/transpose.c"

/* These build on the tiles of layers. */
#include "../tuned/attention.c"
#include "../tuned/blocks.c"

#define rq_conv_u8 tuned_conv
#define rq_conv_u16 tuned_conv
#define rq_conv_f32_i8 tuned_conv
#define rq_conv_f32 tuned_conv
#define rq_depthwise_u8 tuned_depthwise
#define rq_max_pool_u8 tuned_max_pool
#define rq_average_pool_u8 tuned_average_pool
#define rq_add_u8 tuned_add_u8
#define rq_multiply_u8 tuned_multiply_u8
#define rq_scale_to_u8 tuned_scale_to_u8
#define rq_divide_to_u8 tuned_divide_to_u8
#define rq_softmax tuned_softmax
#define rq_look_up tuned_look_up
#define rq_copy tuned_copy
#define rq_divide_by_measured tuned_divide_by_measured
#define rq_attend tuned_attend
#define rq_block_product tuned_block_product

static void prepare(const rq_step *step, const rq_context *context) {
    if (step->kernel >= RQ_KERNEL(conv_u8) && step->kernel <= RQ_KERNEL(conv_f32)) prepare_conv(step, context);
    if (step->kernel == RQ_KERNEL(depthwise_u8)) prepare_depthwise(step, context);
    if (step->kernel == RQ_KERNEL(block_product)) prepare_blocks(step, context);
}
#else
static void prepare(const rq_step *step, const rq_context *context) { (void)step, (void)context; }
#endif

#define RQ_ENTRY(name) [RQ_KERNEL(name)] = rq_##name,
static rq_step_kernel *const step_kernels[RQ_STEP_KERNEL_COUNT] = {RQ_STEP_KERNELS(RQ_ENTRY)};
static rq_stage_kernel *const stage_kernels[RQ_STAGE_KERNEL_COUNT] = {RQ_STAGE_KERNELS(RQ_ENTRY)};
#define rq_step_kernel_of(name) step_kernels[name]
#define rq_stage_kernel_of(name) stage_kernels[name]

#include "../plain/run.c"

const rq_path RQ_PATH = {prepare, rq_run_parts};
