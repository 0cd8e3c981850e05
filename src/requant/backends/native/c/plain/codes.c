/* Stages that read or write quantized values. */
#include "stages.h"

#define RQ_ROUNDED(steps) rq_code(steps, s.zero, s.low, s.high)
#define RQ_CENTERED(code, operand) ((int32_t)(code) - s.zeros[operand])

/* ONNX divides by the scale. Multiplying is faster, where it is exact or the input is a rounded sum anyway. */
RQ_UNARY(divide_to_u8, RQ_VECTORIZE, float, uint8_t, RQ_ROUNDED(a / s.factors[0]))
RQ_UNARY(divide_to_u16, RQ_VECTORIZE, float, uint16_t, RQ_ROUNDED(a / s.factors[0]))
RQ_UNARY(scale_to_u8, RQ_VECTORIZE, float, uint8_t, RQ_ROUNDED(a *s.factors[0]))
RQ_UNARY(scale_to_u16, RQ_VECTORIZE, float, uint16_t, RQ_ROUNDED(a *s.factors[0]))

RQ_UNARY(dequantize_u8, RQ_VECTORIZE, uint8_t, float, (float)RQ_CENTERED(a, 0) * s.factors[0])
RQ_UNARY(dequantize_u16, RQ_VECTORIZE, uint16_t, float, (float)RQ_CENTERED(a, 0) * s.factors[0])
RQ_UNARY(dequantize_i8, RQ_SCALAR, int8_t, float, (float)RQ_CENTERED(a, 0) * s.factors[0])
RQ_UNARY(dequantize_i16, RQ_SCALAR, int16_t, float, (float)RQ_CENTERED(a, 0) * s.factors[0])

RQ_BINARY(add_u8, uint8_t, uint8_t,
          RQ_ROUNDED((float)RQ_CENTERED(a, 0) * s.factors[0] + (float)RQ_CENTERED(b, 1) * s.factors[1]))
RQ_BINARY(multiply_u8, uint8_t, uint8_t, RQ_ROUNDED((float)RQ_CENTERED(a, 0) * (float)RQ_CENTERED(b, 1) * s.factors[0]))
RQ_BINARY(maximum_u8, uint8_t, uint8_t, RQ_MAX(a, b))
RQ_BINARY(minimum_u8, uint8_t, uint8_t, RQ_MIN(a, b))
RQ_BINARY(maximum_u16, uint16_t, uint16_t, RQ_MAX(a, b))
RQ_BINARY(minimum_u16, uint16_t, uint16_t, RQ_MIN(a, b))

/* A table of 256 bytes that only adds `zero` and clamps. */
RQ_UNARY(clamp_u8, RQ_VECTORIZE, uint8_t, uint8_t, RQ_MIN(RQ_MAX(a, (uint8_t)s.low), (uint8_t)s.high) + s.zero)
/* The second operand is the table. */
RQ_UNARY(look_up, RQ_SCALAR, uint8_t, uint8_t, span.in[1].at[a])
