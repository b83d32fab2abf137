// logdet(gain Z^T Z + jitter I) for a class with more rows than columns, and its gradient.

template <class T>
class ColumnLogDet {
 public:
  ColumnLogDet(Team team, Cholesky<T>& cholesky)
      : team_(team), cholesky_(cholesky), copies_(team.size()) {}

  // NaN for a block that fails. Otherwise it adds the weighted gradient.
  double solve(Rows<T> rows, double gain, Factoring how) {
    const int64_t width = rows.width;
    const Team team = team_.for_work(double(rows.count) * width * (width + 32) / 4);
    cholesky_.start(width, rows.grad);
    build(team, rows);
    for (int64_t i = 0; gain != 1 && i < width; ++i) {
      scale_row<T>(cholesky_.matrix[i] + i, gain, width - i, cholesky_.matrix[i] + i);
    }
    for (int64_t k = 0; k < width; ++k) cholesky_.diagonal[k] = cholesky_.matrix[k][k] + how.jitter;
    const double logdet = cholesky_.factor(how.min_pivot);
    if (std::isnan(logdet) || !rows.grad) return logdet;
    cholesky_.invert();
    team.for_runs(rows.count, [&](Range run) {
      const int64_t step = divide_up(run.size(), divide_up(run.size() + !run.size(), kChunk));
      for (int64_t first = run.begin; first < run.end; first += step) {
        add_gradient(rows.slice({first, std::min(run.end, first + step)}), 2 * gain * how.weight);
        team.stop_if_asked();
      }
    });
    return logdet;
  }

 private:
  // Two copies of kDepth x kChunk stay in L2 beside the kChunk x kChunk results.
  static constexpr int kChunk = 192, kDepth = 128;

  // The upper triangle. Where it has too few squares to share out, threads also split the rows.
  void build(Team team, Rows<T> rows) {
    const Matrix<T> matrix = cholesky_.matrix;
    const int64_t width = rows.width, side = divide_up(width, kChunk),
                  entries = width * matrix.stride;
    const int64_t parts = std::min(divide_up(2 * team.size(), side * (side + 1)), rows.count);
    T* others = part_memory_.reserve((parts - 1) * entries);
    const auto sums_of = [&](int64_t part) {
      return Matrix<T>{part ? others + (part - 1) * entries : matrix.data, matrix.stride};
    };
    const auto span = [&](int64_t chunk) {
      return Range{chunk * kChunk, std::min(width, (chunk + 1) * kChunk)};
    };
    team.for_each(parts * side * side, [&](int64_t task, int worker) {
      const int64_t part = task % parts, down = task / parts / side, across = task / parts % side;
      if (down > across) return;
      const Rows<T> own = rows.slice({rows.count * part / parts, rows.count * (part + 1) / parts});
      build_square(own, span(down), span(across), sums_of(part), copies_[worker]);
    });
    for (int64_t part = 1; part < parts; ++part) {
      const Matrix<T> sums = sums_of(part);
      for (int64_t i = 0; i < width; ++i) {
        for (int64_t j = i / kLanes<T> * kLanes<T>; j < width; j += kLanes<T>) {
          store(matrix[i] + j, load(matrix[i] + j) + load(sums[i] + j));
        }
      }
    }
  }

  void build_square(Rows<T> rows, Range down, Range across, Matrix<T> sums,
                    Buffer<T>& memory) const {
    const bool is_diagonal = down.begin == across.begin;
    const int64_t stride = odd_stride<T>(round_up(down.size(), kColumnUnit<T>));
    const int64_t entries = std::min<int64_t>(kDepth, rows.count) * stride;
    const Matrix<T> left{memory.reserve(is_diagonal ? entries : 2 * entries), stride};
    const Matrix<T> right{left.data + (is_diagonal ? 0 : entries), stride};
    for (int64_t first = 0; first < rows.count; first += kDepth) {
      if (first % (64 * kDepth) == 63 * kDepth) team_.stop_if_asked();
      const Rows<T> some = rows.slice({first, std::min(rows.count, first + kDepth)});
      copy_columns(some, down, left);
      if (!is_diagonal) copy_columns(some, across, right);
      for (int64_t j = 0; j < across.size(); j += kPanel<T>) {
        const Matrix<T> out{sums[down.begin] + across.begin + j, sums.stride};
        panel_product<T>(
            is_diagonal ? std::min(down.size(), j + kPanel<T>) : down.size(), across.size() - j,
            some.count, {left.data, 1, stride}, {right.data + j, stride}, {}, Multiply{},
            [=](int64_t i, int at, Vec<T> sum)
                SK_LAMBDA { store(out[i] + at, (first ? load(out[i] + at) : Vec<T>{}) + sum); });
      }
    }
  }

  static void copy_columns(Rows<T> rows, Range columns, Matrix<T> to) {
    const int64_t width = columns.size();
    for (int64_t i = 0; i < rows.count; ++i) {
      const T* row = rows.data + i * rows.width + columns.begin;
      for_vectors<T>(
          width, [&](int64_t k, auto lanes) SK_LAMBDA { store(to[i] + k, load(row + k, lanes)); });
      for (int64_t k = round_up(width, kLanes<T>); k % kColumnUnit<T>; k += kLanes<T>)
        store(to[i] + k, Vec<T>{});
    }
  }

  // grad += weight Z A^-1
  void add_gradient(Rows<T> rows, T weight) const {
    const Matrix<T> inverse = cholesky_.matrix;
    const int64_t width = rows.width, depth = divide_up(width, divide_up(width, kPanelDepth));
    for (int64_t k = 0; k < width; k += depth) {
      for (int64_t j = 0; j < width; j += kPanel<T>) {
        const Matrix<T> grad{rows.grad + j, width};
        const int64_t left_over = width - j;
        NextPanel<T> next;
        if (left_over > kPanel<T>)
          next = {inverse[k] + j + kPanel<T>, {grad.data + kPanel<T>, width}};
        panel_product<T>(rows.count, left_over, std::min(depth, width - k),
                         {rows.data + k, width, 1}, {inverse[k] + j, inverse.stride}, next,
                         Multiply{}, [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
                           add_to_row(grad[i], at, left_over, weight * sum);
                         });
      }
    }
  }

  const Team team_;
  Cholesky<T>& cholesky_;
  std::vector<Buffer<T>> copies_;  // one for each thread
  Buffer<T> part_memory_;
};
