/* What is built only once: the choice among the builds of the kernels, and the spare team of threads. */
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "kernels.h"

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

const Kernels *kernels_for(const char *instructions) {
#ifdef __x86_64__
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(instructions, "avx512") && avx2 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq"))
        return &kernels_avx512;
    if (!strcmp(instructions, "avx2") && avx2) return &kernels_avx2;
#endif
    return strcmp(instructions, "baseline") ? NULL : &kernels_baseline;
}

void start_idle_team(void) {
#ifdef _OPENMP
#pragma omp parallel num_threads(omp_get_num_procs() + 1)
    {
#pragma omp barrier
    }
#endif
}
