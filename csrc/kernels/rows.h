// Rows into class order and unit length, and their gradient back.

template <class T, class Term>
SK_INLINE T sum_over_columns(const T* x, const T* y, int64_t width, Term term) {
  constexpr int kChains = 4;  // hides the latency of an addition
  Vec<T> sums[kChains] = {};
  int64_t k = 0;
  for (; k + kChains * kLanes<T> <= width; k += kChains * kLanes<T>) {
    SK_UNROLL for (int v = 0; v < kChains; ++v) {
      sums[v] += term(load(x + k + v * kLanes<T>), load(y + k + v * kLanes<T>));
    }
  }
  Vec<T> sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for_vectors<T>(width - k, [&](int64_t step, auto lanes) SK_LAMBDA {
    sum += term(load(x + k + step, lanes), load(y + k + step, lanes));
  });
  return sum_lanes<T>(sum);
}

template <class T>
SK_INLINE T dot(const T* x, const T* y, int64_t width) {
  return sum_over_columns(x, y, width, [](Vec<T> a, Vec<T> b) SK_LAMBDA { return a * b; });
}

// 1 / |row|. It is 0 for a zero row, and NaN for one that is not finite.
template <class T>
SK_INLINE T inverse_length(const T* row, int64_t width) {
  const T squared = dot(row, row, width);
  if (squared > T(1e-25) && squared < T(1e30)) return 1 / std::sqrt(squared);
  // The squares may have overflowed or vanished, so measure the row against its largest entry.
  T peak = 0;
  for (int64_t k = 0; k < width; ++k) {
    if (!std::isfinite(row[k])) return std::numeric_limits<T>::quiet_NaN();
    peak = std::max(peak, std::abs(row[k]));
  }
  if (peak < std::numeric_limits<T>::min()) return 0;
  double sum = 0;
  for (int64_t k = 0; k < width; ++k) sum += double(row[k] / peak) * (row[k] / peak);
  return 1 / std::sqrt(sum) / peak;
}

template <class T, class Visit>
void for_each_gathered_row(Team team, Gathered<T> gathered, const Visit& visit) {
  // Moving an entry through memory takes as long as several multiply-adds.
  team.for_work(8.0 * gathered.count * gathered.width)
      .for_each_in_runs(gathered.count,
                        [&](int64_t i) { visit(i, gathered.order ? gathered.order[i] : i); });
}

template <class T>
bool gather(Team team, const T* source, Gathered<T> gathered) {
  const int64_t width = gathered.width;
  std::atomic<bool> finite{true};
  for_each_gathered_row(team, gathered, [&](int64_t i, int64_t place) SK_LAMBDA {
    const T* from = source + place * width;
    T* to = gathered.rows + i * width;
    const T inverse = inverse_length(from, width);
    if (std::isnan(inverse)) finite = false;
    if (gathered.inverse_lengths) gathered.inverse_lengths[i] = inverse;
    const T scale = gathered.inverse_lengths ? inverse : 1;
    for_vectors<T>(width, [=](int64_t k, auto lanes)
                              SK_LAMBDA { store(to + k, load(from + k, lanes) * scale, lanes); });
  });
  return finite;
}

template <class T>
void scatter(Team team, const T* grad, T scale, Gathered<T> gathered, T* source_grad) {
  const int64_t width = gathered.width;
  for_each_gathered_row(team, gathered, [&](int64_t i, int64_t place) SK_LAMBDA {
    const T *from = grad + i * width, *row = gathered.rows + i * width;
    T* to = source_grad + place * width;
    if (!gathered.inverse_lengths) {
      for_vectors<T>(width, [=](int64_t k, auto lanes)
                                SK_LAMBDA { store(to + k, load(from + k, lanes) * scale, lanes); });
      return;
    }
    const T along = dot(from, row, width), factor = scale * gathered.inverse_lengths[i];
    for_vectors<T>(width, [=](int64_t k, auto lanes) SK_LAMBDA {
      store(to + k, (load(from + k, lanes) - along * load(row + k, lanes)) * factor, lanes);
    });
  });
}
