// Aligned scratch memory, and matrices padded to whole vectors.

constexpr int kCacheLine = 64;

constexpr int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

// For memory that is about to be written for the first time. In small pages, faulting in a bank of
// rows takes as long as multiplying it by a batch. NumPy asks for the same from the same size on.
template <class T>
void prefer_huge_pages([[maybe_unused]] T* start, [[maybe_unused]] int64_t count) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = round_up(reinterpret_cast<uintptr_t>(start), kHugePage);
  if (count * sizeof(T) < 2 * kHugePage) return;
  const uintptr_t end = reinterpret_cast<uintptr_t>(start + count) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Grows on demand. Its contents start unset, and are lost when it grows.
template <class T>
class Buffer {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      // Aligning by hand is several times quicker than an aligned allocation.
      memory_.reset(new T[count + kSlack]);
      prefer_huge_pages(memory_.get(), count);
      capacity_ = count;
    }
    T* start = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine / sizeof(T);
#if defined(__SANITIZE_ADDRESS__)
    // The slack, and the room left from a larger request, would hide an overrun.
    if (memory_) ASAN_POISON_MEMORY_REGION(memory_.get(), (capacity_ + kSlack) * sizeof(T));
    ASAN_UNPOISON_MEMORY_REGION(start, count * sizeof(T));
#endif
    return start;
  }

  int64_t capacity() const { return capacity_; }

 private:
  static constexpr int kSlack = kCacheLine / sizeof(T);
  std::unique_ptr<T[]> memory_;
  int64_t capacity_ = 0;
};

constexpr int64_t kMaxReusedBytes = 16 << 20;

// A Buffer that leaves its memory to the thread's next one. The allocator hands blocks of this size
// back to the system, and faulting them in again can take as long as a small batch's whole product.
// Each `Owner` has a spare of its own.
template <class T, class Owner = void>
class ReusedBuffer {
 public:
  ReusedBuffer() : buffer_(std::exchange(spare(), {})) {}
  ReusedBuffer(const ReusedBuffer&) = delete;
  ~ReusedBuffer() {
    const int64_t bytes = buffer_.capacity() * sizeof(T);
    if (bytes <= kMaxReusedBytes && buffer_.capacity() > spare().capacity())
      spare() = std::move(buffer_);
  }
  T* reserve(int64_t count) { return buffer_.reserve(count); }

 private:
  static Buffer<T>& spare() {
    thread_local Buffer<T> kept;
    return kept;
  }
  Buffer<T> buffer_;
};

// A row length that is an odd number of cache lines, so that a column spreads over all cache sets.
template <class T>
constexpr int64_t odd_stride(int64_t columns) {
  constexpr int kLine = kCacheLine / sizeof(T);
  return (divide_up(columns, kLine) | 1) * kLine;
}

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;
  T* operator[](int64_t row) const { return data + row * stride; }
};

template <class T>
void copy_rows(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t i = 0; i < rows; ++i) std::copy_n(from[i], columns, to[i]);
}

// Stores the transpose of `from` in `to`, or adds it. Both must be padded to whole squares.
template <class T, bool kAdd = false>
void transpose(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  for (int64_t i = 0; i < rows; i += kLanes<T>) {
    for (int64_t j = 0; j < columns; j += kLanes<T>) {
      Square<T> square;
      square.read(from[i] + j, from.stride);
      square.transpose();
      if constexpr (kAdd) {
        SK_UNROLL for (int r = 0; r < kLanes<T>; ++r) square.rows[r] += load(to[j + r] + i);
      }
      square.write(to[j] + i, to.stride);
    }
  }
}

// Copies the upper triangle onto the lower, or with kUpwards the lower onto the upper.
template <class T, bool kUpwards = false>
void mirror(Matrix<T> matrix, int64_t size) {
  for (int64_t low = 0; low < size; low += kLanes<T>) {
    for (int64_t high = low; high < size; high += kLanes<T>) {
      const int64_t i = kUpwards ? high : low, j = kUpwards ? low : high;
      Square<T> square;
      square.read(matrix[i] + j, matrix.stride);
      square.transpose();
      if (i == j) {
        SK_UNROLL for (int r = 0; r < kLanes<T>; ++r) {
          const Mask<T> is_copy = kUpwards ? lane_numbers<T>() > r : lane_numbers<T>() < r;
          square.rows[r] = is_copy ? square.rows[r] : load(matrix[i + r] + i);
        }
      }
      square.write(matrix[j] + i, matrix.stride);
    }
  }
}

// One value of type V for each row, with a vector's worth of zeros after the last.
template <class V, class ValueOf>
std::vector<V> per_row(Classes classes, ValueOf value_of_class) {
  std::vector<V> values(classes.offsets[classes.count] + SK_VECTOR_BYTES / sizeof(V));
  for (int64_t c = 0; c < classes.count; ++c) {
    std::fill_n(values.data() + classes[c].begin, classes[c].size(), V(value_of_class(c)));
  }
  return values;
}

template <class T>
std::vector<Int<T>> class_of_each_row(Classes classes) {
  return per_row<Int<T>>(classes, [](int64_t c) { return c; });
}
