/* One build of all kernels, for vectors of LANES floats and the instruction set TARGET. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)

#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#include "vector.h"

#include "tiles.h"

#include "rowwise.h"

#include "matmul.h"

#include "attention.h"

#include "step.h"

#include "candidates.h"

#include "linear.h"

#include "muon.h"

#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute pop)
#endif

const Kernels KERNELS = {matmul, attention, attention_step, best_candidates, rotate, dropout_add, activate,
                         cross_entropy, rms_norm, linear, muon};
