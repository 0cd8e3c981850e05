/* Products with 4-bit blocks. Weights stay packed, since a decoder's step waits for them to come from memory.
 *
 * A panel has TILE_VECTORS vectors of channels. For each block it holds their weights, scales and perhaps zero points.
 * A vector of weights serves eight inputs: its low halves of bytes the first four, and its high halves the others. */
#include "../plain/settings.h"
#include "vectors.h"

#define BLOCK_ROWS (HAS_RUNS ? 4 : TILE_VECTORS == 2 ? 5 : 6)
#define BLOCKS_AHEAD 2048 /* bytes */

RQ_INLINE size_t vectors_in_block(const rq_blocks *b) { return (b->size / 8 + 1 + !!b->zeros) * TILE_VECTORS; }

static void prepare_blocks(const rq_step *step, const rq_context *context) {
    const rq_blocks b = *(const rq_blocks *)step->settings;
    for (size_t n = 0; n < step->channels; n++) {
        uint32_t *to = (uint32_t *)(context->packed + b.packed) +
                       n / PANEL_CHANNELS * b.count * vectors_in_block(&b) * LANES + n % PANEL_CHANNELS;
        for (size_t at = n * b.count; at < (n + 1) * b.count; at++) {
            RQ_SCALAR for (size_t i = 0; i < b.size / 8; i++, to += PANEL_CHANNELS) {
                uint32_t word;
                memcpy(&word, b.codes + at * b.size / 2 + 4 * i, sizeof word);
                uint64_t spread = (word & 0xFFFFu) | (uint64_t)(word >> 16) << 32;
                spread = (spread | spread << 8) & 0x00FF00FF00FF00FFu;
                spread = (spread | spread << 4) & 0x0F0F0F0F0F0F0F0Fu;
                *to = (uint32_t)(spread | spread >> 28);
            }
            *to = rq_bits(b.scales[at]), to += PANEL_CHANNELS;
            if (b.zeros) *to = b.zeros[at], to += PANEL_CHANNELS;
        }
    }
}

/* Add the products of 32 inputs. With no dot product they are summed in int16, which holds 8 * 2 * 15 * 127. */
RQ_INLINE void add_32_products(int rows, const vbytes *weights, const uint8_t *x, size_t pitch,
                               vsums sums[MOST_ROWS][4]) {
    const int vectors = TILE_VECTORS;
#if !HAS_QUADS
    vshorts shorts[MOST_ROWS][4] = {0};
#endif
    UNROLL for (int step = 0; step < 8; step++) {
        vbytes w[4];
        UNROLL for (int v = 0; v < vectors; v++) {
            const vbytes *from = weights + step / 2 * vectors + v;
            __asm__ volatile("" : "+r"(from)); /* or it is kept for the next step, and sums are spilled */
            if (step % 2 == 0 && v * VECTOR_BYTES % 64 == 0) __builtin_prefetch((const uint8_t *)from + BLOCKS_AHEAD);
            w[v] = (vbytes)(*(const vsums *)from >> 4 * (step % 2)) & 15;
        }
        UNROLL for (int row = 0; row < rows; row++) {
            vbytes inputs = load_repeated(x + row * pitch + 4 * step);
            UNROLL for (int v = 0; v < vectors; v++) {
#if HAS_QUADS
                sums[row][v] = dot_quads(sums[row][v], w[v], inputs);
#else
                shorts[row][v] += short_products(w[v], inputs);
                KEEP_ORDER(shorts[row][v]);
#endif
            }
        }
    }
#if !HAS_QUADS
    EACH_SUM sums[row][v] += widen_pairs(shorts[row][v]);
#endif
}

RQ_INLINE void block_tile(int rows, const rq_blocks *b, const vbytes *weights, const uint8_t *x, size_t pitch,
                          vfloats totals[MOST_ROWS][TILE_VECTORS]) {
    const int vectors = TILE_VECTORS;
    const size_t size = b->size, advance = vectors_in_block(b);
    const int has_zeros = b->zeros != NULL;
    EACH_SUM totals[row][v] = (vfloats){0};
    RQ_SCALAR for (size_t left = b->count; left; left--, weights += advance, x += RQ_BLOCK_BYTES(size)) {
        const vfloats *scales = (const vfloats *)weights + size / 8 * vectors;
        vsums sums[MOST_ROWS][4];
        UNROLL for (int row = 0; row < rows; row++) {
            const vsums shift = -(vsums)load_repeated(x + row * pitch + size + offsetof(rq_block_end, sum));
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = shift << 3;
        }
        if (__builtin_expect(has_zeros, 0))
            EACH_SUM sums[row][v] = (vsums)((vints)sums[row][v] >> 3) * ((const vsums *)scales)[vectors + v];
        size_t done = 0;
        RQ_SCALAR do add_32_products(rows, weights + done / 8 * vectors, x + done, pitch, sums);
        while ((done += 32) < size);
        if (rows > 2) __asm__ volatile("" : "+r"(totals) : : "memory"); /* the registers are full of sums */
        EACH_SUM totals[row][v] = __builtin_elementwise_fma(
            as_floats(sums[row][v]), (vfloats)load_repeated(x + row * pitch + size) * scales[v], totals[row][v]);
    }
}

static int tuned_block_product(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_blocks *b = step->settings;
    const rq_rows out = rq_rows_of(&step->out, context, block);
    const size_t pitch = step->in[0].pitch, panel_vectors = b->count * vectors_in_block(b);
    for (size_t done = 0; done < block->channels; done += PANEL_CHANNELS) {
        const vbytes *weights =
            (const vbytes *)(context->packed + b->packed) + (block->channel + done) / PANEL_CHANNELS * panel_vectors;
        for (size_t row = 0, rows; row < block->rows; row += rows) {
            const uint8_t *x = rq_start(&step->in[0], context) + (block->row + row) * pitch;
            const size_t left = block->rows - row;
            vfloats totals[MOST_ROWS][TILE_VECTORS];
            if (left >= BLOCK_ROWS) block_tile(rows = BLOCK_ROWS, b, weights, x, pitch, totals);
            else if (left >= 4) block_tile(rows = 4, b, weights, x, pitch, totals);
            else if (left >= 2) block_tile(rows = 2, b, weights, x, pitch, totals);
            else block_tile(rows = 1, b, weights, x, pitch, totals);
            for (size_t i = 0; i < rows; i++)
                rq_copy_bytes(out.at + (row + i) * out.pitch + done * sizeof(float), totals[i],
                              RQ_MIN(PANEL_CHANNELS, block->channels - done) * sizeof(float));
        }
    }
    return RQ_OK;
}
