/* The arithmetic of sizes that are known only at run time. program/sizes.py defines each function. */
#ifndef RQ_SIZES_H
#define RQ_SIZES_H

#include "../plain/step.h"

/* A product stops here, so that no sum of a few overflows. A run that needs this many bytes is refused. */
#define RQ_VAST ((int64_t)1 << 48)

RQ_STATIC int64_t rq_larger(int64_t a, int64_t b) { return RQ_MAX(a, b); }

RQ_STATIC int64_t rq_smaller(int64_t a, int64_t b) { return RQ_MIN(a, b); }

RQ_STATIC int64_t rq_either(int64_t a, int64_t b) { return a == 1 ? b : a; }

RQ_STATIC int64_t rq_times(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product)) return (a < 0) != (b < 0) ? -RQ_VAST : RQ_VAST;
    return RQ_MAX(RQ_MIN(product, RQ_VAST), -RQ_VAST);
}

RQ_STATIC int64_t rq_quotient(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }

#endif
