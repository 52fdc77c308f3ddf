/* 128-bit vectors, which every 64-bit CPU has: SSE2 or NEON. */
#define LANES 4
#define KERNELS kernels_baseline
#include "build.h"
