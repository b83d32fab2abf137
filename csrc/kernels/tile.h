// All pairs between two blocks of rows: their raw values, and the gradient from their weights.

// One direction of a tile: the columns of `matrix` are the rows of `kept`.
template <class T>
struct Side {
  const Block<T>& reduced;
  const Block<T>& kept;
  Matrix<T> matrix;
};

template <class T>
class Tile {
 public:
  // Entry (i, j) is about row i of `down` and row j of `across`. Padding holds anything.
  Matrix<T> matrix;
  const Block<T>*down, *across;

  void start(const Block<T>& first, const Block<T>& second, Phi phi) {
    down = &first, across = &second, phi_ = phi;
    matrix = shaped(matrix_memory_, first, second);
    is_direct_ = is_packed_directly_ = false;
  }

  bool is_diagonal() const { return down == across; }

  // Fills `matrix` with raw values.
  void compute() {
    product();
    if (phi_.kind == Kind::kDot) return;
    set_diagonal(kInfinity<T>);
    if (has_close_pair()) {
      is_direct_ = true;
      direct_product();
    }
    set_diagonal(0);
  }

  // The same, through a memo of this many rows. It is read by pair and not by tile, since the
  // number of threads, and with it the blocks, may have changed since it was filled.
  void compute(Memo<T> memo, int64_t count) {
    if (!memo.raw) return compute();
    T* corner = memo.raw + down->begin * count + across->begin;
    if (!memo.is_filled) {
      compute();
      return copy_rows<T>({matrix.data, matrix.stride}, down->size(), across->size(),
                          {corner, count});
    }
    copy_rows<T>({corner, count}, down->size(), across->size(), matrix);
    if (is_diagonal()) mirror(matrix, down->size());
    if (phi_.kind == Kind::kDot) return;
    set_diagonal(kInfinity<T>);
    is_direct_ = has_close_pair();
    set_diagonal(0);
  }

  // In place of compute(), for blocks that were packed with no centre. It needs no lengths.
  void compute_uncentred() {
    phi_.kind == Kind::kDot ? product() : differences(down->packed, across->packed);
  }

  // In place of compute(), for a caller that has the pairs' values already.
  void assume_nearest(double squared_distance) {
    is_direct_ = phi_.kind != Kind::kDot && !(squared_distance >= trusted());
  }

  void set_diagonal(T value) {
    for (int64_t i = 0; is_diagonal() && i < down->size(); ++i) matrix[i][i] = value;
  }

  // Sets each vector of `matrix` to change(i, j, lanes, vector).
  template <class Change>
  SK_INLINE void update(Change change) {
    const int64_t rows = down->size(), columns = across->size();
    for (int64_t i = 0; i < rows; ++i) {
      T* row = matrix[i];
      for_vectors<T>(columns, [&](int64_t j, auto lanes) SK_LAMBDA {
        store(row + j, change(i, j, lanes, load(row + j)));
      });
    }
  }

  void apply_phi() {
    with_phi<T>(phi_, [&](auto phi) {
      update([=](int64_t, int64_t, auto, Vec<T> raw) SK_LAMBDA { return phi.value(raw); });
    });
  }

  // The same, with a copy in `to`, which has no padding.
  void apply_phi(Matrix<T> to) {
    with_phi<T>(phi_, [&](auto phi) {
      update([=](int64_t i, int64_t j, auto lanes, Vec<T> raw) SK_LAMBDA {
        const Vec<T> value = phi.value(raw);
        store(to[i] + j, value, lanes);
        return value;
      });
    });
  }

  void apply_exp_of_phi() {
    with_phi<T>(phi_, [&](auto phi) {
      update([=](int64_t, int64_t, auto, Vec<T> raw)
                 SK_LAMBDA { return exp_lanes<T>(phi.value(raw)); });
    });
  }

  Side<T> side() const { return {*down, *across, matrix}; }

  // A second matrix, of the transposed shape.
  Matrix<T> spare() { return shaped(spare_memory_, *across, *down); }

  // The other direction, in the spare matrix.
  Side<T> flipped_side() {
    const Side<T> flipped{*across, *down, spare()};
    transpose(matrix, down->size(), across->size(), flipped.matrix);
    return flipped;
  }

  // Adds the rows' gradients, once `matrix` holds each pair's upstream gradient times its slope.
  // On the diagonal it must be symmetric, since only one direction is taken there.
  void add_gradient() {
    if (!down->source.grad && !across->source.grad) return;
    const int64_t rows = down->size(), columns = across->size();
    T* row_sums = sums_memory_.reserve(Packed<T>::padded(rows) + Packed<T>::padded(columns));
    T* column_sums = row_sums + Packed<T>::padded(rows);
    std::fill(row_sums, column_sums + Packed<T>::padded(columns), T(0));
    if (phi_.kind != Kind::kDot) set_diagonal(0);
    if constexpr (sizeof(T) == 4) {
      if (down->source.scales && !is_direct_) {
        return rounded_.add_gradient(matrix, *down, *across, phi_, row_sums, column_sums);
      }
    }
    if (phi_.kind != Kind::kDot && !is_direct_) add_sums(row_sums, column_sums);
    if (is_direct_) pack_directly();
    const Packed<T>& first = is_direct_ ? direct_down_ : down->packed;
    const Packed<T>& second = is_direct_ ? direct_across_ : across->packed;
    add_side(down->source, first, second, columns, {matrix.data, matrix.stride, 1}, row_sums);
    if (is_diagonal()) return;
    add_side(across->source, second, first, rows, {matrix.data, 1, matrix.stride}, column_sums);
  }

 private:
  static Matrix<T> shaped(Buffer<T>& memory, const Block<T>& rows, const Block<T>& columns) {
    const int64_t stride = odd_stride<T>(round_up(columns.size(), kColumnUnit<T>));
    return {memory.reserve(round_up(rows.size(), kPairSpan) * stride), stride};
  }

  T trusted() const {
    return trusted_squared_distance(phi_, down->packed.longest + across->packed.longest);
  }

  // matrix = base(i, j) + factor(i, j) * (the sum that `add` takes along the rows).
  template <class Add, class Factor, class Base>
  SK_INLINE void fill(const Packed<T>& first, const Packed<T>& second, int64_t width, Add add,
                      Factor factor, Base base) {
    const int64_t columns = across->size();
    const int64_t depth = divide_up(width, divide_up(width, kPanelDepth));
    for (int64_t k = 0; k < width; k += depth) {
      for (int64_t j = 0; j < columns; j += kPanel<T>) {
        const int64_t rows = is_diagonal() ? std::min(columns, j + kPanel<T>) : down->size();
        const Matrix<T> out{matrix.data + j, matrix.stride};
        const T* next =
            j + kPanel<T> < columns ? second.panel(j + kPanel<T>, width) + k * kPanel<T> : nullptr;
        panel_product<T>(rows, columns - j, std::min(depth, width - k),
                         {first.rows.data + k, first.rows.stride, 1},
                         {second.panel(j, width) + k * kPanel<T>, kPanel<T>}, {next, {}}, add,
                         [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
                           store(out[i] + at, (k ? load(out[i] + at) : base(i, j + at)) +
                                                  factor(i, j + at) * sum);
                         });
      }
    }
    if (is_diagonal()) mirror(matrix, columns);
  }

  void product() {
    const Packed<T>&first = down->packed, &second = across->packed;
    const int64_t width = Packed<T>::depth_of(down->source);
    const bool is_dot = phi_.kind == Kind::kDot;
    const T factor = is_dot ? 1 : -2;
    const auto base = [is_dot, of_i = first.lengths, of_j = second.lengths](int64_t i, int64_t j)
                          SK_LAMBDA { return is_dot ? Vec<T>{} : of_i[i] + load(of_j + j); };
    if constexpr (sizeof(T) == 4) {
      const auto scaled = [factor, of_i = first.scales, of_j = second.scales](int64_t i, int64_t j)
                              SK_LAMBDA { return factor * of_i[i] * load(of_j + j); };
      if (down->source.scales) return fill(first, second, width, MultiplyPairs{}, scaled, base);
    }
    fill(
        first, second, width, Multiply{}, [=](int64_t, int64_t) SK_LAMBDA { return factor; }, base);
  }

  void direct_product() {
    pack_directly();
    differences(direct_down_, direct_across_);
  }

  void differences(const Packed<T>& first, const Packed<T>& second) {
    fill(
        first, second, down->source.width,
        [](Vec<T> sum, T a, Vec<T> b, int64_t, int) SK_LAMBDA { return sum + (a - b) * (a - b); },
        [](int64_t, int64_t) SK_LAMBDA { return T(1); },
        [](int64_t, int64_t) SK_LAMBDA { return Vec<T>{}; });
  }

  // Centring rounds the rows, so exact differences need them as they came.
  void pack_directly() {
    if (std::exchange(is_packed_directly_, true)) return;
    Rows<T> first = down->source, second = across->source;
    first.scales = second.scales = nullptr;
    T* memory = direct_memory_.reserve(Packed<T>::entries(first) + Packed<T>::entries(second));
    direct_down_.fill(memory, first, nullptr, is_diagonal());
    direct_across_ = direct_down_;
    if (!is_diagonal())
      direct_across_.fill(memory + Packed<T>::entries(first), second, nullptr, true);
  }

  // A NaN counts as close, since lengths can overflow where differences do not.
  bool has_close_pair() const {
    const T limit = trusted();
    Mask<T> far = ~Mask<T>{};
    for (int64_t i = 0; i < down->size(); ++i) {
      const T* row = matrix[i];
      for_vectors<T>(across->size(), [&](int64_t j, auto lanes) SK_LAMBDA {
        far &= keep(lanes, load(row + j), limit) >= limit;
      });
    }
    return largest_lane<Int<T>>(far) == 0;  // a true lane is -1
  }

  void add_sums(T* row_sums, T* column_sums) const {
    const int64_t rows = down->size(), columns = across->size();
    for (int64_t i = 0; i < rows; ++i) {
      const T* row = matrix[i];
      Vec<T> sum{};
      for_vectors<T>(columns, [&](int64_t j, auto lanes) SK_LAMBDA {
        const Vec<T> weights = keep(lanes, load(row + j), T(0));
        sum += weights;
        store(column_sums + j, load(column_sums + j) + weights);
      });
      row_sums[i] = sum_lanes<T>(sum);
    }
  }

  // grad_i += (the sum over j of weight(i, j) * other_j) - sums_i * own_i
  void add_side(Rows<T> target, const Packed<T>& own, const Packed<T>& other, int64_t others,
                Left<T> weights, const T* sums) const {
    if (!target.grad) return;
    const Matrix<T> anchors = own.rows;
    const auto add_with = [&](auto add_at) {
      add_product<T>({target.grad, target.width}, target.count, others, weights,
                     {other.rows.data, other.rows.stride}, add_at,
                     [=](int64_t i, int64_t k, Vec<T> sum)
                         SK_LAMBDA { return sum - sums[i] * load(anchors[i] + k); });
    };
    if (!is_direct_) return add_with([](int64_t) { return Multiply{}; });
    add_with([=](int64_t k) {
      return [=](Vec<T> sum, T weight, Vec<T> row, int64_t i, int at)
                 SK_LAMBDA { return sum + weight * (row - load(anchors[i] + k + at)); };
    });
  }

  Phi phi_;
  bool is_direct_, is_packed_directly_;
  Packed<T> direct_down_, direct_across_;
  RoundedWeights rounded_;
  Buffer<T> matrix_memory_, spare_memory_, sums_memory_, direct_memory_;
};
