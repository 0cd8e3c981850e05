/* The parts of a shared library: the model's table, one set of kernels for each path, and the code that runs them. */
#ifndef RQ_LIBRARY_H
#define RQ_LIBRARY_H

#include "../plain/settings.h"

#ifdef _WIN32
#define RQ_EXPORT __declspec(dllexport)
#else
#define RQ_EXPORT __attribute__((visibility("default")))
#endif

typedef struct {
    const rq_step *steps;
    size_t step_count;
    size_t scratch;  /* where the calling thread's scratch memory lies in the workspace */
    uint8_t *packed; /* zeroed memory for the packed weights. It starts with the scratch memory of the packing. */
} rq_model;

extern const rq_model requant_model;

/* The kernels for one instruction set. */
typedef struct {
    void (*prepare)(const rq_step *step, const rq_context *context);
    int (*run_parts)(const rq_step *step, const rq_context *context, size_t first, size_t last);
} rq_path;

typedef struct rq_team rq_team;

/* These are what `requant.load` calls. The header's functions pass their arguments on to them. */
RQ_EXPORT int requant_prepare_v1(int path);
RQ_EXPORT int requant_run_v1(rq_team *team, void *workspace, void *const *ports);
RQ_EXPORT int requant_run_step_v1(size_t step, void *workspace, void *const *ports);
RQ_EXPORT void requant_help_v1(rq_team *team, void *scratch);

int rq_run_in_team(rq_team *team, const rq_path *path, const rq_context *context);

#endif
