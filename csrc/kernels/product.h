// The register tile behind every matrix product here.

// 6 rows x 4 vectors is 24 accumulators: with 4 loads and a broadcast, 29 of 32 registers.
// With 16 registers, 6 x 2 takes 15.
constexpr int kStripRows = 6;
constexpr int kPanelVectors = SK_REGISTERS / 8;

template <class T>
constexpr int kPanel = kLanes<T>* kPanelVectors;
// Columns are padded to half a panel, the narrowest that the register tile comes.
template <class T>
constexpr int kColumnUnit = kPanel<T> / 2;

// A panel this deep takes half of a 32 KB L1 cache with AVX2, and all of it with AVX-512.
constexpr int kPanelDepth = SK_VECTOR_BYTES == 64 ? 128 : 256;

// The left operand: entry (i, k) is data[i * row_step + k * depth_step].
template <class T>
struct Left {
  const T* data;
  int64_t row_step, depth_step;
};

// term(a, b, i, j) of an ordinary product. `j` counts from the start of the panel.
struct Multiply {
  template <class T, class V>
  SK_INLINE V operator()(T a, V b, int64_t, int) const {
    return a * b;
  }
};

template <int kRows, int kVectors, class T, class Term, class Finish>
SK_INLINE void register_tile(int64_t i, Left<T> left, Matrix<const T> right, int64_t depth,
                             const Term& term, const Finish& finish) {
  Vec<T> sums[kRows][kVectors];
  SK_UNROLL for (int r = 0; r < kRows; ++r) {
    SK_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec<T>{};
  }
  const T* a = left.data + i * left.row_step;
  const T* b = right.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) {
    Vec<T> column[kVectors];
    SK_UNROLL for (int v = 0; v < kVectors; ++v) column[v] = load(b + v * kLanes<T>);
    SK_UNROLL for (int r = 0; r < kRows; ++r) {
      const T entry = a[r * left.row_step];
      SK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r][v] += term(entry, column[v], i + r, v * kLanes<T>);
      }
    }
    a += left.depth_step;
    b += right.stride;
  }
  SK_UNROLL for (int r = 0; r < kRows; ++r) {
    SK_UNROLL for (int v = 0; v < kVectors; ++v) finish(i + r, v * kLanes<T>, sums[r][v]);
  }
}

// What the next panel's product will touch. Other cores wrote much of it, and where cores share no
// cache, fetching it ahead saves a tenth of a small batch's time. Either part may be null.
template <class T>
struct NextPanel {
  const T* right = nullptr;
  Matrix<T> out;
};

template <bool kForWriting, class T>
SK_INLINE void prefetch_panel_row(const T* entries) {
  SK_UNROLL for (int byte = 0; byte < kPanelVectors * SK_VECTOR_BYTES; byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(entries) + byte, kForWriting, 2);
  }
}

template <int kVectors, class T, class Term, class Finish>
__attribute__((noinline)) void strips(int64_t rows, Left<T> left, Matrix<const T> right,
                                      int64_t depth, NextPanel<T> next, const Term term,
                                      const Finish finish) {
  const int fetches = next.right ? std::min<int>(divide_up(depth * kStripRows, rows), 24) : 0;
  int64_t i = 0;
  for (int64_t k = 0; i + kStripRows <= rows; i += kStripRows) {
    for (int r = 0; next.out.data && r < kStripRows; ++r) prefetch_panel_row<true>(next.out[i + r]);
    for (const int64_t end = std::min(depth, k + fetches); k < end; ++k) {
      prefetch_panel_row<false>(next.right + k * right.stride);
    }
    register_tile<kStripRows, kVectors>(i, left, right, depth, term, finish);
  }
  if ((rows - i) & 4) register_tile<4, kVectors>(i, left, right, depth, term, finish), i += 4;
  if ((rows - i) & 2) register_tile<2, kVectors>(i, left, right, depth, term, finish), i += 2;
  if ((rows - i) & 1) register_tile<1, kVectors>(i, left, right, depth, term, finish);
}

// Calls finish(i, j, sum over k of term(left(i, k), right[k][j...])) for one panel of `right`.
// `columns` is how many columns remain from the panel's start.
template <class T, class Term, class Finish>
SK_INLINE void panel_product(int64_t rows, int64_t columns, int64_t depth, Left<T> left,
                             Matrix<const T> right, NextPanel<T> next, const Term& term,
                             const Finish& finish) {
  if (columns > kColumnUnit<T>) {
    strips<kPanelVectors>(rows, left, right, depth, next, term, finish);
  } else {
    strips<kPanelVectors / 2>(rows, left, right, depth, next, term, finish);
  }
}
