/* The primitives of vectors.h, for AVX2 with or without AVX-VNNI. */
#include <immintrin.h>

#define TILE_VECTORS 2
#define TILE_ROWS(vectors) 6
#define WINOGRAD_INPUT_COST 130
#define WINOGRAD_OUTPUT_COST 160
#define WINOGRAD_WEIGHT_COST 3
#define DEPTHWISE_UNITS 3
#define QUAD_SHIFT 0
#define PAIR_PLACE(lane, factor) (2 * (lane) + (factor))

/* The products are in assembly, since with all 16 registers in use a compiler's own order spills sums. */
#if defined(__AVXVNNI__)
#define HAS_QUADS 1

/* Tests give another prefix, to run this path on a CPU that has only the AVX-512 form of the instructions. */
#ifndef VNNI_PREFIX
#define VNNI_PREFIX "%{vex%} "
#endif

RQ_INLINE vsums dot_pairs(vsums sums, vbytes inputs, vbytes weights) {
    __asm__ volatile(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
}

RQ_INLINE vsums dot_quads(vsums sums, vbytes inputs, vbytes weights) {
    __asm__ volatile(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
}
#else
#define HAS_QUADS 0
#define HAS_RUNS 1
#define KEEP_ORDER(vector) __asm__ volatile("" : "+x"(vector) : : "memory") /* the written order spills nothing */

RQ_INLINE vsums dot_pairs(vsums sums, vbytes inputs, vbytes weights) {
    sums += (vsums)_mm256_madd_epi16((__m256i)inputs, (__m256i)weights);
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

/* Two products of bytes in each int16. It saturates, and runs.c proves where it cannot. */
RQ_INLINE vshorts short_products(vbytes inputs, vbytes weights) {
    return (vshorts)_mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
}

RQ_INLINE vsums widen_pairs(vshorts sums) { return (vsums)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
#endif

RQ_INLINE __m256i pack_shorts(vfloats a, vfloats b, vshorts zero) {
    return _mm256_adds_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)), (__m256i)zero);
}

/* Packing and unpacking work within 128 bits, which a permutation of the words makes up for. */
RQ_INLINE vbytes pack_codes(vfloats a, vfloats b, vfloats c, vfloats d, vshorts zero) {
    __m256i codes = _mm256_packus_epi16(pack_shorts(a, b, zero), pack_shorts(c, d, zero));
    return (vbytes)_mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* The conversion gives the lowest int32 for NaN and for all that is too low. The minimum passes NaN on. */
RQ_INLINE vfloats within_int32(vfloats x) { return _mm256_min_ps(_mm256_set1_ps(65536), x); }

RQ_INLINE vfloats pick_by_sign(vsums sums, vfloats negative, vfloats other) {
    return _mm256_blendv_ps(other, negative, (__m256)sums);
}

RQ_INLINE __m256i spread_words(vbytes v) {
    return _mm256_permutevar8x32_epi32((__m256i)v, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
}

RQ_INLINE void interleave_quads(const vbytes rows[4], vbytes out[4]) {
    __m256i r[4];
    UNROLL for (int i = 0; i < 4; i++) r[i] = spread_words(rows[i]);
    __m256i low01 = _mm256_unpacklo_epi8(r[0], r[1]), high01 = _mm256_unpackhi_epi8(r[0], r[1]);
    __m256i low23 = _mm256_unpacklo_epi8(r[2], r[3]), high23 = _mm256_unpackhi_epi8(r[2], r[3]);
    out[0] = (vbytes)_mm256_unpacklo_epi16(low01, low23);
    out[1] = (vbytes)_mm256_unpackhi_epi16(low01, low23);
    out[2] = (vbytes)_mm256_unpacklo_epi16(high01, high23);
    out[3] = (vbytes)_mm256_unpackhi_epi16(high01, high23);
}

RQ_INLINE void interleave_pairs(const vbytes rows[2], vbytes out[4]) {
    __m256i first = spread_words(rows[0]), second = spread_words(rows[1]), zero = _mm256_setzero_si256();
    __m256i low = _mm256_unpacklo_epi8(first, second), high = _mm256_unpackhi_epi8(first, second);
    out[0] = (vbytes)_mm256_unpacklo_epi8(low, zero);
    out[1] = (vbytes)_mm256_unpackhi_epi8(low, zero);
    out[2] = (vbytes)_mm256_unpacklo_epi8(high, zero);
    out[3] = (vbytes)_mm256_unpackhi_epi8(high, zero);
}

RQ_INLINE void copy_short(uint8_t *to, const uint8_t *from, size_t count) {
    COPY_BOTH_ENDS(16) COPY_BOTH_ENDS(8) COPY_BOTH_ENDS(4) COPY_BOTH_ENDS(2) COPY_BOTH_ENDS(1)
}

/* A shuffle reads 16 entries, or gives 0 for a negative index. So each row of a half of the table is stored as its
 * difference from the row before, and a code collects all rows up to its own. */
typedef struct {
    __m256i rows[16];
} byte_table;

RQ_INLINE byte_table load_table(const uint8_t *entries) {
    const __m128i_u *rows = (const __m128i_u *)entries;
    byte_table table;
    UNROLL for (int i = 0; i < 16; i++) table.rows[i] =
        _mm256_broadcastsi128_si256(i % 8 ? rows[i] ^ rows[i - 1] : rows[i]);
    return table;
}

RQ_INLINE vbytes look_up_vector(const byte_table *table, vbytes codes) {
    __m256i low = _mm256_setzero_si256(), high = low;
    vbytes index = codes & 127;
    UNROLL for (int row = 0; row < 8; row++, index -= 16) {
        __asm__("" : "+x"(index)); /* or each index is computed from the first, with a constant of its own */
        low ^= _mm256_shuffle_epi8(table->rows[row], (__m256i)index);
        high ^= _mm256_shuffle_epi8(table->rows[8 + row], (__m256i)index);
    }
    return (vbytes)_mm256_blendv_epi8(low, high, (__m256i)codes);
}
