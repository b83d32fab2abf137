// Weighted sums of dot products or squared distances from class moments, in O(n d).
//
// Both are sums over the columns, so each thread takes some columns through the whole formula.
// With u and v the row and column weights, and n, mean and scatter those of one class:
//   U = sum(u n), V = sum(v n), u_mean = sum(u n mean), v_mean = sum(v n mean).

constexpr int kSliceColumns = 256;

template <class T>
double closed_sum_of_columns(Rows<T> rows, Range columns, Classes classes, Phi phi,
                             PairWeights weights) {
  using Slice = std::array<double, kSliceColumns>;
  const bool is_dot = phi.kind == Kind::kDot;
  const int64_t width = columns.size();
  const auto row_at = [&](int64_t i) { return rows.data + i * rows.width + columns.begin; };
  // Distances are measured from a class's first row, which keeps a tight, far class exact.
  const std::array<T, kSliceColumns> zeros{};
  const auto anchor_of = [&](int64_t c) {
    return is_dot ? zeros.data() : row_at(classes[c].begin);
  };
  const T* origin = anchor_of(0);

  Buffer<double> memory;
  const Matrix<double> local_means{memory.reserve(classes.count * width), width};
  Slice u_mean{}, v_mean{}, total{}, squares, offset;
  double U = 0, V = 0;
  for (int64_t c = 0; c < classes.count; ++c) {
    U += weights.row[c] * classes[c].size(), V += weights.column[c] * classes[c].size();
  }
  // The weight of a class's squares about its mean (distances), or about 0 (dot products).
  const auto square_weight = [&](int64_t c) {
    const double n = classes[c].size(), u = weights.row[c], v = weights.column[c];
    if (is_dot) return weights.with_self ? 0 : -weights.own[c];
    return 2 * weights.own[c] * n + u * (V - v * n) + v * (U - u * n);
  };

  for (int64_t c = 0; c < classes.count; ++c) {
    const double n = classes[c].size(), u = weights.row[c], v = weights.column[c];
    const T* anchor = anchor_of(c);
    double* __restrict local = local_means[c];
    std::fill_n(local, width, 0.0);
    std::fill_n(squares.data(), width, 0.0);
    for (int64_t i = classes[c].begin; i < classes[c].end; ++i) {
      const T* row = row_at(i);
      for (int64_t k = 0; k < width; ++k) {
        const double entry = double(row[k]) - anchor[k];
        local[k] += entry, squares[k] += entry * entry;
      }
    }
    const double weight = square_weight(c), about_mean = is_dot ? 0 : n, share = 1 / n;
    for (int64_t k = 0; k < width; ++k) {
      local[k] *= share;
      total[k] += weight * (squares[k] - about_mean * local[k] * local[k]);
      const double mean = local[k] + (double(anchor[k]) - origin[k]);
      u_mean[k] += u * n * mean, v_mean[k] += v * n * mean;
    }
  }

  for (int64_t c = 0; c < classes.count; ++c) {
    const double n = classes[c].size(), u = weights.row[c], v = weights.column[c];
    const T* anchor = anchor_of(c);
    const double* local = local_means[c];
    // The means contribute n mean (own mean + cross u v_mean) for each class.
    const double own = is_dot ? (weights.own[c] - u * v) * n : u * V + v * U;
    const double cross = is_dot ? 1 : -2, slope = 2 * phi.gain * square_weight(c);
    const double centring = is_dot ? 0 : slope;
    for (int64_t k = 0; k < width; ++k) {
      const double mean = local[k] + (double(anchor[k]) - origin[k]);
      total[k] += n * mean * (own * mean + cross * u * v_mean[k]);
      offset[k] = phi.gain * (2 * own * mean + cross * (u * v_mean[k] + v * u_mean[k])) -
                  centring * local[k];
    }
    for (int64_t i = classes[c].begin; rows.grad && i < classes[c].end; ++i) {
      const T* row = row_at(i);
      T* __restrict grad = rows.grad + i * rows.width + columns.begin;
      for (int64_t k = 0; k < width; ++k) grad[k] += T(slope * (row[k] - anchor[k]) + offset[k]);
    }
  }
  return phi.gain * std::accumulate(total.begin(), total.begin() + width, 0.0);
}

template <class T>
double closed_sum_total(Team team, Rows<T> rows, Classes classes, Phi phi, PairWeights weights) {
  if (!classes.count) return 0;
  team = team.for_work(4.0 * rows.count * rows.width);
  const int64_t slices = round_up(divide_up(rows.width, kSliceColumns), team.size());
  const int64_t step = round_up(divide_up(rows.width, slices), kCacheLine / sizeof(T));
  std::vector<double> totals(divide_up(rows.width, step));
  team.for_each(totals.size(), [&](int64_t slice, int) {
    const Range columns{slice * step, std::min(rows.width, (slice + 1) * step)};
    totals[slice] = closed_sum_of_columns(rows, columns, classes, phi, weights);
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}
