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

// add(sum, a, b, i, j) of an ordinary product. `j` counts from the start of the panel.
struct Multiply {
  template <class T, class V>
  SK_INLINE V operator()(V sum, T a, V b, int64_t, int) const {
    return sum + a * b;
  }
};

template <int kRows, int kVectors, class T, class Add, class Finish>
SK_INLINE void register_tile(int64_t i, Left<T> left, Matrix<const T> right, int64_t depth,
                             const Add& add, const Finish& finish) {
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
        sums[r][v] = add(sums[r][v], entry, column[v], i + r, v * kLanes<T>);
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

template <int kVectors, class T, class Add, class Finish>
__attribute__((noinline)) void strips(int64_t rows, Left<T> left, Matrix<const T> right,
                                      int64_t depth, NextPanel<T> next, const Add add,
                                      const Finish finish) {
  const int fetches = next.right ? std::min<int>(divide_up(depth * kStripRows, rows), 24) : 0;
  int64_t i = 0;
  for (int64_t k = 0; i + kStripRows <= rows; i += kStripRows) {
    for (int r = 0; next.out.data && r < kStripRows; ++r) prefetch_panel_row<true>(next.out[i + r]);
    for (const int64_t end = std::min(depth, k + fetches); k < end; ++k) {
      prefetch_panel_row<false>(next.right + k * right.stride);
    }
    register_tile<kStripRows, kVectors>(i, left, right, depth, add, finish);
  }
  if ((rows - i) & 4) register_tile<4, kVectors>(i, left, right, depth, add, finish), i += 4;
  if ((rows - i) & 2) register_tile<2, kVectors>(i, left, right, depth, add, finish), i += 2;
  if ((rows - i) & 1) register_tile<1, kVectors>(i, left, right, depth, add, finish);
}

// Calls finish(i, j, what `add` makes of left(i, k) and right[k][j...] over all k) for one panel of
// `right`. `columns` is how many columns remain from the panel's start.
template <class T, class Add, class Finish>
SK_INLINE void panel_product(int64_t rows, int64_t columns, int64_t depth, Left<T> left,
                             Matrix<const T> right, NextPanel<T> next, const Add& add,
                             const Finish& finish) {
  if (columns > kColumnUnit<T>) {
    strips<kPanelVectors>(rows, left, right, depth, next, add, finish);
  } else {
    strips<kPanelVectors / 2>(rows, left, right, depth, next, add, finish);
  }
}

// Adds adjust(i, k, the product's vector there) to each row of `target`, which has no padding.
// add_at(k) is the `add` of the panel that starts at column k.
template <class T, class AddAt, class Adjust>
SK_INLINE void add_product(Matrix<T> target, int64_t rows, int64_t depth, Left<T> left,
                           Matrix<const T> right, const AddAt& add_at, const Adjust& adjust) {
  for (int64_t k = 0; k < target.stride; k += kPanel<T>) {
    const int64_t left_over = target.stride - k;
    const Matrix<T> out{target.data + k, target.stride};
    const Matrix<const T> panel{right.data + k, right.stride};
    if (left_over < kPanel<T>) {
      return panel_product(rows, left_over, depth, left, panel, {}, add_at(k),
                           [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
                             add_to_row(out[i], at, left_over, adjust(i, k + at, sum));
                           });
    }
    NextPanel<T> next;
    if (left_over > kPanel<T>) next = {panel.data + kPanel<T>, {out.data + kPanel<T>, out.stride}};
    strips<kPanelVectors>(rows, left, panel, depth, next, add_at(k),
                          [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
                            store(out[i] + at, load(out[i] + at) + adjust(i, k + at, sum));
                          });
  }
}
