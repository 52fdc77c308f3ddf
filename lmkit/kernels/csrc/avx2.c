#define LANES 8
#define KERNELS kernels_avx2
#define TARGET "avx2,fma"
#include "build.h"
