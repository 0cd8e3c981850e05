/* The primitives of vectors.h, for 64-bit Arm with or without dot products. */
#include <arm_neon.h>

#define TILE_VECTORS 4
#define TILE_ROWS(vectors) 6
#define WINOGRAD_INPUT_COST 130
#define WINOGRAD_OUTPUT_COST 160
#define WINOGRAD_WEIGHT_COST 3
#define DEPTHWISE_UNITS 4
#define PAIR_PLACE(lane, factor) ((lane) + 4 * (factor))
/* SDOT takes signed bytes on both sides. */
#define QUAD_SHIFT 128

RQ_INLINE vsums dot_pairs(vsums sums, vbytes inputs, vbytes weights) {
    int32x4_t first = vmlal_s16((int32x4_t)sums, vget_low_s16((int16x8_t)inputs), vget_low_s16((int16x8_t)weights));
    return (vsums)vmlal_high_s16(first, (int16x8_t)inputs, (int16x8_t)weights);
}

/* Two neighbouring int16, each for all lanes. The compiler turns that into products by element. */
#define load_pair load_pair
RQ_INLINE vbytes load_pair(const void *from) {
    int16x8_t pair = (int16x8_t)load_repeated(from);
    return (vbytes)__builtin_shufflevector(pair, pair, 0, 0, 0, 0, 1, 1, 1, 1);
}

#define pair_up(first, second) (vsums) vuzp1q_s16((int16x8_t)(first), (int16x8_t)(second))

#if defined(__ARM_FEATURE_DOTPROD)
#define HAS_QUADS 1

RQ_INLINE vsums dot_quads(vsums sums, vbytes inputs, vbytes weights) {
    return (vsums)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
}
#else
#define HAS_QUADS 0
#define KEEP_ORDER(vector) (void)0

/* Both factors are signed, and small enough for int16. */
RQ_INLINE vshorts short_products(vbytes left, vbytes right) {
    return vpaddq_s16(vmull_s8(vget_low_s8((int8x16_t)left), vget_low_s8((int8x16_t)right)),
                      vmull_high_s8((int8x16_t)left, (int8x16_t)right));
}

RQ_INLINE vsums widen_pairs(vshorts sums) { return (vsums)vpaddlq_s16(sums); }
#endif

RQ_INLINE int16x8_t pack_shorts(vfloats a, vfloats b, vshorts zero) {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b)), (int16x8_t)zero);
}

RQ_INLINE vbytes pack_codes(vfloats a, vfloats b, vfloats c, vfloats d, vshorts zero) {
    return (vbytes)vqmovun_high_s16(vqmovun_s16(pack_shorts(a, b, zero)), pack_shorts(c, d, zero));
}

/* The conversion saturates, but gives 0 for NaN. */
RQ_INLINE vfloats within_int32(vfloats x) { return vbslq_f32(vceqq_f32(x, x), x, vdupq_n_f32(-65536)); }

RQ_INLINE vfloats pick_by_sign(vsums sums, vfloats negative, vfloats other) {
    return vbslq_f32(vcltzq_s32((int32x4_t)sums), negative, other);
}

RQ_INLINE void interleave_quads(const vbytes rows[4], vbytes out[4]) {
    uint8x16x2_t first = vzipq_u8(rows[0], rows[1]), second = vzipq_u8(rows[2], rows[3]);
    UNROLL for (int half = 0; half < 2; half++) {
        out[2 * half] = (vbytes)vzip1q_u16((uint16x8_t)first.val[half], (uint16x8_t)second.val[half]);
        out[2 * half + 1] = (vbytes)vzip2q_u16((uint16x8_t)first.val[half], (uint16x8_t)second.val[half]);
    }
}

RQ_INLINE void interleave_pairs(const vbytes rows[2], vbytes out[4]) {
    uint32x4x2_t words = vzipq_u32((uint32x4_t)rows[0], (uint32x4_t)rows[1]);
    UNROLL for (int half = 0; half < 2; half++) {
        out[2 * half] = (vbytes)vmovl_u8(vget_low_u8((uint8x16_t)words.val[half]));
        out[2 * half + 1] = (vbytes)vmovl_high_u8((uint8x16_t)words.val[half]);
    }
}

RQ_INLINE void copy_short(uint8_t *to, const uint8_t *from, size_t count) {
    COPY_BOTH_ENDS(8) COPY_BOTH_ENDS(4) COPY_BOTH_ENDS(2) COPY_BOTH_ENDS(1)
}

typedef struct {
    uint8x16x4_t parts[4];
} byte_table;

RQ_INLINE byte_table load_table(const uint8_t *entries) {
    byte_table table;
    UNROLL for (int i = 0; i < 4; i++) table.parts[i] = vld1q_u8_x4(entries + 64 * i);
    return table;
}

RQ_INLINE vbytes look_up_vector(const byte_table *table, vbytes codes) {
    uint8x16_t found = vqtbl4q_u8(table->parts[0], codes);
    UNROLL for (int i = 1; i < 4; i++) found = vqtbx4q_u8(found, table->parts[i], codes - (uint8_t)(64 * i));
    return (vbytes)found;
}
