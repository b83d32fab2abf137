// A block of rows, in the layouts that the products read.

// A tile of this many rows squared stays in a 512 KB L2 cache beside the rows that it reads.
template <class T>
constexpr int kBlockRows = sizeof(T) == 4 ? 192 : 128;
constexpr int kMinBlockRows = 32;
// A block's end may move by this share of its size, to meet the end of a class.
constexpr int kShiftShare = 6;
template <class T>
constexpr int kMaxBlockRows = kBlockRows<T> + 2 * (kBlockRows<T> / kShiftShare);

// All padding is zero.
template <class T>
struct Packed {
  Matrix<T> rows;  // less a centre
  T* panels;       // the same transposed, as [panel][width][kPanel], if it lies across a product
  T* lengths;      // each row's squared length
  T longest;
  // For a source with scales, the matrices hold pairs of bfloat16, and nothing is centred. `rows`
  // and `panels` pair up columns, and `couples` pairs up rows. Row i is scales[i] times its
  // entries.
  Matrix<T> couples;
  T *scales, *inverse_scales;

  static int64_t padded(int64_t size) { return round_up(size, kPanel<T>); }
  static int64_t stride(int64_t width) { return odd_stride<T>(round_up(width, kColumnUnit<T>)); }
  static int64_t entries(Rows<T> source) {
    const int64_t depth = depth_of(source),
                  per_row = stride(depth) + round_up(depth, kLanes<T>) + 1;
    const int64_t for_pairs = source.scales ? stride(source.width) / 2 + 2 : 0;
    return round_up(padded(source.count) * (per_row + for_pairs), kCacheLine);
  }
  // The entries of each of `rows`.
  static int64_t depth_of(Rows<T> source) {
    return source.scales ? round_up(source.width, kPairSpan) / 2 : source.width;
  }

  const T* panel(int64_t first_row, int64_t depth) const {
    return panels + first_row * round_up(depth, kLanes<T>);
  }

  // The rows as they are, with no padding: enough to lie down a tile of dot products.
  void borrow(Rows<T> source) { rows = {const_cast<T*>(source.data), source.width}; }

  // `centre` is padded to whole vectors, or null. Only a gradient reads the couples.
  void fill(T* memory, Rows<T> source, const T* centre, bool with_panels,
            bool with_couples = true) {
    const int64_t room = padded(source.count), depth = depth_of(source);
    rows = {memory, stride(depth)};
    panels = rows[room];
    lengths = panels + room * round_up(depth, kLanes<T>);
    if (source.scales) {
      scales = lengths + room, inverse_scales = scales + room;
      couples = {inverse_scales + room, stride(source.width)};
    }
    longest = 0;
    const int unit = source.scales ? std::max(kColumnUnit<T>, kPairSpan) : kColumnUnit<T>;
    for (int64_t i = 0; i < round_up(source.count, unit); ++i) {
      lengths[i] = sum_lanes<T>(source.scales ? pair_row(source, i, with_couples)
                                              : centre_row(source, i, centre));
      longest = larger(lengths[i], longest);
      if (with_panels && (i + 1) % kLanes<T> == 0) {
        const int64_t first = i + 1 - kLanes<T>, lane = first % kPanel<T>;
        transpose<T>({rows[first], rows.stride}, kLanes<T>, depth,
                     {const_cast<T*>(panel(first - lane, depth)) + lane, kPanel<T>});
      }
    }
  }

 private:
  // These two fill row i, which may be padding, and give the squares of its entries.
  SK_INLINE Vec<T> centre_row(Rows<T> source, int64_t i, const T* centre) {
    const int64_t width = i < source.count ? source.width : 0;
    T* row = rows[i];
    Vec<T> squares{};
    for_vectors<T>(width, [&](int64_t k, auto lanes) SK_LAMBDA {
      Vec<T> entries = load(source.data + i * width + k, lanes);
      if (centre) entries -= load(centre + k);
      store(row + k, entries);
      squares += entries * entries;
    });
    for (int64_t k = round_up(width, kLanes<T>); k < round_up(source.width, kColumnUnit<T>);
         k += kLanes<T>) {
      store(row + k, Vec<T>{});
    }
    return squares;
  }

  SK_INLINE Vec<T> pair_row(Rows<T> source, int64_t i, bool with_couples) {
    Vec<T> squares{};
    if constexpr (sizeof(T) == 4) {
      const int64_t width = i < source.count ? source.width : 0;
      // Powers of two are exact, so they stay with the entries. No product then leaves the range.
      int power;
      const T scale = width && source.scales[i] ? std::frexp(source.scales[i], &power) : 1;
      const T inverse = 1 / scale, *from = source.data + i * width;
      scales[i] = scale, inverse_scales[i] = inverse;
      T *row = rows[i], *couple = couples[pair_of(i)];
      const auto original = [&](int64_t k) SK_LAMBDA {
        const Vec<T> entries = k + kLanes<T> <= width ? load(from + k)
                               : k < width            ? load(from + k, Part{int(width - k)})
                                                      : Vec<T>{};
        squares += entries * entries;
        // Widening and scaling rounded far less than bfloat16 does, so this undoes them exactly.
        const Vec<T> rounded = round_to_bfloat16(entries * inverse);
        if (with_couples)
          store(couple + k, is_second(i) ? pair_up(load(couple + k), rounded) : rounded);
        return rounded;
      };
      for (int64_t k = 0; k < source.width; k += kPairSpan) {
        const Vec<T> first = original(k);
        store(row + k / 2, pair_up(first, original(k + kLanes<T>)));
      }
    }
    return squares;
  }
};

template <class T>
struct Block {
  int64_t begin;  // the place of its first row
  Rows<T> source;
  Packed<T> packed;

  int64_t size() const { return source.count; }
  int64_t end() const { return begin + source.count; }
};
