/* The primitives of vectors.h, for AVX-512 with VNNI. */
#include <cpuid.h>
#include <immintrin.h>
#include <stdatomic.h>

#define TILE_VECTORS 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 6 : 8)
#define DEPTHWISE_UNITS 4
#define WINOGRAD_INPUT_COST 330
#define WINOGRAD_OUTPUT_COST 420
#define WINOGRAD_WEIGHT_COST 8
#define HAS_QUADS 1
#define QUAD_SHIFT 0
#define PAIR_PLACE(lane, factor) (2 * (lane) + (factor))

/* In assembly, since clang splits the intrinsic in two for some CPUs, and copies sums between registers. */
RQ_INLINE vsums dot_pairs(vsums sums, vbytes inputs, vbytes weights) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

RQ_INLINE vsums dot_quads(vsums sums, vbytes inputs, vbytes weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

/* Packing and unpacking work within 128 bits. This turns the 4 by 4 words, and so undoes or prepares that. */
RQ_INLINE __m512i turn_words(__m512i v) {
    return _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), v);
}

RQ_INLINE __m512i pack_shorts(vfloats a, vfloats b, vshorts zero) {
    return _mm512_adds_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)), (__m512i)zero);
}

RQ_INLINE vbytes pack_codes(vfloats a, vfloats b, vfloats c, vfloats d, vshorts zero) {
    return (vbytes)turn_words(_mm512_packus_epi16(pack_shorts(a, b, zero), pack_shorts(c, d, zero)));
}

/* The conversion gives the lowest int32 for NaN and for all that is too low. The minimum passes NaN on. */
RQ_INLINE vfloats within_int32(vfloats x) { return _mm512_min_ps(_mm512_set1_ps(65536), x); }

RQ_INLINE vfloats pick_by_sign(vsums sums, vfloats negative, vfloats other) {
    return _mm512_mask_blend_ps(_mm512_movepi32_mask((__m512i)sums), other, negative);
}

RQ_INLINE void interleave_quads(const vbytes rows[4], vbytes out[4]) {
    __m512i r[4];
    UNROLL for (int i = 0; i < 4; i++) r[i] = turn_words((__m512i)rows[i]);
    __m512i low01 = _mm512_unpacklo_epi8(r[0], r[1]), high01 = _mm512_unpackhi_epi8(r[0], r[1]);
    __m512i low23 = _mm512_unpacklo_epi8(r[2], r[3]), high23 = _mm512_unpackhi_epi8(r[2], r[3]);
    out[0] = (vbytes)_mm512_unpacklo_epi16(low01, low23);
    out[1] = (vbytes)_mm512_unpackhi_epi16(low01, low23);
    out[2] = (vbytes)_mm512_unpacklo_epi16(high01, high23);
    out[3] = (vbytes)_mm512_unpackhi_epi16(high01, high23);
}

RQ_INLINE void interleave_pairs(const vbytes rows[2], vbytes out[4]) {
    interleave_quads((vbytes[]){rows[0], {0}, rows[1], {0}}, out);
}

RQ_INLINE void copy_short(uint8_t *to, const uint8_t *from, size_t count) {
    __mmask64 mask = count < 64 ? ((uint64_t)1 << count) - 1 : ~(uint64_t)0;
    _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
}

/* With VBMI the table is four vectors. Without, it is sixteen rows, each repeated in a vector. */
typedef struct {
    __m512i parts[4];
    const uint8_t *entries;
    int has_vbmi;
} byte_table;

RQ_INLINE byte_table load_table(const uint8_t *entries) {
    static atomic_int known = -1; /* cpuid is slow in a virtual machine */
    if (atomic_load_explicit(&known, memory_order_relaxed) < 0) {
        unsigned a, b, c, d;
        __cpuid_count(7, 0, a, b, c, d);
        atomic_store_explicit(&known, (c & bit_AVX512VBMI) != 0, memory_order_relaxed);
    }
    byte_table table = {.entries = entries, .has_vbmi = atomic_load_explicit(&known, memory_order_relaxed)};
    UNROLL for (int i = 0; i < 4; i++) table.parts[i] = (__m512i)load(entries + 64 * i);
    return table;
}

RQ_INLINE vbytes look_up_vector(const byte_table *table, vbytes codes) {
    __m512i low = (__m512i)codes, high = (__m512i)codes;
    if (table->has_vbmi) {
        __asm__ volatile("vpermi2b %2, %1, %0" : "+v"(low) : "v"(table->parts[0]), "v"(table->parts[1]));
        __asm__ volatile("vpermi2b %2, %1, %0" : "+v"(high) : "v"(table->parts[2]), "v"(table->parts[3]));
    } else {
        const __m128i_u *rows = (const __m128i_u *)table->entries;
        __m512i index = (__m512i)(codes & 127);
        UNROLL for (int row = 0; row < 8; row++) {
            __mmask64 reached = _mm512_cmpge_epu8_mask(index, _mm512_set1_epi8((char)(16 * row)));
            low = _mm512_mask_shuffle_epi8(low, reached, _mm512_broadcast_i32x4(rows[row]), index);
            high = _mm512_mask_shuffle_epi8(high, reached, _mm512_broadcast_i32x4(rows[8 + row]), index);
        }
    }
    return (vbytes)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)codes), low, high);
}
