/* What convolutions and pools share. Images have their channels last, so a row of a block is a pixel. */
#ifndef RQ_WINDOWS_H
#define RQ_WINDOWS_H

#include "maths.h"
#include "settings.h"

/* The channels whose sums a kernel keeps on the stack. */
#ifdef RQ_LIBRARY
#define RQ_CHUNK 256
#else
#define RQ_CHUNK 32
#endif

/* The taps of one window that fall inside the image, and the position of tap 0. */
typedef struct {
    ptrdiff_t origin, first, last;
} rq_reach;

RQ_INLINE rq_reach rq_reach_of(const rq_slide *slide, ptrdiff_t position) {
    rq_reach reach = {position * slide->stride - slide->pad, 0, slide->taps};
    if (reach.origin >= 0 && reach.origin + (slide->taps - 1) * slide->dilation < slide->size) return reach;
    while (reach.first < reach.last && reach.origin + reach.first * slide->dilation < 0) reach.first++;
    while (reach.first < reach.last && reach.origin + (reach.last - 1) * slide->dilation >= slide->size) reach.last--;
    return reach;
}

/* A walk over the output pixels of a block. */
typedef struct {
    const rq_window *window;
    const uint8_t *image;
    size_t pitch;
    ptrdiff_t y, x;
    rq_reach rows, columns;
} rq_walk;

RQ_INLINE rq_walk rq_walk_from(const rq_window *window, const rq_step *step, const rq_context *context, size_t row) {
    size_t pixels = (size_t)(window->y.count * window->x.count);
    rq_walk walk;
    walk.window = window;
    walk.pitch = step->in[0].pitch;
    walk.image =
        rq_start(&step->in[0], context) + row / pixels * (size_t)(window->y.size * window->x.size) * walk.pitch;
    walk.y = (ptrdiff_t)(row % pixels) / window->x.count;
    walk.x = (ptrdiff_t)(row % pixels) % window->x.count;
    walk.rows = rq_reach_of(&window->y, walk.y);
    walk.columns = rq_reach_of(&window->x, walk.x);
    return walk;
}

RQ_INLINE void rq_advance(rq_walk *walk) {
    if (++walk->x == walk->window->x.count) {
        walk->x = 0;
        walk->rows = rq_reach_of(&walk->window->y, ++walk->y);
    }
    walk->columns = rq_reach_of(&walk->window->x, walk->x);
}

RQ_INLINE const void *rq_tap(const rq_walk *walk, ptrdiff_t ky, ptrdiff_t kx) {
    ptrdiff_t y = walk->rows.origin + ky * walk->window->y.dilation;
    ptrdiff_t x = walk->columns.origin + kx * walk->window->x.dilation;
    return walk->image + (size_t)(y * walk->window->x.size + x) * walk->pitch;
}

#define RQ_EACH_TAP(walk) \
    for (ptrdiff_t ky = (walk).rows.first; ky < (walk).rows.last; ky++) \
        for (ptrdiff_t kx = (walk).columns.first; kx < (walk).columns.last; kx++)

#endif
