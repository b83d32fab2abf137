// The weighted sum of phi between two sides, with its gradient.

// The sums over a class's rows of (row - anchor), and of its squares, for each column.
template <class T>
void add_moments(Rows<T> rows, const T* anchor, double* __restrict sums,
                 double* __restrict squares) {
  std::fill_n(sums, rows.width, 0.0), std::fill_n(squares, rows.width, 0.0);
  for (const T* row = rows.data; row < rows.data + rows.count * rows.width; row += rows.width) {
    for (int64_t k = 0; k < rows.width; ++k) {
      const double entry = double(row[k]) - anchor[k];
      sums[k] += entry, squares[k] += entry * entry;
    }
  }
}

// weight * the squared distances between all rows of x and of y, in time linear in the rows.
// `room` has 4 * width entries.
template <class T>
double sum_of_squared_distances(Rows<T> x, Rows<T> y, double weight, double* room) {
  const int64_t width = x.width;
  const T* anchor = x.data;  // keeps a tight class exact however far out it lies
  double *x_sums = room, *x_squares = room + width;
  double *y_sums = room + 2 * width, *y_squares = room + 3 * width;
  add_moments(x, anchor, x_sums, x_squares);
  add_moments(y, anchor, y_sums, y_squares);
  const auto add_gradient = [=](Rows<T> own, double others, const double* other_sums) {
    for (int64_t i = 0; own.grad && i < own.count; ++i) {
      const T* row = own.data + i * width;
      T* __restrict grad = own.grad + i * width;
      for (int64_t k = 0; k < width; ++k) {
        grad[k] += T(2 * weight * (others * (double(row[k]) - anchor[k]) - other_sums[k]));
      }
    }
  };
  add_gradient(x, y.count, y_sums);
  add_gradient(y, x.count, x_sums);
  for (int64_t k = 0; k < width; ++k) {
    x_squares[k] = y.count * x_squares[k] + x.count * y_squares[k] - 2 * x_sums[k] * y_sums[k];
  }
  for (int64_t size = width; size > 1; size -= size / 2) {  // by halves, which vectorises
    for (int64_t k = 0; k < size / 2; ++k) x_squares[k] += x_squares[size - size / 2 + k];
  }
  return weight * x_squares[0];
}

// Squared distances within the classes that both sides have. It reads no other row.
template <class T>
double own_class_total(Team team, const Batch<T>& x, const Batch<T>& y, double gain, PerClass own) {
  const std::vector<int64_t> matches = matching_classes(x, y);
  team = team_for_entries(team, (x.rows.count + y.rows.count) * x.rows.width);
  const int64_t classes = x.classes.count, runs = std::min<int64_t>(classes, 8 * team.size());
  std::vector<double> totals(runs);
  team.for_each(runs, [&](int64_t run, int) {
    Buffer<double> memory;
    double *room = memory.reserve(4 * x.rows.width), total = 0;
    for (int64_t a = classes * run / runs; a < classes * (run + 1) / runs; ++a) {
      if (matches[a] < 0) continue;
      total += sum_of_squared_distances(x.rows.slice(x.classes[a]),
                                        y.rows.slice(y.classes[matches[a]]), gain * own[a], room);
    }
    totals[run] = total;
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

template <class T>
double cross_total(Team team, Batch<T> x, Batch<T> y, Phi phi, PairWeights weights) {
  bool crosses_classes = false;
  for (int64_t a = 0; a < x.classes.count; ++a) crosses_classes |= weights.row[a] != 0;
  if (phi.kind == Kind::kSquaredDistance && !crosses_classes) {
    return own_class_total(team, x, y, phi.gain, weights.own);
  }
  Sweep<T> sweep(team_for_pairs(team, double(x.rows.count) * y.rows.count, x.rows.width), phi);
  sweep.add_rows(x.rows, {0, x.rows.count});
  sweep.add_columns(y.rows);
  const std::vector<std::vector<Segment>> segments =
      segments_of_blocks(sweep, y.classes, sweep.columns.begin);
  const std::vector<int64_t> matches = matching_classes(y, x);
  const std::vector<Int<T>> class_of = class_of_each_row<T>(x.classes);
  const std::vector<T> own = per_row<T>(x.classes, [&](int64_t a) { return weights.own[a]; });
  const std::vector<T> row = per_row<T>(x.classes, [&](int64_t a) { return weights.row[a]; });
  std::vector<double> totals(sweep.blocks.size());  // by block, so that no thread shares one
  sweep.sweep(sweep.rows, {true, true}, [&](Tile<T>& tile, int) {
    tile.compute();
    const int64_t number = sweep.number_of(tile.down), first = tile.across->begin;
    totals[number] += with_phi<T>(phi, [&](auto lanes_phi) {
      double total = 0;
      for_vectors<T>(tile.across->size(), [&, lanes_phi](int64_t j, auto lanes) SK_LAMBDA {
        const Vec<T> within = load(&own[first + j]), between = load(&row[first + j]);
        const Mask<T> classes = load(&class_of[first + j]);
        const Matrix<T> matrix{tile.matrix.data + j, tile.matrix.stride};
        Vec<T> sum{};
        for (const Segment segment : segments[number]) {
          const Vec<T> weight = classes == Int<T>(matches[segment.label])
                                    ? within
                                    : between * T(weights.column[segment.label]);
          for (int64_t i = segment.begin; i < segment.end; ++i) {
            const Vec<T> value = lanes_phi.value(load(matrix[i]));
            sum += weight * value;
            store(matrix[i], weight * lanes_phi.slope(value));
          }
        }
        total += sum_lanes<T>(keep(lanes, sum, T(0)));
      });
      return total;
    });
    tile.add_gradient();
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}
