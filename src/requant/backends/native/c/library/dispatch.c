/* Pick the best path that the CPU has, pack the weights for it once, and run the table. */
#include <stdatomic.h>

#include "library.h"

#if defined(__x86_64__)
#include <cpuid.h>

extern const rq_path rq_plain, rq_avx2, rq_avx_vnni, rq_avx512_vnni;
static const rq_path *const paths[] = {&rq_plain, &rq_avx2, &rq_avx_vnni, &rq_avx512_vnni};

#define HAS_ALL(bits, wanted) (((bits) & (wanted)) == (wanted))

static int cpu_has(int path) {
    unsigned a, b, c, d, saved, unused;
    if (path == 0) return 1;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !HAS_ALL(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0)); /* the registers that the system saves */
    if (!HAS_ALL(saved, 0x6u) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return 0;
    if (path == 2) return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
    unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    return path == 1 || (HAS_ALL(saved, 0xE6u) && HAS_ALL(b, avx512) && (c & bit_AVX512VNNI));
}
#else
extern const rq_path rq_plain, rq_neon, rq_neon_dot;
static const rq_path *const paths[] = {&rq_plain, &rq_neon, &rq_neon_dot};

#if defined(_WIN32)
__declspec(dllimport) int IsProcessorFeaturePresent(unsigned long feature);
static int has_dot_products(void) { return IsProcessorFeaturePresent(43); /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */ }
#elif defined(__APPLE__)
static int has_dot_products(void) { return 1; /* as every Mac with an Arm core does */ }
#else
/* It comes from whichever C library the application has. */
__attribute__((weak, visibility("default"))) unsigned long getauxval(unsigned long type);
static int has_dot_products(void) { return getauxval && (getauxval(16) >> 20 & 1); /* AT_HWCAP, HWCAP_ASIMDDP */ }
#endif

static int cpu_has(int path) { return path < 2 || has_dot_products(); }
#endif

enum { PATH_COUNT = sizeof paths / sizeof *paths, UNPREPARED = -1, PREPARING = -2 };
static atomic_int chosen = UNPREPARED;

/* With a negative `path`, the best one. It gives the path in use, or -1 if the CPU lacks the one that was asked for. */
int requant_prepare_v1(int path) {
    int state = atomic_load(&chosen);
    if (state >= 0) return state;
    if (path >= PATH_COUNT || (path >= 0 && !cpu_has(path))) return -1;
    if (path < 0)
        for (path = PATH_COUNT - 1; !cpu_has(path);) path--;
    state = UNPREPARED;
    if (atomic_compare_exchange_strong(&chosen, &state, PREPARING)) {
        for (const rq_model *model = requant_models; model < requant_models + requant_model_count; model++) {
            rq_context context = {.scratch = model->packed, .packed = model->packed};
            for (size_t i = 0; i < model->step_count; i++) paths[path]->prepare(&model->table->steps[i], &context);
        }
        atomic_store(&chosen, path);
    }
    while ((state = atomic_load(&chosen)) < 0) {
    } /* another thread is packing */
    return state;
}

static void point_at_table(rq_run *run, const rq_model *model, void *workspace, void *const *ports) {
    const rq_table *table = model->own_bytes ? workspace : model->table;
    *run = (rq_run){
        paths[requant_prepare_v1(-1)],
        table->steps,
        model->step_count,
        {(uint8_t *)workspace + model->own_bytes, ports, (uint8_t *)workspace + table->scratch, model->packed}};
}

int rq_open_run(rq_run *run, const rq_model *model, void *workspace, void *const *ports) {
    if (!workspace || (uintptr_t)workspace % 64) return RQ_BAD_ARGUMENT;
    int status = model->own_bytes ? model->fit(ports[model->port_count], NULL, workspace) : RQ_OK;
    if (status == RQ_OK) point_at_table(run, model, workspace, ports);
    return status;
}

int requant_measure_v1(const int64_t *sizes, int64_t *needs) { return requant_models->fit(sizes, needs, NULL); }

/* The steps must be run in order, from the first. */
int requant_run_step_v1(size_t number, void *workspace, void *const *ports) {
    rq_run run;
    int status = number ? RQ_OK : rq_open_run(&run, requant_models, workspace, ports);
    if (status != RQ_OK) return status;
    point_at_table(&run, requant_models, workspace, ports);
    run.steps += number, run.step_count = 1;
    return rq_run_steps(NULL, &run);
}

int requant_run_v1(rq_team *team, void *workspace, void *const *ports) {
    rq_run run;
    int status = (uintptr_t)team % 8 ? RQ_BAD_ARGUMENT : rq_open_run(&run, requant_models, workspace, ports);
    return status == RQ_OK ? rq_run_steps(team, &run) : status;
}
