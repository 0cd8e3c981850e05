/* Share each step among the threads that the application lends. The library starts none itself.
 *
 * The leader takes parts from the front and the helpers from the back, so that each keeps to its side of the image
 * from layer to layer. Nobody waits for a helper that has not taken a part. */
#include <stdatomic.h>

#include "library.h"

/* How long a helper waits for the next run: from a fifth of a millisecond to one, by CPU. */
#define PATIENCE 20000

#if defined(__x86_64__)
#define relax() __builtin_ia32_pause()
#else
#define relax() __asm__ volatile("isb")
#endif

/* The header gives it 256 bytes. Waiting helpers read only the first cache line. */
struct rq_team {
    _Atomic uint64_t left; /* the first part that nobody has taken, and in the upper half the end of those */
    atomic_int running, helpers;
    const rq_path *path; /* These three may be read only by a thread that holds a part. */
    const rq_step *step;
    const rq_context *context;
    char gap[128];
    atomic_size_t helped; /* the parts that helpers have finished */
    atomic_int status;
};
_Static_assert(sizeof(rq_team) <= RQ_TEAM_WORDS * sizeof(uint64_t), "the header's team is too small");

/* Take a share of what is left, which gets smaller toward the end. It gives the number of parts. */
static size_t take(rq_team *team, int from_back, size_t *first) {
    uint64_t left = atomic_load_explicit(&team->left, memory_order_relaxed);
    for (;;) {
        uint64_t front = (uint32_t)left, back = left >> 32;
        if (front == back) return 0;
        uint64_t threads = 1 + (uint64_t)atomic_load_explicit(&team->helpers, memory_order_relaxed);
        uint64_t count = RQ_CEIL(2 * (back - front), 3 * threads);
        if (atomic_compare_exchange_weak(&team->left, &left, from_back ? left - (count << 32) : left + count)) {
            *first = from_back ? back - count : front;
            return count;
        }
    }
}

static int lead(rq_team *team, const rq_step *step) {
    size_t parts = rq_part_count(step), first, count;
    if (!step->threaded || parts > UINT32_MAX || !atomic_load_explicit(&team->helpers, memory_order_relaxed))
        return team->path->run_parts(step, team->context, 0, parts);
    team->step = step;
    atomic_store_explicit(&team->helped, 0, memory_order_relaxed);
    atomic_store(&team->left, (uint64_t)parts << 32);
    while ((count = take(team, 0, &first))) {
        int status = team->path->run_parts(step, team->context, first, first + count);
        if (status != RQ_OK) atomic_store(&team->status, status);
        parts -= count;
    }
    while (atomic_load(&team->helped) != parts) relax();
    return atomic_load(&team->status);
}

int rq_run_steps(rq_team *team, const rq_run *run) {
    int status = RQ_OK;
    if (team) {
        if (atomic_exchange(&team->running, 1)) return RQ_BAD_ARGUMENT;
        team->path = run->path;
        team->context = &run->context;
        atomic_store(&team->status, RQ_OK);
    }
    for (const rq_step *step = run->steps; step < run->steps + run->step_count && status == RQ_OK; step++)
        status = team ? lead(team, step) : run->path->run_parts(step, &run->context, 0, rq_part_count(step));
    if (team) atomic_store(&team->running, 0);
    return status;
}

void requant_help_v1(rq_team *team, void *scratch) {
    if (team && (uintptr_t)team % 8 == 0 && scratch && (uintptr_t)scratch % 64 == 0) rq_help(team, scratch, NULL);
}

void rq_help(rq_team *team, void *scratch, const atomic_int *finished) {
    atomic_fetch_add(&team->helpers, 1);
    for (size_t waited = 0, first; finished ? !atomic_load(finished) : waited < PATIENCE;) {
        size_t count = take(team, 1, &first);
        if (count) {
            rq_context context = *team->context;
            context.scratch = scratch;
            int status = team->path->run_parts(team->step, &context, first, first + count);
            if (status != RQ_OK) atomic_store(&team->status, status);
            atomic_fetch_add(&team->helped, count);
        } else {
            relax();
        }
        waited = count || atomic_load_explicit(&team->running, memory_order_relaxed) ? 0 : waited + 1;
    }
    atomic_fetch_sub(&team->helpers, 1);
}
