// Each class's block built from its rows, factored, and its gradient taken back to the rows.

// Up to this many rows, taking each pair on its own beats packing them for a product.
constexpr int kFewRows = 12;

template <class T>
bool is_tall(Rows<T> rows, Phi phi) {
  return phi.kind == Kind::kDot && rows.count > rows.width;
}

template <class T>
class ClassLogDet {
 public:
  explicit ClassLogDet(Team team) : team_(team), cholesky_(team), by_columns_(team, cholesky_) {}

  // NaN for a block that fails. Otherwise it adds the weighted gradient.
  double solve(Rows<T> rows, Phi phi, Factoring how) {
    if (!how.of_covariance) return solve_gram(rows, phi, how);
    const double logdet = solve_gram(roots_.of(rows), phi, how);
    if (rows.grad && !std::isnan(logdet)) roots_.add_gradient(rows);
    return logdet;
  }

 private:
  double solve_gram(Rows<T> rows, Phi phi, Factoring how) {
    if (is_tall(rows, phi)) return by_columns_.solve(rows, phi.gain, how);
    const int64_t size = rows.count;
    const bool is_few = size <= kFewRows;
    cholesky_.start(size, rows.grad);
    const Matrix<T> matrix = cholesky_.matrix;
    // The gradient needs the block's values again after the factor has replaced them.
    const int64_t entries = round_up(size, kLanes<T>) * matrix.stride;
    const Matrix<T> values{rows.grad ? value_memory_.reserve(entries) : matrix.data, matrix.stride};
    is_few ? build_few(rows, phi, values) : build(rows, phi, values);
    for_block_rows(team_, size, [&](int64_t i) {
      cholesky_.diagonal[i] = values[i][i] + how.jitter;
      if (rows.grad) std::copy(values[i] + i + 1, values[i] + size, matrix[i] + i + 1);
    });
    const double logdet = cholesky_.factor(how.min_pivot);
    if (std::isnan(logdet) || !rows.grad) return logdet;
    cholesky_.invert();
    // The gradient of logdet(A) is A^-1, and each pair stands in A twice.
    is_few ? add_gradient_few(rows, phi, values, 2 * how.weight)
           : add_gradient(phi, values, 2 * how.weight);
    return logdet;
  }

  void build(Rows<T> rows, Phi phi, Matrix<T> values) {
    if (!walk_) walk_.reset(new Walk<T>(team_, phi));
    walk_->clear();
    blocks_ = walk_->add(rows, {0, rows.count});
    walk_->pack(blocks_);
    walk_->run_in_any_order(blocks_, blocks_, [&](Tile<T>& tile, int) {
      tile.compute();
      tile.apply_phi({values[tile.down->begin] + tile.across->begin, values.stride});
    });
  }

  void add_gradient(Phi phi, Matrix<T> values, T weight) {
    walk_->run(blocks_, blocks_, [&](Tile<T>& tile, int) {
      const int64_t corner = tile.down->begin * values.stride + tile.across->begin;
      const Matrix<T> inverse{cholesky_.matrix.data + corner, values.stride};
      add_gradient_of_stored<T>(tile, phi, {values.data + corner, values.stride},
                                [=](int64_t i, int64_t j, auto, Vec<T>)
                                    SK_LAMBDA { return weight * load(inverse[i] + j); });
    });
  }

  static void build_few(Rows<T> rows, Phi phi, Matrix<T> values) {
    const int64_t size = rows.count, width = rows.width;
    for (int64_t i = 0; i < size; ++i) {
      std::fill_n(values[i], round_up(size, kLanes<T>), T(0));
      const T* x = rows.data + i * width;
      for (int64_t j = i; j < size; ++j) {
        const T* y = rows.data + j * width;
        if (phi.kind == Kind::kDot) {
          values[i][j] = dot(x, y, width);
        } else if (i != j) {
          values[i][j] = sum_over_columns(
              x, y, width, [](Vec<T> a, Vec<T> b) SK_LAMBDA { return (a - b) * (a - b); });
        }
      }
    }
    with_phi<T>(phi, [&](auto lanes_phi) {
      for (int64_t i = 0; i < size; ++i) {
        for (int64_t j = i / kLanes<T> * kLanes<T>; j < size; j += kLanes<T>) {
          store(values[i] + j, lanes_phi.value(load(values[i] + j)));
        }
      }
    });
  }

  void add_gradient_few(Rows<T> rows, Phi phi, Matrix<T> values, T weight) const {
    const int64_t size = rows.count;
    mirror(values, size);
    std::array<Link<T>, kFewRows> links;
    pull(phi, rows, rows, [&](int64_t i) {
      T* weights = cholesky_.matrix[i];
      with_phi<T>(phi, [&](auto lanes_phi) SK_LAMBDA {
        for (int64_t j = 0; j < size; j += kLanes<T>) {
          store(weights + j, weight * load(weights + j) * lanes_phi.slope(load(values[i] + j)));
        }
      });
      int64_t count = 0;
      for (int32_t j = 0; j < size; ++j) {
        links[count] = {j, weights[j]};
        count += j != i || phi.kind == Kind::kDot;
      }
      return Links<T>{links.data(), count};
    });
  }

  const Team team_;
  Cholesky<T> cholesky_;
  ColumnLogDet<T> by_columns_;
  CovarianceRoots<T> roots_;
  std::unique_ptr<Walk<T>> walk_;
  Range blocks_;
  Buffer<T> value_memory_;
};

template <class T>
void ragged_logdet(Team team, Rows<T> rows, Classes classes, Phi phi, Factoring how, T* logdets) {
  const auto cost = [&](int64_t c) {
    const double count = classes[c].size();
    const double size = is_tall(rows.slice(classes[c]), phi) ? rows.width : count;
    return factoring_cost(size) + (1.5 * size + 16) * count * rows.width;
  };
  for_each_block<ClassLogDet<T>>(team, classes.count, cost, [&](ClassLogDet<T>& solver, int64_t c) {
    logdets[c] = solver.solve(rows.slice(classes[c]), phi, how);
  });
}
