// Vectors of the target's width, in the extensions that GCC and Clang share.

#define SK_INLINE inline __attribute__((always_inline))
#define SK_LAMBDA __attribute__((always_inline))
#define SK_UNROLL _Pragma("GCC unroll 16")

template <class T>
struct Simd {
  typedef T Vec __attribute__((vector_size(SK_VECTOR_BYTES)));
  typedef T Unaligned __attribute__((vector_size(SK_VECTOR_BYTES), aligned(sizeof(T)), may_alias));
};

template <class T>
using Vec = typename Simd<T>::Vec;
// An integer as wide as T, so that the two kinds of vector share their masks.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using Mask = Vec<Int<T>>;

template <class T>
constexpr int kLanes = SK_VECTOR_BYTES / sizeof(T);
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
SK_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename Simd<T>::Unaligned*>(from);
}

template <class T>
SK_INLINE void store(T* to, Vec<T> vector) {
  *reinterpret_cast<typename Simd<T>::Unaligned*>(to) = vector;
}

template <class T>
SK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class V>
SK_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// The lanes of a vector that lie inside a row: all of them, or the first `count` at the row's end.
struct Whole {};
struct Part {
  int count;
};

// Calls step(start, lanes) for each vector of a row.
template <class T, class Step>
SK_INLINE void for_vectors(int64_t size, Step step) {
  int64_t start = 0;
  for (; start + kLanes<T> <= size; start += kLanes<T>) step(start, Whole{});
  if (start < size) step(start, Part{static_cast<int>(size - start)});
}

// Calls use(flag as a type), so that it is known at compile time inside the loops.
template <class Use>
SK_INLINE void with_flag(bool flag, Use use) {
  flag ? use(std::true_type{}) : use(std::false_type{});
}

template <class T>
SK_INLINE Mask<T> lane_numbers() {
  Mask<T> numbers{};
  SK_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// `vector`, with `filler` in the lanes past the row's end.
template <class T>
SK_INLINE Vec<T> keep(Whole, Vec<T> vector, T) {
  return vector;
}
template <class T>
SK_INLINE Vec<T> keep(Part lanes, Vec<T> vector, T filler) {
  return lane_numbers<T>() < lanes.count ? vector : splat(filler);
}

// Loads and stores for rows that have no padding.
template <class T>
SK_INLINE Vec<T> load(const T* from, Whole) {
  return load(from);
}
template <class T>
SK_INLINE void store(T* to, Vec<T> vector, Whole) {
  store(to, vector);
}
template <class T>
__attribute__((noinline)) Vec<T> load(const T* from, Part lanes) {
  Vec<T> vector{};
  SK_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < lanes.count) vector[lane] = from[lane];
  }
  return vector;
}
template <class T>
__attribute__((noinline)) void store(T* to, Vec<T> vector, Part lanes) {
  SK_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < lanes.count) to[lane] = vector[lane];
  }
}

// Adds the vector at `at` to a row that has no padding. It makes no call, so that a product's sums
// stay in their registers.
template <class T>
SK_INLINE void add_to_row(T* row, int at, int64_t size, Vec<T> vector) {
  if (at + kLanes<T> <= size) return store(row + at, load(row + at) + vector);
  alignas(SK_VECTOR_BYTES) T lanes[kLanes<T>];
  store(lanes, vector);
  _Pragma("GCC unroll 1") for (int64_t k = at; k < size; ++k) row[k] += lanes[k - at];
}

// With a and b cut into runs of kRun lanes: the even runs of both, interleaved, or the odd ones.
template <class T, int kRun, bool kOdd, int... kLane>
SK_INLINE Vec<T> interleave(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
#define SK_SOURCE ((kLane & kRun ? kLanes<T> + kLane - kRun : kLane) + (kOdd ? kRun : 0))...
#if defined(__clang__)
  return __builtin_shufflevector(a, b, SK_SOURCE);
#else
  return __builtin_shuffle(a, b, Mask<T>{SK_SOURCE});
#endif
#undef SK_SOURCE
}

template <class T>
using LaneSequence = std::make_integer_sequence<int, kLanes<T>>;

template <class T, int kRun = kLanes<T> / 2>
SK_INLINE T sum_lanes(Vec<T> vector) {
  if constexpr (kRun == 0) {
    return vector[0];
  } else {
    return sum_lanes<T, kRun / 2>(vector +
                                  interleave<T, kRun, true>(vector, vector, LaneSequence<T>{}));
  }
}

template <class T>
SK_INLINE T largest_lane(Vec<T> vector) {
  T largest = vector[0];
  SK_UNROLL for (int lane = 1; lane < kLanes<T>; ++lane) largest = larger<T>(vector[lane], largest);
  return largest;
}

// A square of kLanes x kLanes entries in registers.
template <class T>
struct Square {
  Vec<T> rows[kLanes<T>];

  SK_INLINE void read(const T* from, int64_t stride) {
    SK_UNROLL for (int r = 0; r < kLanes<T>; ++r) rows[r] = load(from + r * stride);
  }
  SK_INLINE void write(T* to, int64_t stride) const {
    SK_UNROLL for (int r = 0; r < kLanes<T>; ++r) store(to + r * stride, rows[r]);
  }
  template <int kRun = kLanes<T> / 2>
  SK_INLINE void transpose() {
    if constexpr (kRun > 0) {
      SK_UNROLL for (int r = 0; r < kLanes<T>; ++r) {
        if (r & kRun) continue;
        const Vec<T> a = rows[r], b = rows[r + kRun];
        rows[r] = interleave<T, kRun, false>(a, b, LaneSequence<T>{});
        rows[r + kRun] = interleave<T, kRun, true>(a, b, LaneSequence<T>{});
      }
      transpose<kRun / 2>();
    }
  }
};

template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
template <class T>
using Bits = Vec<std::make_unsigned_t<Int<T>>>;

constexpr double kLog2 = 0.6931471805599453;

// The coefficients of 2^r for |r| <= 1/2, lowest first.
template <class T>
constexpr auto power_series() {
  if constexpr (sizeof(T) == 4) {  // a minimax fit, off by at most 1e-7
    return std::array<T, 6>{
        1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647296};
  } else {
    std::array<T, 14> taylor{1};
    for (size_t k = 1; k < taylor.size(); ++k) taylor[k] = taylor[k - 1] * kLog2 / k;
    return taylor;
  }
}

// 2^(rate x) for powers below about 115. It gives 0 in place of a denormal, and lets NaN through.
template <class T>
SK_INLINE Vec<T> exp2_lanes(Vec<T> x, T rate) {
  // Adding this leaves the nearest integer, plus the exponent's bias, in the low bits.
  constexpr T kRounder = T(3ull << (kMantissaBits<T> - 1)) + kExponentBias<T>;
  constexpr auto kSeries = power_series<T>();
  const Vec<T> rounded = x * rate + kRounder, r = x * rate - (rounded - kRounder);
  Vec<T> series = splat(kSeries.back());
  SK_UNROLL for (int k = kSeries.size() - 2; k >= 0; --k) series = series * r + kSeries[k];
  const Vec<T> result = series * (Vec<T>)((Bits<T>)rounded << kMantissaBits<T>);
  return rounded < kRounder - kExponentBias<T> + 2 ? Vec<T>{} : result;
}

template <class T>
SK_INLINE Vec<T> exp_lanes(Vec<T> x) {
  return exp2_lanes<T>(x, T(1 / kLog2));
}

// log(x) for positive x. It gives a finite value at 0, and lets NaN through.
template <class T>
SK_INLINE Vec<T> log_lanes(Vec<T> x) {
  // x = m 2^power with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
  const Bits<T> biased = (Bits<T>)(x * T(1.4142135623730951)) >> kMantissaBits<T>;
  const Bits<T> power = biased - kExponentBias<T>;
  const Vec<T> m = (Vec<T>)((Bits<T>)x - (power << kMantissaBits<T>));
  const Vec<T> s = (m - 1) / (m + 1), square = s * s;
  Vec<T> series = x * 0;
  SK_UNROLL for (int k = sizeof(T) == 4 ? 9 : 21; k > 0; k -= 2) {
    series = series * square + T(2.0 / k);
  }
  return s * series + __builtin_convertvector((Mask<T>)power, Vec<T>) * T(kLog2);
}

template <class T>
SK_INLINE Vec<T> sqrt_lanes(Vec<T> x) {
  alignas(SK_VECTOR_BYTES) T lanes[kLanes<T>];
  store(lanes, x);
  _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes<T>; ++lane) {
    lanes[lane] = std::sqrt(lanes[lane]);
  }
  return load(lanes);
}

// A peak that can be subtracted: the -inf of an empty set becomes 0.
template <class T>
SK_INLINE Vec<T> finite_peak(Vec<T> peak) {
  return peak == -kInfinity<T> ? Vec<T>{} : peak;
}

template <class T>
SK_INLINE Vec<T> log_add_exp(Vec<T> a, Vec<T> b) {
  const Vec<T> peak = larger(a, b), shift = finite_peak<T>(peak);
  return peak + log_lanes<T>(exp_lanes<T>(a - shift) + exp_lanes<T>(b - shift));
}
