/* The loops that elementwise stages are made of. An expression reads `a`, `b` and the stage's settings as `s`. */
#ifndef RQ_STAGES_H
#define RQ_STAGES_H

#include "maths.h"

/* Rows that follow each other without a gap, in every operand, are one row. */
RQ_INLINE void rq_flatten(rq_span *span) {
    int dense = span->out.pitch == span->channels * span->out.step;
    for (int i = 0; i < 3; i++) dense &= span->in[i].pitch == span->channels * span->in[i].step;
    if (dense) {
        span->channels *= span->rows;
        span->rows = 1;
    }
}

#define RQ_ROW(type, rows, row) ((type *)(void *)((rows).at + (row) * (rows).pitch))

/* Copies of the settings and of the span stay in registers, whatever the loop stores. */
#define RQ_STAGE(name, Out, body) \
    RQ_STATIC void rq_##name(const rq_stage *stage, rq_span *given) { \
        const rq_stage s = *stage; \
        rq_flatten(given); \
        const rq_span span = *given; \
        (void)s; \
        for (size_t row = 0; row < span.rows; row++) { \
            Out *y = RQ_ROW(Out, span.out, row); \
            body \
        } \
    }

#define RQ_EACH(hint, statements) \
    hint for (size_t i = 0; i < span.channels; i++) { statements }

#define RQ_UNARY(name, hint, In, Out, expression) \
    RQ_STAGE(name, Out, const In *x = RQ_ROW(const In, span.in[0], row); \
             RQ_EACH(hint, const In a = x[i]; y[i] = (Out)(expression);))

/* Either operand may repeat one value along the row. */
#define RQ_ANY_STEPS(In, Out, expression) \
    RQ_EACH(RQ_SCALAR, const In a = left[span.in[0].step ? i : 0]; const In b = right[span.in[1].step ? i : 0]; \
            y[i] = (Out)(expression);)

#define RQ_OPERANDS(In) \
    const In *left = RQ_ROW(const In, span.in[0], row); \
    const In *right = RQ_ROW(const In, span.in[1], row);

#define RQ_RARE_BINARY(name, In, Out, expression) RQ_STAGE(name, Out, RQ_OPERANDS(In) RQ_ANY_STEPS(In, Out, expression))

#define RQ_BINARY(name, In, Out, expression) \
    RQ_STAGE( \
        name, Out, \
        RQ_OPERANDS(In) if (!span.in[0].step) { RQ_ANY_STEPS(In, Out, expression) } else if (span.in[1].step) { \
            RQ_EACH(RQ_VECTORIZE, const In a = left[i]; const In b = right[i]; y[i] = (Out)(expression);) \
        } else { \
            const In b = *right; \
            RQ_EACH(RQ_VECTORIZE, const In a = left[i]; y[i] = (Out)(expression);) \
        })

#endif
