#define LANES 16
#define KERNELS kernels_avx512
#define TARGET "avx512f,avx512dq,avx2,fma"
#include "build.h"
