// Compiles every kernel for the instruction set that the including file describes.
//
// All shared headers come before the pragma, and the kernels have internal linkage. Otherwise the
// linker could keep an AVX-512 copy of an inline function for a processor that cannot run it.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include <sys/mman.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "../problem.h"

#define SK_QUOTE(text) #text
#define SK_PRAGMA(text) _Pragma(SK_QUOTE(text))
#if defined(SK_FEATURES) && defined(__clang__)
SK_PRAGMA(clang attribute push(__attribute__((target(SK_FEATURES))), apply_to = function))
#elif defined(SK_FEATURES)
#define SK_GCC_TARGET(features) SK_PRAGMA(GCC target(features))
SK_GCC_TARGET(SK_FEATURES)
#endif

namespace simkernels {
namespace {

// Each file uses only those above it.
#include "simd.h"
#include "storage.h"
#include "product.h"
#include "phi.h"
#include "rows.h"
#include "bfloat16.h"
#include "block.h"
#include "links.h"
#include "rounded_weights.h"
#include "tile.h"
#include "walk.h"
#include "sweep.h"
#include "pairwise.h"
#include "stream.h"
#include "survey.h"
#include "closed_sums.h"
#include "row_reduce.h"
#include "winners.h"
#include "class_reduce.h"
#include "max_total.h"
#include "cross_total.h"
#include "contrast.h"
#include "cholesky.h"
#include "column_logdet.h"
#include "covariance.h"
#include "logdet.h"

template <class T>
constexpr Kernels<T> kKernels{
    gather<T, T>,         gather<T, Bfloat16>, scatter<T>,           pairwise<T>,
    pairwise_grad<T>,     row_reduce<T>,       row_reduce_grad<T>,   class_reduce<T>,
    class_reduce_grad<T>, sum_total<T>,        max_total<T>,         cross_total<T>,
    contrast<T>,          ragged_logdet<T>,    cholesky_logdet<T>,   pairwise_streamed<T>,
    excess_sums<T>,       survey<T>,           listed_excess_sums<T>};

}  // namespace

const Target SK_TARGET{kKernels<float>, kKernels<double>};

}  // namespace simkernels

#if defined(SK_FEATURES) && defined(__clang__)
#pragma clang attribute pop
#endif
