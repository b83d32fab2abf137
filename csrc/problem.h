// The plain types that pass between the Python bindings and the kernels of each instruction set.
// simkernels/backends/contract.py says what each kernel computes.
#pragma once

#include <cstdint>
#include <memory>

#include "threads.h"

namespace simkernels {

enum class Kind { kDot, kSquaredDistance, kDistance, kRbf };
enum class Reduction { kSum, kMax, kLogSumExp };

using Bfloat16 = uint16_t;  // the high half of a float

struct Phi {
  Kind kind;
  double gain, decay;
};

template <class T>
struct Rows {
  const T* data;  // [count, width]
  int64_t count, width;
  T* grad;  // [count, width] and added to, or null
  // [count] if each row is this multiple of bfloat16 numbers, which the products then take.
  const T* scales = nullptr;

  Rows slice(Range range) const {
    const int64_t skip = range.begin * width;
    return {data + skip, range.size(), width, grad ? grad + skip : nullptr,
            scales ? scales + range.begin : nullptr};
  }
};

struct Classes {
  const int64_t* offsets;  // [count + 1], rising from 0 to the number of rows
  int64_t count;
  Range operator[](int64_t c) const { return {offsets[c], offsets[c + 1]}; }
};

// One side of a comparison.
template <class T>
struct Batch {
  Rows<T> rows;
  Classes classes;
  const int64_t* labels;  // [classes.count], ascending
};

template <class T>
struct Columns {
  const Batch<T>* const* sides;  // [count], where null stands for the side of the rows
  int64_t count;
};

struct PerClass {
  const double* values;  // [K], or null if all classes have the `common` one
  double common;
  double operator[](int64_t c) const { return values ? values[c] : common; }
};

struct PairWeights {
  PerClass own, row, column;
  bool with_self;
};

template <class T>
struct Table {
  Range panel;
  T* values;         // [K, panel.size()]
  int32_t* winners;  // the same shape, for kMax
};

// Raw values of the pairs i <= j, kept between two passes over the same rows.
template <class T>
struct Memo {
  T* raw = nullptr;  // [count, count], or null to keep nothing
  bool is_filled = false;
};

template <class T>
struct Gathered {
  const int64_t* order;  // [count] distinct rows of the source, or null for all of them in order
  T* rows;               // [count, width], or the source itself, which is then only checked
  T* inverse_lengths;    // [count], or null if the rows keep their length
  int64_t count, width;
};

struct Factoring {
  double jitter, weight, min_pivot;
  bool of_covariance;
};

// What each row's values are clamped to.
struct Bounds {
  const double *low, *high;
};

// Row i has the bands from starts[i] to starts[i + 1], and at least one.
struct Bands {
  const int64_t *starts, *levels;
  Bounds bounds;
  int64_t level_count;
};

constexpr int kChunkPairs = 32;

template <class T>
struct alignas(64) Chunk {
  int32_t columns[kChunkPairs];
  T values[kChunkPairs];
};

// One row's pairs. All its chunks but the last are full.
struct Chain {
  int32_t last = 0, size = 0;
};

// Rows gain pairs in any order, so each has a chain of chunks.
template <class T>
struct PairList {
  std::unique_ptr<Chain[]> chains;     // [rows]
  std::unique_ptr<Chunk<T>[]> chunks;  // [capacity]
  std::unique_ptr<int32_t[]> earlier;  // [capacity]: the chunk before each in its chain
  int64_t rows, columns, capacity, used;
  bool is_whole;  // whether every pair so far has fitted
};

template <class T>
struct Kernels {
  bool (*gather)(Team, const T* source, Gathered<T>, T* zeros);  // whether all rows are finite
  bool (*gather_bfloat16)(Team, const Bfloat16* source, Gathered<T>, T* zeros);
  void (*scatter)(Team, const T* grad, T scale, Gathered<T>, T* source_grad);
  void (*pairwise)(Team, Rows<T> x, const Rows<T>* y, Phi, T* values);
  void (*pairwise_grad)(Team, Rows<T> x, const Rows<T>* y, Phi, const T* values, const T* upstream);
  void (*row_reduce)(Team, Rows<T>, Classes, Phi, Reduction, Memo<T>, T* values);
  void (*row_reduce_grad)(Team, Rows<T>, Classes, Phi, Reduction, Memo<T>, const T* values,
                          const T* upstream);
  void (*class_reduce)(Team, Rows<T> x, const Rows<T>* y, Classes, Phi, Reduction, Memo<T>,
                       Table<T>);
  void (*class_reduce_grad)(Team, Rows<T> x, const Rows<T>* y, Classes, Phi, Reduction, Memo<T>,
                            Table<T>, const T* upstream);
  double (*sum_total)(Team, Rows<T>, Classes, Phi, PairWeights);
  double (*max_total)(Team, Rows<T>, Classes, Phi, PairWeights);
  double (*cross_total)(Team, Batch<T> x, Batch<T> y, Phi, PairWeights);  // of a sum
  void (*contrast)(Team, Batch<T> x, Columns<T>, double gain, bool mirrored, const T* weights,
                   T* terms);
  void (*ragged_logdet)(Team, Rows<T>, Classes, Phi, Factoring, T* logdets);
  void (*cholesky_logdet)(Team, const T* matrices, int64_t count, int64_t size, double min_pivot,
                          T* logdets, T* inverses);
  void (*pairwise_streamed)(Team, Rows<T> x, Rows<T> y, Phi, T* values);
  void (*excess_sums)(Team, Rows<T> x, Rows<T> y, Phi, Bounds, bool mirrored, double* sums);
  void (*survey)(Team, Rows<T> x, Rows<T> y, Phi, Range rows, Bands, double* sums, PairList<T>*);
  void (*listed_excess_sums)(Team, const PairList<T>*, const int64_t* rows, int64_t count, Bounds,
                             double* sums);
};

struct Target {
  Kernels<float> f32;
  Kernels<double> f64;
};

extern const Target kBaseline;
#if defined(__x86_64__)
extern const Target kAvx2, kAvx512;
#endif

}  // namespace simkernels
