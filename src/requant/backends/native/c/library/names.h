/* What the plain kernels need in a library: a number for each kernel, and hints for the compiler. */
#ifndef RQ_NAMES_H
#define RQ_NAMES_H

/* clang-format off */
#define RQ_STEP_KERNELS(X) \
    X(conv_u8) X(conv_u16) X(conv_f32_i8) X(conv_f32) X(depthwise_u8) X(depthwise_u16) X(depthwise_f32) \
    X(max_pool_u8) X(max_pool_u16) X(max_pool) X(average_pool_u8) X(average_pool_u16) X(average_pool) \
    X(copy) X(gather) X(blend) X(write_numbers) X(ranges) X(measure) X(round_blocks) X(block_product) X(attend) \
    X(free_product) \
    X(sum) X(product) X(largest) X(least) X(sum_i64) X(product_i64) X(largest_i64) X(least_i64) \
    X(segment_sum) X(segment_product) X(segment_largest) X(segment_least) \
    X(segment_sum_i64) X(segment_product_i64) X(segment_largest_i64) X(segment_least_i64) \
    X(running_sum) X(running_sum_i64) X(best_index) X(best_index_i64) X(best_indices) X(best_indices_i64)

#define RQ_STAGE_KERNELS(X) \
    X(divide_to_u8) X(divide_to_u16) X(scale_to_u8) X(scale_to_u16) \
    X(divide_by_measured) X(layer_norm) X(rms_norm) \
    X(dequantize_u8) X(dequantize_u16) X(dequantize_i8) X(dequantize_i16) \
    X(add_u8) X(multiply_u8) X(maximum_u8) X(minimum_u8) X(maximum_u16) X(minimum_u16) X(clamp_u8) X(look_up) \
    X(add) X(subtract) X(multiply) X(divide) X(maximum) X(minimum) X(prelu) X(power) X(modulo) X(arctangent) \
    X(equal) X(less) X(less_or_equal) X(absolute) X(square_root) X(exponential) X(sigmoid) X(hyperbolic_tangent) \
    X(gelu) X(elu) X(round) X(floor) X(ceiling) X(sign) X(natural_log) X(sine) X(cosine) X(softmax) \
    X(add_i64) X(subtract_i64) X(multiply_i64) X(divide_i64) X(modulo_i64) X(maximum_i64) X(minimum_i64) \
    X(equal_i64) X(less_i64) X(less_or_equal_i64) X(both) X(either) X(negate) X(select) X(cast)
/* clang-format on */

#define RQ_NUMBER(name) RQ_NUMBER_##name,
enum { RQ_NO_KERNEL, RQ_STEP_KERNELS(RQ_NUMBER) RQ_STEP_KERNEL_COUNT };
enum { RQ_STAGE_KERNELS(RQ_NUMBER) RQ_STAGE_KERNEL_COUNT };
#define RQ_KERNEL(name) RQ_NUMBER_##name

#define RQ_VECTORIZE _Pragma("clang loop vectorize(assume_safety) interleave_count(1) unroll(disable)")
#define RQ_SHORT_VECTORS \
    _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(1) unroll(disable)")
#define RQ_SCALAR _Pragma("clang loop vectorize(disable) interleave(disable) unroll(disable)")
#define RQ_UNROLL _Pragma("clang loop unroll(full)")

#endif
