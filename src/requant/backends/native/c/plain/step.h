/* A model is a table of steps. A step runs one kernel, and then its elementwise stages, on one block at a time, so
 * that the stages find their data in the cache. Every tensor is seen as rows of channels. */
#ifndef RQ_STEP_H
#define RQ_STEP_H

#include <stddef.h>
#include <stdint.h>

/* A fused multiply-add rounds once. So that all CPUs give the same bits, there is one only where `rq_fma` says so. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off")
#endif

#if defined(__GNUC__)
#define RQ_STATIC static __attribute__((unused))
#define RQ_INLINE static inline __attribute__((unused, always_inline))
#else
#define RQ_STATIC static
#define RQ_INLINE static inline
#endif

#if __STDC_HOSTED__ || !defined(__GNUC__)
#include <math.h>
#include <string.h>
#else
#define memcpy __builtin_memcpy
#define memset __builtin_memset
#define sqrtf __builtin_sqrtf
#endif

#ifdef RQ_LIBRARY
#include "../library/names.h"
#else
#define RQ_VECTORIZE
#define RQ_SHORT_VECTORS
#define RQ_SCALAR
#define RQ_UNROLL
#define RQ_KERNEL(name) rq_##name
#define rq_copy_bytes memcpy
#endif

#define RQ_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RQ_MAX(a, b) ((a) > (b) ? (a) : (b))
#define RQ_HUGE (1 / 0.0f) /* infinity, as a constant */
#define RQ_CEIL(a, b) (((a) + (b) - 1) / (b))

enum { RQ_OK, RQ_BAD_ARGUMENT, RQ_BAD_INDEX, RQ_BAD_SIZES };
enum { RQ_BOOL, RQ_U8, RQ_I8, RQ_U16, RQ_I16, RQ_U32, RQ_I32, RQ_U64, RQ_I64, RQ_F16, RQ_F32, RQ_F64 };
/* Where an operand lies. A BLOCK operand holds only the block in hand, in the thread's scratch memory. */
enum { RQ_CONSTANT, RQ_WORKSPACE, RQ_BLOCK, RQ_PORT };

typedef struct {
    uint16_t base; /* RQ_PORT + i is the i-th input or output */
    uint8_t type;
    uint8_t step; /* bytes between channels; 0 repeats one value along a row */
    size_t pitch; /* bytes between rows; 0 repeats one row */
    size_t offset;
    const void *constant;
    ptrdiff_t image; /* bytes that each image adds, for an operand that repeats within an image or across images */
} rq_operand;

typedef struct {
    size_t row, rows, channel, channels;
    size_t image; /* `row` counts on through all images */
} rq_block;

/* A block of an operand. */
typedef struct {
    uint8_t *at;
    size_t pitch, step;
} rq_rows;

/* The blocks that a stage reads and writes. The output overlaps no input. */
typedef struct {
    size_t rows, channels;
    rq_rows in[3], out;
} rq_span;

typedef struct {
    uint8_t *tensors; /* in the workspace */
    void *const *ports;
    uint8_t *scratch; /* of this thread */
    uint8_t *packed;  /* the weights of the tuned kernels */
} rq_context;

typedef struct rq_step rq_step;
typedef struct rq_stage rq_stage;
typedef int rq_step_kernel(const rq_step *step, const rq_context *context, const rq_block *block);
typedef void rq_stage_kernel(const rq_stage *stage, rq_span *span);

/* A library has each kernel once for each instruction set, so its table holds their numbers. */
#ifdef RQ_LIBRARY
typedef int rq_step_name, rq_stage_name;
#else
typedef rq_step_kernel *rq_step_name;
typedef rq_stage_kernel *rq_stage_name;
#define rq_step_kernel_of(name) (name)
#define rq_stage_kernel_of(name) (name)
#endif

struct rq_stage {
    rq_stage_name kernel;
    rq_operand in[3], out;
    float factors[2];
    int32_t zeros[2];        /* the zero points of the inputs */
    int32_t zero, low, high; /* the zero point of the output, and its lowest and highest code */
};

struct rq_step {
    rq_step_name kernel; /* 0 if there are only stages */
    const void *settings;
    rq_operand in[3], out;
    size_t images, rows, channels; /* `rows` in each image */
    size_t band, share;            /* A part of the work is so many rows of so many channels. */
    size_t widest;                 /* the most parts of a band that run as one block; 0 for all */
    size_t scratch;                /* where the kernel's scratch memory starts, after the blocks */
    size_t threaded;               /* whether it takes long enough to be worth sharing */
    size_t stage_count;
    const rq_stage *stages;
};

RQ_INLINE uint8_t *rq_start(const rq_operand *operand, const rq_context *context) {
    switch (operand->base) {
    case RQ_CONSTANT: return operand->constant ? (uint8_t *)(uintptr_t)operand->constant + operand->offset : NULL;
    case RQ_WORKSPACE: return context->tensors + operand->offset;
    case RQ_BLOCK: return context->scratch + operand->offset;
    default: return (uint8_t *)context->ports[operand->base - RQ_PORT] + operand->offset;
    }
}

RQ_INLINE rq_rows rq_rows_of(const rq_operand *operand, const rq_context *context, const rq_block *block) {
    rq_rows rows = {rq_start(operand, context), operand->pitch, operand->step};
    if (operand->base == RQ_BLOCK) rows.pitch = block->channels * operand->step;
    else if (rows.at)
        rows.at += (ptrdiff_t)(block->row * operand->pitch + block->channel * operand->step) +
                   (ptrdiff_t)block->image * operand->image;
    return rows;
}

RQ_INLINE size_t rq_part_count(const rq_step *step) {
    return step->images * RQ_CEIL(step->rows, step->band) * RQ_CEIL(step->channels, step->share);
}

#endif
