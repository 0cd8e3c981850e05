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

/* Round ties to even, for |x| < 2^22: after adding 1.5 * 2^23, the last bit of a float counts ones. */
RQ_INLINE int32_t rq_nearest(float x) { return (int32_t)(rq_bits(x + 12582912.0f) - 0x4B400000u); }

/* The code for a number of steps. NaN gives the lowest. */
RQ_INLINE int32_t rq_code(float steps, int32_t zero, int32_t low, int32_t high) {
    float least = (float)(low - zero), most = (float)(high - zero);
    steps = steps > least ? steps : least;
    steps = steps < most ? steps : most;
    return rq_nearest(steps) + zero;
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
    return 1 + x * (0.5f + x * (1 / 6.0f + x * (1 / 24.0f + x * (1 / 120.0f + x * (1 / 720.0f + x * (1 / 5040.0f))))));
}

/* A result under 2e-38 is 0, since subnormal numbers are slow. */
RQ_INLINE float rq_expf(float x) {
    float held = x < -87.0f ? -87.0f : x;
    held = held > 89.0f ? 89.0f : held;
    int32_t power = rq_nearest(held * 1.44269504f), half = power >> 1;
    float rest = held - (float)power * 0.693359375f + (float)power * 2.12194440e-4f;
    float y = (1 + rest * rq_exp_series(rest)) * rq_from_bits(((uint32_t)half + 127) << 23);
    return x < -87.0f ? 0 : y * rq_from_bits(((uint32_t)(power - half) + 127) << 23);
}

RQ_INLINE float rq_expm1f(float x) { return rq_magnitude(x) < 0.35f ? x * rq_exp_series(x) : rq_expf(x) - 1; }

RQ_INLINE float rq_tanhf(float x) {
    float fall = rq_expm1f(-2 * rq_magnitude(x));
    return rq_with_sign(rq_magnitude(fall / (fall + 2)), x);
}

/* The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun. It is within 1e-7. */
RQ_INLINE float rq_normal_cdf(float x) {
    float z = rq_magnitude(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    float series =
        t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    float tail = 0.5f * series * rq_expf(-z * z);
    return x < 0 ? tail : 1 - tail;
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
