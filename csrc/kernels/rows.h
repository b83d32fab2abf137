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

template <class T>
SK_INLINE void scale_row(const T* from, T scale, int64_t width, T* to) {
  for_vectors<T>(width, [=](int64_t k, auto lanes)
                            SK_LAMBDA { store(to + k, load(from + k, lanes) * scale, lanes); });
}

// gather_row where the squares overflow or vanish, so that 1 / |row| may be too small for T.
template <class T>
T gather_extreme_row(const T* from, int64_t width, bool unit_length, T* to) {
  T peak = 0;
  bool finite = true;
  for (int64_t k = 0; k < width; ++k) {
    finite &= std::isfinite(from[k]);
    peak = std::max(peak, std::abs(from[k]));
  }
  if (!finite || !unit_length || peak < std::numeric_limits<T>::min()) {
    const T inverse = finite ? 0 : std::numeric_limits<T>::quiet_NaN();
    if (to != from || unit_length) scale_row(from, unit_length ? inverse : 1, width, to);
    return inverse;
  }
  for (int64_t k = 0; k < width; ++k) to[k] = from[k] / peak;
  const T inverse = 1 / std::sqrt(dot(to, to, width));
  scale_row(to, inverse, width, to);
  return inverse / peak;
}

// Copies a row. The result is NaN if the row is not finite. Otherwise, with `unit_length`, it is
// 1 / |row|, or 0 for a zero row.
template <class T>
SK_INLINE T gather_row(const T* from, int64_t width, bool unit_length, T* to) {
  const T squared = dot(from, from, width);
  if (!(squared > T(1e-25) && squared < T(1e30))) {
    return gather_extreme_row(from, width, unit_length, to);
  }
  const T scale = unit_length ? 1 / std::sqrt(squared) : 1;
  if (to != from || unit_length) scale_row(from, scale, width, to);
  return scale;
}

template <class T>
SK_INLINE const T* widened(const T* row, int64_t, T*) {
  return row;
}

template <class T>
SK_INLINE const T* widened(const Bfloat16* __restrict row, int64_t width, T* __restrict to) {
  for (int64_t k = 0; k < width; ++k) {
    const uint32_t bits = uint32_t(row[k]) << 16;
    float entry;
    std::memcpy(&entry, &bits, sizeof entry);
    to[k] = entry;
  }
  return to;
}

// Moving an entry through memory takes as long as several multiply-adds.
inline Team team_for_entries(Team team, int64_t entries) { return team.for_work(8.0 * entries); }

// Calls visit(i, place) for each row of the run. `source` is fetched ahead, since the order is
// random.
template <bool kForWriting, class T, class Source, class Visit>
SK_INLINE void for_gathered_rows(Gathered<T> gathered, Range run, const Source* source,
                                 Visit visit) {
  constexpr int kRowsAhead = 4, kMaxBytesAhead = 8 * kCacheLine;
  const int64_t bytes = std::min<int64_t>(gathered.width * sizeof(Source), kMaxBytesAhead);
  for (int64_t i = run.begin; i < run.end; ++i) {
    if (gathered.order && i + kRowsAhead < run.end) {
      const Source* ahead = source + gathered.order[i + kRowsAhead] * gathered.width;
      for (int64_t byte = 0; byte < bytes; byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(ahead) + byte, kForWriting);
      }
    }
    visit(i, gathered.order ? gathered.order[i] : i);
  }
}

template <class T, class Source>
bool gather(Team team, const Source* source, Gathered<T> gathered, T* zeros) {
  const int64_t width = gathered.width;
  if (static_cast<const void*>(source) != gathered.rows)
    prefer_huge_pages(gathered.rows, gathered.count * width);
  if (zeros) prefer_huge_pages(zeros, gathered.count * width);
  std::atomic<bool> finite{true};
  team_for_entries(team, gathered.count * width).for_runs(gathered.count, [&](Range run) {
    for_gathered_rows<false>(gathered, run, source, [&](int64_t i, int64_t place) SK_LAMBDA {
      T* to = gathered.rows + i * width;
      const T inverse = gather_row(widened(source + place * width, width, to), width,
                                   gathered.inverse_lengths != nullptr, to);
      if (std::isnan(inverse)) finite = false;
      if (gathered.inverse_lengths) gathered.inverse_lengths[i] = inverse;
    });
    if (zeros) std::fill(zeros + run.begin * width, zeros + run.end * width, T(0));
  });
  return finite;
}

template <class T>
void scatter(Team team, const T* grad, T scale, Gathered<T> gathered, T* source_grad) {
  const int64_t width = gathered.width;
  prefer_huge_pages(source_grad, gathered.count * width);
  team_for_entries(team, gathered.count * width).for_runs(gathered.count, [&](Range run) {
    for_gathered_rows<true>(gathered, run, source_grad, [&](int64_t i, int64_t place) SK_LAMBDA {
      const T *from = grad + i * width, *row = gathered.rows + i * width;
      T* to = source_grad + place * width;
      if (!gathered.inverse_lengths) return scale_row(from, scale, width, to);
      const T along = dot(from, row, width), factor = scale * gathered.inverse_lengths[i];
      for_vectors<T>(width, [=](int64_t k, auto lanes) SK_LAMBDA {
        store(to + k, (load(from + k, lanes) - along * load(row + k, lanes)) * factor, lanes);
      });
    });
  });
}
