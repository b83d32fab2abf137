// All pairs between two blocks of rows: their raw values, and the gradient from their weights.

// A block's rows in the layouts that the products read. All padding is zero.
template <class T>
struct Packed {
  Matrix<T> rows;  // less a centre
  T* panels;       // the same transposed, as [panel][width][kPanel], if it lies across a product
  T* lengths;      // each row's squared length
  T longest;

  static int64_t padded(int64_t size) { return round_up(size, kPanel<T>); }
  static int64_t stride(int64_t width) { return odd_stride<T>(round_up(width, kColumnUnit<T>)); }
  static int64_t entries(Rows<T> source) {
    const int64_t per_row = stride(source.width) + round_up(source.width, kLanes<T>) + 1;
    return round_up(padded(source.count) * per_row, kCacheLine);
  }

  const T* panel(int64_t first_row, int64_t width) const {
    return panels + first_row * round_up(width, kLanes<T>);
  }

  // The rows as they are, with no padding: enough to lie down a tile of dot products.
  void borrow(Rows<T> source) { *this = {{const_cast<T*>(source.data), source.width}, {}, {}, 0}; }

  // `centre` is padded to whole vectors, or null.
  void fill(T* memory, Rows<T> source, const T* centre, bool with_panels) {
    const int64_t size = source.count, width = source.width, depth = round_up(width, kLanes<T>);
    rows = {memory, stride(width)};
    panels = rows[padded(size)];
    lengths = panels + padded(size) * depth;
    longest = 0;
    for (int64_t i = 0; i < round_up(size, kColumnUnit<T>); ++i) {
      Vec<T> squares{};
      T* row = rows[i];
      if (i < size) {
        for_vectors<T>(width, [&](int64_t k, auto lanes) SK_LAMBDA {
          Vec<T> entries = load(source.data + i * width + k, lanes);
          if (centre) entries -= load(centre + k);
          store(row + k, entries);
          squares += entries * entries;
        });
      }
      for (int64_t k = i < size ? depth : 0; k < round_up(width, kColumnUnit<T>); k += kLanes<T>) {
        store(row + k, Vec<T>{});
      }
      lengths[i] = sum_lanes<T>(squares);
      longest = larger(lengths[i], longest);
      if (with_panels && (i + 1) % kLanes<T> == 0) {
        const int64_t first = i + 1 - kLanes<T>, lane = first % kPanel<T>;
        transpose<T>({rows[first], rows.stride}, kLanes<T>, width,
                     {panels + (first - lane) * depth + lane, kPanel<T>});
      }
    }
  }
};

template <class T>
struct Block {
  int64_t begin;  // the place of its first row
  Rows<T> source;
  Packed<T> centred;

  int64_t size() const { return source.count; }
  int64_t end() const { return begin + source.count; }
};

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
    if (phi_.kind != Kind::kDot) {
      set_diagonal(0);
      if (!is_direct_) add_sums(row_sums, column_sums);
    }
    if (is_direct_) pack_directly();
    const Packed<T>& first = is_direct_ ? direct_down_ : down->centred;
    const Packed<T>& second = is_direct_ ? direct_across_ : across->centred;
    add_side(down->source, first, second, columns, {matrix.data, matrix.stride, 1}, row_sums);
    if (is_diagonal()) return;
    add_side(across->source, second, first, rows, {matrix.data, 1, matrix.stride}, column_sums);
  }

 private:
  static Matrix<T> shaped(Buffer<T>& memory, const Block<T>& rows, const Block<T>& columns) {
    const int64_t stride = odd_stride<T>(round_up(columns.size(), kColumnUnit<T>));
    return {memory.reserve(round_up(rows.size(), kLanes<T>) * stride), stride};
  }

  T trusted() const {
    return trusted_squared_distance(phi_, down->centred.longest + across->centred.longest);
  }

  // matrix = base(i, j) + factor * (the sum over the width of term).
  template <class Term, class Base>
  SK_INLINE void fill(const Packed<T>& first, const Packed<T>& second, Term term, T factor,
                      Base base) {
    const int64_t width = down->source.width, columns = across->size();
    const int64_t depth = divide_up(width, divide_up(width, kPanelDepth));
    for (int64_t k = 0; k < width; k += depth) {
      for (int64_t j = 0; j < columns; j += kPanel<T>) {
        const int64_t rows = is_diagonal() ? std::min(columns, j + kPanel<T>) : down->size();
        const Matrix<T> out{matrix.data + j, matrix.stride};
        const T* next =
            j + kPanel<T> < columns ? second.panel(j + kPanel<T>, width) + k * kPanel<T> : nullptr;
        panel_product<T>(rows, columns - j, std::min(depth, width - k),
                         {first.rows.data + k, first.rows.stride, 1},
                         {second.panel(j, width) + k * kPanel<T>, kPanel<T>}, {next, {}}, term,
                         [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
                           store(out[i] + at,
                                 (k ? load(out[i] + at) : base(i, j + at)) + factor * sum);
                         });
      }
    }
    if (is_diagonal()) mirror(matrix, columns);
  }

  void product() {
    const T *first = down->centred.lengths, *second = across->centred.lengths;
    const bool is_dot = phi_.kind == Kind::kDot;
    fill(down->centred, across->centred, Multiply{}, is_dot ? 1 : -2,
         [=](int64_t i, int64_t j)
             SK_LAMBDA { return is_dot ? Vec<T>{} : first[i] + load(second + j); });
  }

  void direct_product() {
    pack_directly();
    fill(
        direct_down_, direct_across_,
        [](T a, Vec<T> b, int64_t, int) SK_LAMBDA { return (a - b) * (a - b); }, 1,
        [](int64_t, int64_t) SK_LAMBDA { return Vec<T>{}; });
  }

  // Centring rounds the rows, so exact differences need them as they came.
  void pack_directly() {
    if (std::exchange(is_packed_directly_, true)) return;
    const int64_t first = Packed<T>::entries(down->source);
    T* memory = direct_memory_.reserve(first + Packed<T>::entries(across->source));
    direct_down_.fill(memory, down->source, nullptr, is_diagonal());
    direct_across_ = direct_down_;
    if (!is_diagonal()) direct_across_.fill(memory + first, across->source, nullptr, true);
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
    const int64_t width = target.width;
    for (int64_t k = 0; target.grad && k < width; k += kPanel<T>) {
      const Matrix<T> grad{target.grad + k, width}, anchors{own.rows.data + k, own.rows.stride};
      const Matrix<const T> right{other.rows.data + k, other.rows.stride};
      const int64_t left_over = width - k;
      NextPanel<T> next;
      if (left_over > kPanel<T>) next = {right.data + kPanel<T>, {grad.data + kPanel<T>, width}};
      const auto finish = [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
        add_to_row(grad[i], at, left_over, sum - sums[i] * load(anchors[i] + at));
      };
      if (is_direct_) {
        const auto term = [=](T weight, Vec<T> row, int64_t i, int at)
                              SK_LAMBDA { return weight * (row - load(anchors[i] + at)); };
        panel_product(target.count, left_over, others, weights, right, next, term, finish);
      } else {
        panel_product(target.count, left_over, others, weights, right, next, Multiply{}, finish);
      }
    }
  }

  Phi phi_;
  bool is_direct_, is_packed_directly_;
  Packed<T> direct_down_, direct_across_;
  Buffer<T> matrix_memory_, spare_memory_, sums_memory_, direct_memory_;
};
