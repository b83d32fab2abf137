// Each class's block built from its rows, factored, and its gradient taken back to the rows.

// Up to this many rows, taking each pair on its own beats packing them for a product.
constexpr int kFewRows = 12;

template <class T>
class ClassLogDet {
 public:
  explicit ClassLogDet(Team team) : team_(team), cholesky_(team) {}

  // NaN for a block that fails. Otherwise it adds `weight` times the gradient.
  double solve(Rows<T> rows, Phi phi, double jitter, double weight, double min_pivot) {
    const int64_t size = rows.count;
    const bool is_few = size <= kFewRows;
    cholesky_.start(size, rows.grad);
    const Matrix<T> matrix = cholesky_.matrix;
    // The gradient needs the block's values again after the factor has replaced them.
    const int64_t entries = size * matrix.stride;
    const Matrix<T> values{rows.grad ? value_memory_.reserve(entries) : matrix.data, matrix.stride};
    is_few ? build_few(rows, phi, values) : build(rows, phi, values);
    for_block_rows(team_, size, [&](int64_t i) {
      cholesky_.diagonal[i] = values[i][i] + jitter;
      if (rows.grad) std::copy(values[i] + i + 1, values[i] + size, matrix[i] + i + 1);
    });
    const double logdet = cholesky_.factor(min_pivot);
    if (std::isnan(logdet) || !rows.grad) return logdet;
    cholesky_.invert();
    // The gradient of logdet(A) is A^-1, and each pair stands in A twice.
    is_few ? add_gradient_few(rows, phi, values, 2 * weight)
           : add_gradient(phi, values, 2 * weight);
    return logdet;
  }

 private:
  void build(Rows<T> rows, Phi phi, Matrix<T> values) {
    if (!walk_) walk_.reset(new Walk<T>(team_, phi));
    walk_->clear();
    blocks_ = walk_->add(rows, {0, rows.count});
    walk_->pack();
    walk_->run_in_any_order(blocks_, blocks_, [&](Tile<T>& tile, int) {
      tile.compute();
      tile.apply_phi();
      write_side(tile.side(), {values[tile.down->begin] + tile.across->begin, values.stride});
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
    for (int64_t i = 0; i < size; ++i) {
      T* weights = cholesky_.matrix[i];
      with_phi<T>(phi, [&](auto lanes_phi) SK_LAMBDA {
        for (int64_t j = 0; j < size; j += kLanes<T>) {
          store(weights + j, weight * load(weights + j) * lanes_phi.slope(load(values[i] + j)));
        }
      });
      std::array<Link<T>, kFewRows> links;
      int64_t count = 0;
      // A link reaches both its ends, which here are one row.
      if (phi.kind == Kind::kDot) links[count++] = {i * rows.width, weights[i] / 2};
      for (int64_t j = i + 1; j < size; ++j) links[count++] = {j * rows.width, weights[j]};
      if (count) pull(phi, rows, i, rows, links.data(), count);
    }
  }

  const Team team_;
  Cholesky<T> cholesky_;
  std::unique_ptr<Walk<T>> walk_;
  Range blocks_;
  Buffer<T> value_memory_;
};

template <class T>
void ragged_logdet(Team team, Rows<T> rows, Classes classes, Phi phi, const double* jitter,
                   const double* weights, Factored<T> result) {
  const auto cost = [&](int64_t c) {
    const double size = classes[c].size();
    return factoring_cost(size) + (1.5 * size + 16) * size * rows.width;
  };
  for_each_block<ClassLogDet<T>>(team, classes.count, cost, [&](ClassLogDet<T>& solver, int64_t c) {
    record(result, c,
           solver.solve(rows.slice(classes[c]), phi, jitter[c], weights[c], result.min_pivot));
  });
}
