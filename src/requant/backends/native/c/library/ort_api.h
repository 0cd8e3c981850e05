/* The part of ONNX Runtime's C API that custom ops need. That API is a table of functions whose places never change, so
 * a library needs none of its headers, and links to nothing of it. */
#ifndef RQ_ORT_API_H
#define RQ_ORT_API_H

#include <stddef.h>
#include <stdint.h>

#define ORT_VERSION 18
enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };

/* Null for success. All other objects of the runtime are opaque here. */
typedef struct ort_status *ort_status;
typedef struct ort_op ort_op;

/* The place, name, result and parameters of each function. */
#define ORT_FUNCTIONS(X) \
    X(0, CreateStatus, ort_status, (int code, const char *message)) \
    X(26, CreateCustomOpDomain, ort_status, (const char *name, void **domain)) \
    X(27, CustomOpDomain_Add, ort_status, (void *domain, const ort_op *op)) \
    X(28, AddCustomOpDomain, ort_status, (void *options, void *domain)) \
    X(51, GetTensorMutableData, ort_status, (void *value, void **data)) \
    X(61, GetDimensionsCount, ort_status, (const void *info, size_t *count)) \
    X(62, GetDimensions, ort_status, (const void *info, int64_t *sizes, size_t count)) \
    X(65, GetTensorTypeAndShape, ort_status, (const void *value, void **info)) \
    X(75, AllocatorAlloc, ort_status, (void *allocator, size_t bytes, void **memory)) \
    X(76, AllocatorFree, ort_status, (void *allocator, void *memory)) \
    X(90, KernelContext_GetInput, ort_status, (const void *context, size_t index, void **value)) \
    X(91, KernelContext_GetOutput, ort_status, (void *context, size_t index, const int64_t *, size_t, void **value)) \
    X(93, ReleaseStatus, void, (ort_status status)) \
    X(99, ReleaseTensorTypeAndShapeInfo, void, (void *info)) \
    X(101, ReleaseCustomOpDomain, void, (void *domain)) \
    X(132, ReleaseAllocator, void, (void *allocator)) \
    X(274, KernelContext_ParallelFor, ort_status, \
      (const void *, void (*task)(void *, size_t), size_t, size_t, void *)) \
    X(278, KernelInfoGetAllocator, ort_status, (const void *info, int memory_type, void **allocator))

typedef void (*ort_function)(void);
#define ORT_DECLARE(place, name, result, parameters) \
    enum { ORT_PLACE_##name = place }; \
    typedef result(*ort_##name) parameters;
ORT_FUNCTIONS(ORT_DECLARE)
#define ORT(api, name) ((ort_##name)(api)[ORT_PLACE_##name])

typedef struct {
    const ort_function *(*GetApi)(uint32_t version);
} ort_base;

struct ort_op {
    uint32_t version;
    ort_function CreateKernel;
    const char *(*GetName)(const ort_op *op);
    const char *(*GetExecutionProviderType)(const ort_op *op);
    int (*GetInputType)(const ort_op *op, size_t index);
    size_t (*GetInputTypeCount)(const ort_op *op);
    int (*GetOutputType)(const ort_op *op, size_t index);
    size_t (*GetOutputTypeCount)(const ort_op *op);
    ort_function KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const ort_op *op, size_t index);
    int (*GetOutputCharacteristic)(const ort_op *op, size_t index);
    int (*GetInputMemoryType)(const ort_op *op, size_t index);
    ort_function variadic[4];
    ort_status (*CreateKernelV2)(const ort_op *op, const ort_function *api, const void *info, void **kernel);
    ort_status (*KernelComputeV2)(void *kernel, void *context);
    ort_function optional[7];
};

#endif
