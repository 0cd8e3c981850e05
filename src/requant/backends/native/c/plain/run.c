/* Run a step, or some of its parts. */
#include "step.h"

RQ_STATIC void rq_run_stages(const rq_step *step, const rq_context *context, const rq_block *block) {
    for (size_t i = 0; i < step->stage_count; i++) {
        const rq_stage *stage = &step->stages[i];
        rq_span span;
        span.rows = block->rows;
        span.channels = block->channels;
        for (int operand = 0; operand < 3; operand++)
            span.in[operand] = rq_rows_of(&stage->in[operand], context, block);
        span.out = rq_rows_of(&stage->out, context, block);
        rq_stage_kernel_of(stage->kernel)(stage, &span);
    }
}

/* Neighbouring parts of one band run as one block. */
RQ_STATIC int rq_run_parts(const rq_step *step, const rq_context *context, size_t first, size_t last) {
    if (first == last) return RQ_OK;
    size_t bands = RQ_CEIL(step->rows, step->band), shares = RQ_CEIL(step->channels, step->share);
    size_t image = first / shares / bands, row = first / shares % bands * step->band, share = first % shares;
    while (first < last) {
        size_t taken = RQ_MIN(shares - share, last - first);
        if (step->widest) taken = RQ_MIN(taken, step->widest);
        rq_block block;
        block.image = image;
        block.row = image * step->rows + row;
        block.rows = RQ_MIN(step->band, step->rows - row);
        block.channel = share * step->share;
        block.channels = RQ_MIN(taken * step->share, step->channels - block.channel);
        if (step->kernel) {
            int status = rq_step_kernel_of(step->kernel)(step, context, &block);
            if (status != RQ_OK) return status;
        }
        rq_run_stages(step, context, &block);
        first += taken;
        if ((share += taken) < shares) continue;
        share = 0;
        row += step->band;
        if (row >= step->rows) {
            row = 0;
            image++;
        }
    }
    return RQ_OK;
}
