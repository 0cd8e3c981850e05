/* Stages on indices and masks, and changes of type. Integers are widened to 64 bits first, and wrap round. */
#include "stages.h"

RQ_INLINE int64_t rq_floor_mod(int64_t a, int64_t b) {
    int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

RQ_RARE_BINARY(add_i64, uint64_t, uint64_t, a + b)
RQ_RARE_BINARY(subtract_i64, uint64_t, uint64_t, a - b)
RQ_RARE_BINARY(multiply_i64, uint64_t, uint64_t, (a * b))
RQ_RARE_BINARY(divide_i64, int64_t, int64_t, b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b)
RQ_RARE_BINARY(modulo_i64, int64_t, int64_t, rq_floor_mod(a, b))
RQ_RARE_BINARY(maximum_i64, int64_t, int64_t, RQ_MAX(a, b))
RQ_RARE_BINARY(minimum_i64, int64_t, int64_t, RQ_MIN(a, b))
RQ_RARE_BINARY(equal_i64, int64_t, uint8_t, a == b)
RQ_RARE_BINARY(less_i64, int64_t, uint8_t, a < b)
RQ_RARE_BINARY(less_or_equal_i64, int64_t, uint8_t, a <= b)
RQ_RARE_BINARY(both, uint8_t, uint8_t, a &&b)
RQ_RARE_BINARY(either, uint8_t, uint8_t, a || b)
RQ_UNARY(negate, RQ_SCALAR, uint8_t, uint8_t, !a)

/* The first operand picks the second or the third, of any type. */
RQ_STAGE(select, uint8_t, RQ_EACH(RQ_SCALAR, {
             const rq_rows *picked = &span.in[RQ_ROW(uint8_t, span.in[0], row)[i * span.in[0].step] ? 1 : 2];
             rq_copy_bytes(y + i * span.out.step, RQ_ROW(uint8_t, *picked, row) + i * picked->step, span.out.step);
         }))

RQ_STATIC float rq_from_half(uint16_t half) {
    uint32_t size = half & 0x7FFFu;
    float x = size >= 0x7C00u ? rq_from_bits(size << 13 | 0x7F800000u)
              : size < 0x400u ? (float)size * 0x1p-24f
                              : rq_from_bits((size << 13) + (112u << 23));
    return half >> 15 ? -x : x;
}

RQ_STATIC uint16_t rq_to_half(float x) {
    float size = rq_magnitude(x);
    uint32_t bits = rq_bits(size) - (112u << 23);
    uint32_t half = x != x            ? 0x7E00u
                    : size >= 65520   ? 0x7C00u
                    : size < 0x1p-14f ? (uint32_t)rq_nearest(size * 0x1p24f)
                                      : (bits + 0xFFFu + (bits >> 13 & 1)) >> 13;
    return (uint16_t)(half | (rq_bits(x) >> 16 & 0x8000u));
}

RQ_INLINE int64_t rq_load_integer(const void *from, int type) {
    switch (type) {
    case RQ_BOOL: return *(const uint8_t *)from != 0;
    case RQ_U8: return *(const uint8_t *)from;
    case RQ_I8: return *(const int8_t *)from;
    case RQ_U16: return *(const uint16_t *)from;
    case RQ_I16: return *(const int16_t *)from;
    case RQ_U32: return *(const uint32_t *)from;
    case RQ_I32: return *(const int32_t *)from;
    default: return *(const int64_t *)from;
    }
}

RQ_INLINE double rq_load_real(const void *from, int type) {
    switch (type) {
    case RQ_F16: return rq_from_half(*(const uint16_t *)from);
    case RQ_F32: return *(const float *)from;
    case RQ_F64: return *(const double *)from;
    case RQ_U64: return (double)*(const uint64_t *)from;
    default: return (double)rq_load_integer(from, type);
    }
}

/* Toward zero. C leaves the result undefined beyond the type's range. */
RQ_INLINE uint64_t rq_truncated(double x) {
    if (x >= 0x1p63 && x < 0x1p64) return (uint64_t)x;
    return x > -0x1p63 && x < 0x1p63 ? (uint64_t)(int64_t)x : (uint64_t)1 << 63;
}

RQ_STATIC void rq_cast_one(void *to, int type, const void *from, int source) {
    if (type >= RQ_F16 || type == RQ_BOOL) {
        double x = rq_load_real(from, source);
        switch (type) {
        case RQ_BOOL: *(uint8_t *)to = x != 0; return;
        case RQ_F16: *(uint16_t *)to = rq_to_half((float)x); return;
        case RQ_F32: *(float *)to = (float)x; return;
        default: *(double *)to = x; return;
        }
    }
    uint64_t x = source >= RQ_F16 ? rq_truncated(rq_load_real(from, source)) : (uint64_t)rq_load_integer(from, source);
    if (type <= RQ_I8) *(uint8_t *)to = (uint8_t)x;
    else if (type <= RQ_I16) *(uint16_t *)to = (uint16_t)x;
    else if (type <= RQ_I32) *(uint32_t *)to = (uint32_t)x;
    else *(uint64_t *)to = x;
}

RQ_STAGE(cast, uint8_t,
         RQ_EACH(RQ_SCALAR, rq_cast_one(y + i * span.out.step, s.out.type,
                                        RQ_ROW(uint8_t, span.in[0], row) + i * span.in[0].step, s.in[0].type);))
