// One pass over all pairs that gives facility location's gains at many steps, and lists the pairs
// that still count after the last.

template <class T>
struct FoundPair {
  int32_t row, column;
  T value;
};

// What one run of blocks finds. It is merged in the order of the runs, whichever thread took it.
template <class T>
struct alignas(kCacheLine) Findings {
  std::vector<double> of_block, of_stretch;  // the sums of these columns, level by level
  std::vector<FoundPair<T>> pairs;
};

// Adds how far the values are above `low`, up to `high`. Padding goes to the padding of `sums`.
template <class T>
SK_INLINE void add_excess(const T* values, int64_t count, T low, T high, double* sums) {
  const double floor = std::isinf(low) ? 0 : low;
  for (int64_t j = 0; j < count; j += kLanes<T>) {
    const auto wide = Widened<T>::of(clamped(load(values + j), splat(low), splat(high)));
    SK_UNROLL for (int part = 0; part < Widened<T>::kParts; ++part) {
      double* to = sums + j + part * kLanes<double>;
      store(to, load(to) + (wide.parts[part] - floor));
    }
  }
}

// Calls take(j) for each value above the floor.
template <class T, class Take>
SK_INLINE void for_values_above(const T* values, int64_t count, T floor, const Take& take) {
  constexpr int kAtOnce = 32;
  const Bits<T> lane_bits = (Bits<T>{} + 1) << (Bits<T>)lane_numbers<T>();
  const auto bits_at = [&](int64_t start) SK_LAMBDA -> uint64_t {
    Bits<T> bits{};
    SK_UNROLL for (int j = 0; j < kAtOnce; j += kLanes<T>) {
      if (start + j < count) bits |= (Bits<T>)(load(values + start + j) > floor) & (lane_bits << j);
    }
    return sum_lanes<std::make_unsigned_t<Int<T>>>(bits);
  };
  for (int64_t start = 0; start < count; start += 2 * kAtOnce) {
    uint64_t is_above = bits_at(start) | bits_at(start + kAtOnce) << kAtOnce;
    if (count - start < 2 * kAtOnce) is_above &= (1ull << (count - start)) - 1;
    for (; is_above; is_above &= is_above - 1) take(start + __builtin_ctzll(is_above));
  }
}

template <class T>
void append(PairList<T>& list, const std::vector<FoundPair<T>>& pairs) {
  for (const FoundPair<T>& pair : pairs) {
    Chain& chain = list.chains[pair.row];
    const int place = chain.size % kChunkPairs;
    if (place == 0) {
      if (!(list.is_whole &= list.used < list.capacity)) return;
      list.earlier[list.used] = chain.last;
      chain.last = list.used++;
    }
    list.chunks[chain.last].columns[place] = pair.column;
    list.chunks[chain.last].values[place] = pair.value;
    ++chain.size;
  }
}

// Adds `from`, which has a row for each level, to these columns of `sums`, and clears it.
inline void move_sums(std::vector<double>& from, int64_t levels, Range columns,
                      Matrix<double> sums) {
  const Matrix<double> source{from.data(), int64_t(from.size()) / levels};
  for (int64_t level = 0; level < levels; ++level) {
    double* to = sums[level] + columns.begin;
    for (int64_t j = 0; j < columns.size(); ++j) to[j] += source[level][j];
  }
  std::fill(from.begin(), from.end(), 0.0);
}

// If x is y, a stretch meets only the rows from its own on, and each tile is read both ways.
template <class T>
void survey(Team team, Rows<T> x, Rows<T> y, Phi phi, Range rows, Bands bands, double* all_sums,
            PairList<T>* list) {
  const bool mirrored = x.data == y.data && x.count == y.count;
  const int64_t levels = bands.level_count;
  const Matrix<double> sums{all_sums, y.count};
  std::vector<Findings<T>> runs(team.size() == 1 ? 1 : 8 * team.size());
  for (Findings<T>& run : runs) {
    run.of_block.resize(levels * kStreamedRows);
    run.of_stretch.resize(levels * kStretch * mirrored);
  }
  prefer_huge_pages(list->chunks.get(), list->capacity);
  const auto take = [&](int64_t row, const T* values, Range columns, Matrix<double> to,
                        Findings<T>& run) SK_LAMBDA {
    for (int64_t b = bands.starts[row]; b < bands.starts[row + 1]; ++b) {
      const T low = bands.bounds.low[b], high = bands.bounds.high[b];
      double* level = to[bands.levels[b]];
      if (!list->is_whole || b + 1 < bands.starts[row + 1]) {
        add_excess(values, columns.size(), low, high, level);
      } else if (low < high) {
        for_values_above(values, columns.size(), low, [&](int64_t j) SK_LAMBDA {
          level[j] += double(std::min(values[j], high)) - low;
          run.pairs.push_back({int32_t(row), int32_t(columns.begin + j), values[j]});
        });
      }
    }
  };
  for_stretches(rows.size(), [&](Range part) {
    const Range stretch{rows.begin + part.begin, rows.begin + part.end};
    const int64_t first = mirrored * stretch.begin;
    const auto visit = [&](Tile<T>& tile, int64_t index) {
      Findings<T>& run = runs[index];
      const Range block{first + tile.down->begin, first + tile.down->end()};
      tile.apply_phi();
      for (int64_t j = std::max(block.begin, stretch.end); mirrored && j < block.end; ++j) {
        take(j, tile.matrix[j - block.begin], stretch, {run.of_stretch.data(), kStretch}, run);
      }
      const Matrix<T> flipped = tile.flipped_side().matrix;
      for (int64_t i = stretch.begin; i < stretch.end; ++i) {
        take(i, flipped[i - stretch.begin], block, {run.of_block.data(), kStreamedRows}, run);
      }
      move_sums(run.of_block, levels, block, sums);
    };
    stream(team, x.slice(stretch), y.slice({first, y.count}), phi, visit, runs.size());
    for (Findings<T>& run : runs) {
      if (mirrored) move_sums(run.of_stretch, levels, stretch, sums);
      if (list->is_whole) append(*list, run.pairs);
      run.pairs.clear();
    }
  });
}

template <class T>
void listed_excess_sums(Team team, const PairList<T>* list, const int64_t* rows, int64_t count,
                        Bounds bounds, double* sums) {
  const auto for_chunks = [&](int64_t r, const auto& take) SK_LAMBDA {
    const Chain chain = list->chains[rows[r]];
    for (int32_t at = chain.last, left = chain.size; left; at = list->earlier[at]) {
      const int size = (left - 1) % kChunkPairs + 1;
      take(list->chunks[at], size);
      left -= size;
    }
  };
  for (int64_t r = 0; r < count; ++r) {
    // A chain is scattered over the whole list.
    for_chunks(std::min(r + 1, count - 1), [](const Chunk<T>& chunk, int) SK_LAMBDA {
      for (size_t byte = 0; byte < sizeof chunk; byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(&chunk) + byte);
      }
    });
    const T low = bounds.low[r], high = bounds.high[r];
    for_chunks(r, [&](const Chunk<T>& chunk, int size) SK_LAMBDA {
      T raised[kChunkPairs];
      for (int place = 0; place < kChunkPairs; place += kLanes<T>) {
        store(raised + place, clamped(load(chunk.values + place), splat(low), splat(high)));
      }
      for (int place = 0; place < size; ++place) {
        sums[chunk.columns[place]] += double(raised[place]) - low;
      }
    });
    if (r % 1024 == 1023) team.stop_if_asked();
  }
}
