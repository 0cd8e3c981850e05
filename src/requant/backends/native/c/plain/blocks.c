/* Products with 4-bit weights that have a scale for each block, as MatMulNBits computes them at accuracy level 4. */
#include "maths.h"
#include "settings.h"

/* A rounded block of a row is its int8 codes, and then this. */
typedef struct {
    float scale;
    int32_t sum;
} rq_block_end;

#define RQ_BLOCK_BYTES(size) ((size) + sizeof(rq_block_end))

/* Each row of the step is one block, which is rounded on its own largest magnitude. */
RQ_STATIC int rq_round_blocks(const rq_step *step, const rq_context *context, const rq_block *block) {
    const size_t size = ((const rq_axis *)step->settings)->length;
    const float *x = (const float *)(void *)rq_start(&step->in[0], context) + block->row * size;
    int8_t *y = (int8_t *)rq_start(&step->out, context) + block->row * RQ_BLOCK_BYTES(size);
    for (size_t row = 0; row < block->rows; row++, x += size, y += RQ_BLOCK_BYTES(size)) {
        uint32_t top = 0;
        RQ_SHORT_VECTORS for (size_t i = 0; i < size; i++) top = RQ_MAX(top, rq_bits(x[i]) & 0x7FFFFFFFu);
        const float factor = top ? 127 / rq_from_bits(top) : 0;
        rq_block_end end = {rq_from_bits(top) / 127, 0};
        RQ_SHORT_VECTORS for (size_t i = 0; i < size; i++) {
            int32_t code = rq_code(x[i] * factor, 0, -127, 127);
            y[i] = (int8_t)code, end.sum += code;
        }
        memcpy(y + size, &end, sizeof end);
    }
    return RQ_OK;
}

RQ_STATIC int rq_block_product(const rq_step *step, const rq_context *context, const rq_block *block) {
    const rq_blocks b = *(const rq_blocks *)step->settings;
    const rq_rows out = rq_rows_of(&step->out, context, block);
    for (size_t row = 0; row < block->rows; row++)
        for (size_t n = block->channel; n < block->channel + block->channels; n++) {
            const int8_t *x = (const int8_t *)rq_start(&step->in[0], context) + (block->row + row) * step->in[0].pitch;
            float total = 0;
            for (size_t at = n * b.count; at < (n + 1) * b.count; at++, x += RQ_BLOCK_BYTES(b.size)) {
                const uint8_t *w = b.codes + at * b.size / 2;
                rq_block_end end;
                memcpy(&end, x + b.size, sizeof end);
                int32_t sum = -end.sum * (b.zeros ? b.zeros[at] : 8);
                for (size_t i = 0; i < b.size / 2; i++) sum += x[2 * i] * (w[i] & 15) + x[2 * i + 1] * (w[i] >> 4);
                total = rq_fma((float)sum, end.scale * b.scales[at], total);
            }
            ((float *)(void *)(out.at + row * out.pitch))[n - block->channel] = total;
        }
    return RQ_OK;
}
