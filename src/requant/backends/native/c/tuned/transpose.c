/* Copies whose last two axes are a transpose, as between channels first and channels last. */
#include "vectors.h"

typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
typedef uint32_t four_words __attribute__((vector_size(16)));

/* Zipping the first half of the rows with the second, log2(side) times, transposes a square. */
RQ_INLINE void transpose_square(int side, uint8_t *to, ptrdiff_t to_pitch, const uint8_t *from, ptrdiff_t from_pitch) {
    sixteen_bytes rows[16], next[16];
    UNROLL for (int i = 0; i < side; i++) memcpy(&rows[i], from + i * from_pitch, 16);
    UNROLL for (int round = 0; round < (side == 16 ? 4 : 2); round++) {
        UNROLL for (int i = 0; i < side / 2; i++) {
            sixteen_bytes a = rows[i], b = rows[i + side / 2];
            if (side == 16) {
                next[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                next[2 * i + 1] =
                    __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
            } else {
                next[2 * i] = (sixteen_bytes)__builtin_shufflevector((four_words)a, (four_words)b, 0, 4, 1, 5);
                next[2 * i + 1] = (sixteen_bytes)__builtin_shufflevector((four_words)a, (four_words)b, 2, 6, 3, 7);
            }
        }
        UNROLL for (int i = 0; i < side; i++) rows[i] = next[i];
    }
    UNROLL for (int i = 0; i < side; i++) memcpy(to + i * to_pitch, &rows[i], 16);
}

/* The last squares overlap those before them. Strips of one cache line keep both sides in the cache. */
RQ_INLINE void transpose_plane(int side, const rq_plane plane, uint8_t *to, const uint8_t *from) {
    const ptrdiff_t rows = (ptrdiff_t)plane.rows, columns = (ptrdiff_t)plane.columns, size = 16 / side;
    for (ptrdiff_t strip = 0; strip < rows; strip += 4 * side)
        for (ptrdiff_t left = 0; left < columns; left += side)
            RQ_SCALAR for (ptrdiff_t top = strip; top < RQ_MIN(strip + 4 * side, rows); top += side) {
                ptrdiff_t row = RQ_MIN(top, rows - side), column = RQ_MIN(left, columns - side);
                transpose_square(side, to + (row * plane.to[0] + column * size), plane.to[0],
                                 from + (row * size + column * plane.from[1]), plane.from[1]);
            }
}

/* A few planes become pixels. With a constant count, the compiler finds the shuffles. */
RQ_INLINE void interleave_planes(int count, size_t pixels, uint8_t *to, const uint8_t *from, ptrdiff_t from_pitch) {
    _Pragma("clang loop vectorize(assume_safety) interleave_count(1)") for (size_t i = 0; i < pixels; i++)
        UNROLL for (int plane = 0; plane < count; plane++) to[i * count + plane] = (from + plane * from_pitch)[i];
}

/* Every second byte, as a channel shuffle takes them. */
static void take_alternate(const rq_plane plane, uint8_t *to, const uint8_t *from) {
    for (size_t row = 0; row < plane.rows; row++) {
        uint8_t *restrict target = to + (ptrdiff_t)row * plane.to[0];
        const uint8_t *restrict source = from + (ptrdiff_t)row * plane.from[0];
        _Pragma("clang loop vectorize_width(16) interleave_count(1)") for (size_t i = 0; i < plane.columns; i++)
            target[i] = source[2 * i];
    }
}

static void tuned_copy_plane(const rq_plane *plane, uint8_t *to, const uint8_t *from) {
    int turned = plane->from[0] == (ptrdiff_t)plane->bytes && plane->to[1] == (ptrdiff_t)plane->bytes;
    int dense_bytes = turned && plane->bytes == 1 && plane->to[0] == (ptrdiff_t)plane->columns;
    size_t shorter = RQ_MIN(plane->rows, plane->columns);
    if (dense_bytes && plane->columns == 2) interleave_planes(2, plane->rows, to, from, plane->from[1]);
    else if (dense_bytes && plane->columns == 3) interleave_planes(3, plane->rows, to, from, plane->from[1]);
    else if (dense_bytes && plane->columns == 4) interleave_planes(4, plane->rows, to, from, plane->from[1]);
    else if (turned && plane->bytes == 1 && shorter >= 16) transpose_plane(16, *plane, to, from);
    else if (turned && plane->bytes == 4 && shorter >= 4) transpose_plane(4, *plane, to, from);
    else if (plane->bytes == 1 && plane->from[1] == 2 && plane->to[1] == 1) take_alternate(*plane, to, from);
    else rq_copy_plane(plane, to, from);
}

static int tuned_copy(const rq_step *step, const rq_context *context, const rq_block *block) {
    return rq_copy_planes(step, context, block, tuned_copy_plane);
}
