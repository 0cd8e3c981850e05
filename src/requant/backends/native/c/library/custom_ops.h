/* Each of a library's models as one custom op of ONNX Runtime. The generated file includes this, and then lists
 * them. A run keeps all that it changes in memory that the runtime gave it, so any number can go on at once. */
#include <stdatomic.h>

#include "library.h"
#include "ort_api.h"

#define MOST_THREADS 64
#define TRY(call) \
    do { \
        ort_status failure = (call); \
        if (failure) return failure; \
    } while (0)

typedef struct {
    int type; /* as ONNX numbers them */
    size_t rank;
} rq_port;

typedef struct {
    ort_op op;
    const char *name;
    const rq_model *model;
    size_t input_count;
    const rq_port *ports;
    size_t size_count;
    const size_t *size_places; /* where each free size lies among the dimensions of the inputs */
} rq_region;

typedef struct {
    const rq_region *region;
    const ort_function *api;
    void *allocator;
} rq_kernel;

/* One run, as the session's threads see it. The first to come leads. */
typedef struct {
    _Alignas(64) uint64_t team[RQ_TEAM_WORDS];
    const rq_kernel *kernel;
    rq_run run;
    size_t helper_bytes;
    atomic_int started, finished;
    int status;
} shared_run;

static void *aligned(void *memory) { return (uint8_t *)memory + -(uintptr_t)memory % 64; }

static void take_part(void *given, size_t task) {
    shared_run *shared = given;
    const rq_kernel *kernel = shared->kernel;
    (void)task;
    if (!atomic_exchange(&shared->started, 1)) {
        shared->status = rq_run_steps((rq_team *)shared->team, &shared->run);
        atomic_store(&shared->finished, 1);
    } else if (!atomic_load(&shared->finished)) {
        void *scratch;
        ort_status failure = ORT(kernel->api, AllocatorAlloc)(kernel->allocator, shared->helper_bytes + 64, &scratch);
        if (!failure) { /* or the others go on without this thread */
            rq_help((rq_team *)shared->team, aligned(scratch), &shared->finished);
            failure = ORT(kernel->api, AllocatorFree)(kernel->allocator, scratch);
        }
        if (failure) ORT(kernel->api, ReleaseStatus)(failure);
    }
}

static ort_status status_of(const ort_function *api, int status) {
    const char *cause = status == RQ_BAD_INDEX ? "requant: these inputs lead to an index that is out of range"
                                               : "requant: the sizes of the inputs do not fit the model, or each other";
    return status == RQ_OK ? NULL : ORT(api, CreateStatus)(ORT_INVALID_ARGUMENT, cause);
}

static ort_status read_input(const ort_function *api, void *context, size_t index, size_t rank, int64_t *sizes,
                             void **data) {
    void *value, *info;
    size_t count;
    TRY(ORT(api, KernelContext_GetInput)(context, index, &value));
    TRY(ORT(api, GetTensorMutableData)(value, data));
    TRY(ORT(api, GetTensorTypeAndShape)(value, &info));
    ort_status failure = ORT(api, GetDimensionsCount)(info, &count);
    if (!failure) failure = count == rank ? ORT(api, GetDimensions)(info, sizes, rank) : status_of(api, RQ_BAD_SIZES);
    ORT(api, ReleaseTensorTypeAndShapeInfo)(info);
    return failure;
}

static ort_status make_output(const ort_function *api, void *context, size_t index, size_t rank, const int64_t *sizes,
                              void **data) {
    void *value;
    TRY(ORT(api, KernelContext_GetOutput)(context, index, sizes, rank, &value));
    return ORT(api, GetTensorMutableData)(value, data);
}

/* The workspace is a last output, which nothing reads. */
static ort_status compute(void *given, void *context) {
    const rq_kernel *kernel = given;
    const rq_region *region = kernel->region;
    const rq_model *model = region->model;
    const ort_function *api = kernel->api;
    int64_t given_sizes[RQ_MOST_DIMENSIONS], sizes[RQ_MOST_DIMENSIONS], needs[RQ_FIRST_DIMENSION + RQ_MOST_DIMENSIONS];
    void *ports[RQ_MOST_PORTS + 1], *workspace;
    size_t at = 0, port = 0;
    for (; port < region->input_count; at += region->ports[port++].rank)
        TRY(read_input(api, context, port, region->ports[port].rank, given_sizes + at, &ports[port]));
    for (size_t i = 0; i < region->size_count; i++) sizes[i] = given_sizes[region->size_places[i]];
    TRY(status_of(api, model->fit(sizes, needs, NULL)));
    for (size_t i = 0; i < at; i++)
        if (given_sizes[i] != needs[RQ_FIRST_DIMENSION + i]) return status_of(api, RQ_BAD_SIZES);
    for (; port < model->port_count; at += region->ports[port++].rank)
        TRY(make_output(api, context, port - region->input_count, region->ports[port].rank,
                        needs + RQ_FIRST_DIMENSION + at, &ports[port]));
    const int64_t bytes = needs[RQ_WORKSPACE_BYTES] + 64;
    TRY(make_output(api, context, port - region->input_count, 1, &bytes, &workspace));
    ports[port] = sizes;

    shared_run shared = {.kernel = kernel, .helper_bytes = (size_t)needs[RQ_HELPER_BYTES]};
    TRY(status_of(api, rq_open_run(&shared.run, model, aligned(workspace), ports)));
    size_t threaded = 0;
    for (size_t i = 0; i < shared.run.step_count && !threaded; i++) threaded = shared.run.steps[i].threaded;
    if (threaded) TRY(ORT(api, KernelContext_ParallelFor)(context, take_part, MOST_THREADS, 0, &shared));
    return status_of(api, threaded ? shared.status : rq_run_steps(NULL, &shared.run));
}

static ort_status create(const ort_op *op, const ort_function *api, const void *info, void **made) {
    void *allocator;
    TRY(ORT(api, KernelInfoGetAllocator)(info, 0, &allocator));
    ort_status failure = ORT(api, AllocatorAlloc)(allocator, sizeof(rq_kernel), made);
    if (failure) {
        ORT(api, ReleaseAllocator)(allocator);
        return failure;
    }
    *(rq_kernel *)*made = (rq_kernel){(const rq_region *)op, api, allocator};
    requant_prepare_v1(-1);
    return NULL;
}

static void destroy(void *given) {
    const rq_kernel kernel = *(rq_kernel *)given;
    ort_status failure = ORT(kernel.api, AllocatorFree)(kernel.allocator, given);
    if (failure) ORT(kernel.api, ReleaseStatus)(failure);
    ORT(kernel.api, ReleaseAllocator)(kernel.allocator);
}

static const char *name_of(const ort_op *op) { return ((const rq_region *)op)->name; }

static const char *on_the_cpu(const ort_op *op) { return (void)op, NULL; }

/* An input or output that is required, or that lies in ordinary memory. */
static int as_usual(const ort_op *op, size_t index) { return (void)op, (void)index, 0; }

static size_t input_count(const ort_op *op) { return ((const rq_region *)op)->input_count; }

static size_t output_count(const ort_op *op) {
    return ((const rq_region *)op)->model->port_count + 1 - input_count(op);
}

static int input_type(const ort_op *op, size_t index) { return ((const rq_region *)op)->ports[index].type; }

static int output_type(const ort_op *op, size_t index) { return input_type(op, input_count(op) + index); }

#define RQ_CUSTOM_OP \
    {.version = ORT_VERSION, \
     .GetName = name_of, \
     .GetExecutionProviderType = on_the_cpu, \
     .GetInputType = input_type, \
     .GetInputTypeCount = input_count, \
     .GetOutputType = output_type, \
     .GetOutputTypeCount = output_count, \
     .KernelDestroy = destroy, \
     .GetInputCharacteristic = as_usual, \
     .GetOutputCharacteristic = as_usual, \
     .GetInputMemoryType = as_usual, \
     .CreateKernelV2 = create, \
     .KernelComputeV2 = compute}

/* Sessions keep a pointer to the domain, and none says when it is done. So there is one, which lasts. */
static ort_status register_regions(void *options, const ort_base *base, const char *name, const rq_region *regions) {
    static _Atomic(void *) shared;
    const ort_function *api = base->GetApi(ORT_VERSION);
    if (!api) return ORT(base->GetApi(1), CreateStatus)(ORT_FAIL, "requant: these kernels need a newer ONNX Runtime");
    if (!requant_model_count) return NULL;
    if (!atomic_load(&shared)) {
        void *domain, *none = NULL;
        TRY(ORT(api, CreateCustomOpDomain)(name, &domain));
        for (size_t i = 0; i < requant_model_count; i++) TRY(ORT(api, CustomOpDomain_Add)(domain, &regions[i].op));
        if (!atomic_compare_exchange_strong(&shared, &none, domain)) ORT(api, ReleaseCustomOpDomain)(domain);
    }
    return ORT(api, AddCustomOpDomain)(options, atomic_load(&shared));
}
