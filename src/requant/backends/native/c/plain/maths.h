/* Elementary functions. A library links to no libm, and these give the same bits on every system. */
#ifndef RQ_MATHS_H
#define RQ_MATHS_H

#include "step.h"

#define RQ_INFINITY rq_from_bits(0x7F800000u)
#define RQ_NAN rq_from_bits(0x7FC00000u)
#define RQ_PI 3.14159265358979323846
#define RQ_LN2 0.69314718055994530942

RQ_INLINE uint32_t rq_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

RQ_INLINE float rq_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

RQ_INLINE float rq_magnitude(float x) { return rq_from_bits(rq_bits(x) & 0x7FFFFFFFu); }

RQ_INLINE float rq_with_sign(float magnitude, float sign) {
    return rq_from_bits(rq_bits(magnitude) | (rq_bits(sign) & 0x80000000u));
}

/* a * b + c. A library rounds it once, on every path. Firmware would take too long to imitate that. */
RQ_INLINE float rq_fma(float a, float b, float c) {
#if !defined(RQ_LIBRARY)
    return a * b + c;
#elif defined(__FMA__) || defined(__aarch64__)
    return __builtin_fmaf(a, b, c);
#else
    /* The product is exact in a double. An inexact sum gets an odd last bit, so that it can be rounded again. */
    double product = (double)a * b, sum = product + c, part = sum - product;
    double error = (product - (sum - part)) + (c - part);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if (error < 0 || error > 0) bits = (bits - ((error < 0) != (sum < 0))) | 1;
    memcpy(&sum, &bits, sizeof sum);
    return (float)sum;
#endif
}

/* Round ties to even, for |x| < 2^22: after adding 1.5 * 2^23, the last bit of a float counts ones. */
RQ_INLINE int32_t rq_nearest(float x) { return (int32_t)(rq_bits(x + 12582912.0f) - 0x4B400000u); }

/* The code for a number of steps. NaN gives the lowest. */
RQ_INLINE int32_t rq_code(float steps, int32_t zero, int32_t low, int32_t high) {
    float least = (float)(low - zero), most = (float)(high - zero);
    steps = steps > least ? steps : least;
    steps = steps < most ? steps : most;
    return rq_nearest(steps) + zero;
}

/* The nearest whole number between two others. NaN gives the lowest. */
RQ_INLINE float rq_whole(float x, float low, float high) {
    x = x > low ? x : low;
    return rq_from_bits(rq_bits((x < high ? x : high) + 12582912.0f)) - 12582912.0f;
}

RQ_INLINE float rq_roundf(float x) {
    float size = rq_magnitude(x);
    return size < 8388608.0f ? rq_with_sign((float)(int32_t)(rq_bits(size + 8388608.0f) - 0x4B000000u), x) : x;
}

RQ_INLINE float rq_floorf(float x) {
    float whole = rq_roundf(x);
    return whole > x ? whole - 1 : whole;
}

/* (e^x - 1) / x, for |x| < 0.35. */
RQ_INLINE float rq_exp_series(float x) {
    float tail = rq_fma(rq_fma(rq_fma(1 / 5040.0f, x, 1 / 720.0f), x, 1 / 120.0f), x, 1 / 24.0f);
    return rq_fma(rq_fma(rq_fma(tail, x, 1 / 6.0f), x, 0.5f), x, 1);
}

/* A result under 2e-38 is 0, since subnormal numbers are slow. */
RQ_INLINE float rq_expf(float x) {
    float held = x < -87.0f ? -87.0f : x;
    held = held > 89.0f ? 89.0f : held;
    int32_t power = rq_nearest(held * 1.44269504f), half = power >> 1;
    float rest = rq_fma((float)power, 2.12194440e-4f, rq_fma((float)power, -0.693359375f, held));
    float y = rq_fma(rest, rq_exp_series(rest), 1) * rq_from_bits(((uint32_t)half + 127) << 23);
    return x < -87.0f ? 0 : y * rq_from_bits(((uint32_t)(power - half) + 127) << 23);
}

/* 2^x for x from -126 to 0, within 2e-7 of itself. */
RQ_INLINE float rq_exp2f(float x) {
    float shifted = x + 12582912.0f, rest = x - (rq_from_bits(rq_bits(shifted)) - 12582912.0f);
    float tail = rq_fma(rq_fma(1.3264739e-03f, rest, 9.671517e-03f), rest, 5.5507336e-02f);
    return rq_fma(rq_fma(rq_fma(tail, rest, 2.4022242e-01f), rest, 6.93147e-01f), rest, 1) *
           rq_from_bits((rq_bits(shifted) + 127) << 23);
}

/* e^x for x up to 0. Under 1e-26 it is 0, so that no product with it is a slow subnormal number. */
RQ_INLINE float rq_falling_exp(float x) { return x < -60 ? 0 : rq_exp2f(x * 1.44269504f); }

RQ_INLINE float rq_expm1f(float x) { return rq_magnitude(x) < 0.35f ? x * rq_exp_series(x) : rq_expf(x) - 1; }

RQ_INLINE float rq_tanhf(float x) {
    float fall = rq_expm1f(-2 * rq_magnitude(x));
    return rq_with_sign(rq_magnitude(fall / (fall + 2)), x);
}

/* x times the normal distribution function, within 3e-7. The polynomial is the logarithm of that function's tail. */
RQ_INLINE float rq_geluf(float x) {
    float z = rq_magnitude(x) < 6 ? rq_magnitude(x) : 6;
    float upper = rq_fma(rq_fma(rq_fma(2.3861436e-05f, z, -6.8933977e-04f), z, 7.823499e-03f), z, -5.3027656e-02f);
    float tail = rq_exp2f(rq_fma(rq_fma(rq_fma(upper, z, -4.5904154e-01f), z, -1.1511219e+00f), z, -1));
    return rq_fma(-z, tail, x < 0 ? 0 : x);
}

/* The rarer functions sum a series in double precision. */

RQ_STATIC double rq_logarithm(float x) {
    if (!(x > 0) || x == RQ_INFINITY) return x == 0 ? -RQ_INFINITY : x < 0 ? RQ_NAN : x;
    int shift = x < 1e-30f ? 24 : 0;
    uint32_t bits = rq_bits(shift ? x * 16777216.0f : x);
    int32_t power = ((int32_t)bits - 0x3F3504F3) >> 23; /* leaves a factor between the roots of 1/2 and 2 */
    double factor = rq_from_bits(bits - ((uint32_t)power << 23)), z = (factor - 1) / (factor + 1), sum = 0;
    RQ_SCALAR for (int n = 19; n > 0; n -= 2) sum = sum * z * z + 2.0 / n;
    return (power - shift) * RQ_LN2 + z * sum;
}

RQ_STATIC float rq_powf(float x, float y) {
    int whole = rq_roundf(y) == y, odd = whole && rq_roundf(y / 2) != y / 2;
    if (y == 0 || x == 1) return 1;
    if (x != x || y != y || (x < 0 && x != -RQ_INFINITY && !whole)) return RQ_NAN;
    double exponent = x == -1 ? 0 : y * rq_logarithm(rq_magnitude(x)), result = 1;
    exponent = RQ_MAX(RQ_MIN(exponent, 128), -128) / 256;
    RQ_SCALAR for (int n = 14; n > 0; n--) result = 1 + result * exponent / n;
    RQ_SCALAR for (int n = 0; n < 8; n++) result *= result;
    float size = result >= 0x1.ffffffp127 ? RQ_INFINITY : (float)result;
    return odd ? rq_with_sign(size, x) : size;
}

/* x less a whole multiple of y, for finite x >= 0 and y > 0. Every subtraction is exact. */
RQ_STATIC double rq_remainder(double x, double y) {
    double multiple = y;
    while (multiple * 2 <= x) multiple *= 2;
    for (; multiple >= y; multiple /= 2) x -= x >= multiple ? multiple : 0;
    return x;
}

/* The result has the sign of y. */
RQ_STATIC float rq_floor_modf(float x, float y) {
    if (!(rq_magnitude(x) < RQ_INFINITY) || y == 0 || y != y) return RQ_NAN;
    float rest =
        rq_magnitude(x) < rq_magnitude(y) ? x : rq_with_sign((float)rq_remainder(rq_magnitude(x), rq_magnitude(y)), x);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

RQ_STATIC float rq_wave(float x, int cosine) {
    if (!(rq_magnitude(x) < RQ_INFINITY)) return RQ_NAN;
    double angle = rq_remainder(rq_magnitude(x), 2 * RQ_PI), sum = 1;
    if (angle > RQ_PI) angle -= 2 * RQ_PI;
    RQ_SCALAR for (int n = 27 - cosine; n > 1; n -= 2) sum = 1 - sum * angle * angle / (n * (n - 1));
    return (float)(cosine ? sum : x < 0 ? -angle * sum : angle * sum);
}

RQ_STATIC float rq_atan2f(float y, float x) {
    float rise = rq_magnitude(y), run = rq_magnitude(x);
    if (x != x || y != y) return RQ_NAN;
    double z = rise == run ? rise != 0 : (double)RQ_MIN(rise, run) / RQ_MAX(rise, run), sum = 0;
    double angle = z > 0.42 ? RQ_PI / 4 : 0;
    if (z > 0.42) z = (z - 1) / (z + 1);
    RQ_SCALAR for (int n = 27; n > 0; n -= 2) sum = 1.0 / n - sum * z * z;
    angle += z * sum;
    if (rise > run) angle = RQ_PI / 2 - angle;
    return rq_with_sign((float)(rq_bits(x) >> 31 ? RQ_PI - angle : angle), y);
}

#endif
