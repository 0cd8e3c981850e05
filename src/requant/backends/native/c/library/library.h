/* The parts of a shared library: the tables of its models, one set of kernels for each path, and what runs them. */
#ifndef RQ_LIBRARY_H
#define RQ_LIBRARY_H

#include "../plain/settings.h"

#ifdef _WIN32
#define RQ_EXPORT __declspec(dllexport)
#else
#define RQ_EXPORT __attribute__((visibility("default")))
#endif

/* The start of a model's table. The settings of its steps follow them. */
typedef struct {
    size_t scratch; /* where the calling thread's scratch memory lies in the workspace */
    rq_step steps[];
} rq_table;

/* What a run needs at some sizes. The dimensions of all inputs and then of all outputs follow these. */
enum { RQ_WORKSPACE_BYTES, RQ_HELPER_BYTES, RQ_FIRST_DIMENSION };

typedef struct {
    const rq_table *table; /* where sizes are free, for typical ones */
    size_t own_bytes;      /* that a run's own table takes at the start of its workspace; 0 if all sizes are fixed */
    size_t step_count, port_count;
    /* Write what a run needs, or its table at the start of its workspace. Either pointer may be null. */
    int (*fit)(const int64_t *sizes, int64_t *needs, void *workspace);
    uint8_t *packed; /* zeroed memory for the packed weights. It starts with the scratch memory of the packing. */
} rq_model;

/* A library for ONNX Runtime has one for each region, and any other has one. */
extern const rq_model requant_models[];
extern const size_t requant_model_count;

/* The kernels for one instruction set. */
typedef struct {
    void (*prepare)(const rq_step *step, const rq_context *context);
    int (*run_parts)(const rq_step *step, const rq_context *context, size_t first, size_t last);
} rq_path;

/* A run that is ready to start. */
typedef struct {
    const rq_path *path;
    const rq_step *steps;
    size_t step_count;
    rq_context context;
} rq_run;

typedef struct rq_team rq_team;
#define RQ_TEAM_WORDS 32

/* These are what `requant.load` calls. The header's functions pass their arguments on to them. Where sizes are free,
 * the pointer after the last port's is to those. */
RQ_EXPORT int requant_prepare_v1(int path);
RQ_EXPORT int requant_measure_v1(const int64_t *sizes, int64_t *needs);
RQ_EXPORT int requant_run_v1(rq_team *team, void *workspace, void *const *ports);
RQ_EXPORT int requant_run_step_v1(size_t step, void *workspace, void *const *ports);
RQ_EXPORT void requant_help_v1(rq_team *team, void *scratch);

int rq_open_run(rq_run *run, const rq_model *model, void *workspace, void *const *ports);
/* With no team, on this thread alone. */
int rq_run_steps(rq_team *team, const rq_run *run);
/* Help until `finished` is set, or with none until the team has been idle for a while. */
void rq_help(rq_team *team, void *scratch, const _Atomic int *finished);

#endif
