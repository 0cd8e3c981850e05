/* The primitives that the tuned kernels are written in. Each instruction set has a header that supplies:
 *
 *   LANES                    32-bit values in a vector
 *   TILE_VECTORS, TILE_ROWS  the sums that fit in registers: so many vectors of channels, for so many pixels
 *   DEPTHWISE_UNITS          the same for a depthwise layer, in fours of vectors
 *   dot_pairs                add two products of int16 to each lane; PAIR_PLACE says where each factor lies
 *   dot_quads                add four products of bytes, if HAS_QUADS. The inputs are stored less QUAD_SHIFT.
 *   short_products, widen_pairs   the same in two halves, where there is no such instruction
 *   pair_up                  two vectors of small numbers, as factors for `dot_pairs`
 *   pack_codes               four vectors of floats, rounded and shifted by a zero point, as one of bytes
 *   within_int32             floats that `pack_codes` can take, and that give the same codes. NaN gives the lowest.
 *   pick_by_sign             for each lane, one of two floats
 *   interleave_pairs, interleave_quads   two or four vectors of bytes, as factors for the dot products
 *   copy_short               copy up to a vector of bytes, and touch no others
 *   look_up_vector           each byte's entry in a table that `load_table` has prepared
 */
#ifndef RQ_VECTORS_H
#define RQ_VECTORS_H

#include "../plain/step.h"

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#define VECTOR_BYTES (4 * LANES)
#define ROUND_UP(a, b) (RQ_CEIL(a, b) * (b))
#define UNROLL RQ_UNROLL

/* Sums are unsigned, since a part of one may wrap round where the whole does not. */
typedef uint32_t vsums __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int32_t vints __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef float vfloats __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int16_t vshorts __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint8_t vbytes __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint8_t half_bytes __attribute__((vector_size(VECTOR_BYTES / 2), may_alias));

RQ_INLINE vbytes load(const void *from) {
    vbytes v;
    memcpy(&v, from, sizeof v);
    return v;
}

RQ_INLINE void store(void *to, vbytes v) { memcpy(to, &v, sizeof v); }

/* Half a vector of bytes, as int16. */
RQ_INLINE vshorts load_widened(const void *from) {
    half_bytes v;
    memcpy(&v, from, sizeof v);
    return __builtin_convertvector(v, vshorts);
}

/* A quarter of a vector of bytes, as 32-bit lanes. */
RQ_INLINE vsums load_words(const void *from) {
    uint8_t __attribute__((vector_size(LANES))) v;
    memcpy(&v, from, sizeof v);
    return __builtin_convertvector(v, vsums);
}

/* The same four bytes in each lane. */
RQ_INLINE vbytes load_repeated(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vbytes)((vsums){0} + word);
}

RQ_INLINE vfloats as_floats(vsums sums) { return __builtin_convertvector((vints)sums, vfloats); }

/* Two moves that may overlap cover any count from `size` to twice that. */
#define COPY_BOTH_ENDS(size) \
    if (count >= (size)) { \
        memcpy(to, from, size); \
        memcpy(to + count - (size), from + count - (size), size); \
        return; \
    }

#if defined(__AVX512BW__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "neon.h"
#endif

#ifndef HAS_RUNS
#define HAS_RUNS 0
#endif
#ifndef pair_up
#define pair_up(first, second) ((first) | (second) << 16)
#endif
#ifndef load_pair
#define load_pair load_repeated
#endif

RQ_INLINE void rq_copy_bytes(void *target, const void *source, size_t count) {
    uint8_t *to = target;
    const uint8_t *from = source;
    if (count <= VECTOR_BYTES) {
        copy_short(to, from, count);
        return;
    }
#if defined(__x86_64__)
    if (count >= 1 << 16) { /* this way does not first read the lines that it overwrites */
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
        return;
    }
#endif
    RQ_SCALAR for (size_t i = 0; i + VECTOR_BYTES < count; i += VECTOR_BYTES) store(to + i, load(from + i));
    store(to + count - VECTOR_BYTES, load(from + count - VECTOR_BYTES));
}

#endif
