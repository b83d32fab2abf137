// Selection's passes: rows x past candidates y that are read where they lie.
//
// A gain is kept by subtracting what was once added, so a pair must give the same bits in every
// pass. Distances are therefore always sums of squared differences, with nothing centred.

// The sides of a tile.
constexpr int kStreamedRows = 96, kStretch = 256;

// Selection makes many small calls, and fresh memory would take longer than their products.
template <class T>
Tile<T>& kept_tile() {
  thread_local Tile<T> tile;
  return tile;
}

// Calls visit(tile, worker) for tiles with a block of y down and all of x, which is few, across.
template <class T, class Visit>
void stream(Team team, Rows<T> x, Rows<T> y, Phi phi, const Visit& visit) {
  team = team_for_pairs(team, double(round_up(x.count, kColumnUnit<T>)) * y.count, x.width);
  ReusedBuffer<T> memory;
  Block<T> across{0, x, {}};
  across.packed.fill(memory.reserve(Packed<T>::entries(x)), x, nullptr, true);
  team.for_each(divide_up(y.count, kStreamedRows), [&](int64_t b, int worker) {
    Block<T> down{b * kStreamedRows,
                  y.slice({b * kStreamedRows, std::min(y.count, (b + 1) * kStreamedRows)}),
                  {}};
    down.packed.borrow(down.source);
    // The product reads a few short rows side by side, which the processor does not foresee.
    for (int64_t k = 0; k < down.size() * y.width; k += kCacheLine / sizeof(T)) {
      __builtin_prefetch(down.source.data + k, 0, 2);
    }
    Tile<T>& tile = kept_tile<T>();
    tile.start(down, across, phi);
    tile.compute_uncentred();
    visit(tile, worker);
  });
}

// Calls take(some of the rows), for as many at a time as `stream` should have across.
template <class Take>
void for_stretches(int64_t rows, const Take& take) {
  for (int64_t i = 0; i < rows; i += kStretch) take(Range{i, std::min(rows, i + kStretch)});
}

// A stretch's bounds as T, with `padding` up to whole panels.
template <class T>
std::vector<T> bounds_of(const double* all, Range rows, T padding) {
  std::vector<T> bounds(round_up(rows.size(), kPanel<T>), padding);
  std::copy(all + rows.begin, all + rows.end, bounds.begin());
  return bounds;
}

template <class T>
void pairwise_streamed(Team team, Rows<T> x, Rows<T> y, Phi phi, T* values) {
  for_stretches(x.count, [&](Range rows) {
    stream(team, x.slice(rows), y, phi, [&](Tile<T>& tile, int) {
      tile.apply_phi();
      const Matrix<T> flipped = tile.flipped_side().matrix;
      copy_rows<T>({flipped.data, flipped.stride}, rows.size(), tile.down->size(),
                   {values + rows.begin * y.count + tile.down->begin, y.count});
    });
  });
}

// The lanes of a Vec<T>, summed in double.
template <class T>
struct WideSum {
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Vec<double> parts[kParts]{};

  SK_INLINE void add(Vec<T> vector) {
    typedef double Wide __attribute__((vector_size(sizeof parts)));
    const Wide wide = __builtin_convertvector(vector, Wide);
    Vec<double> widened[kParts];
    std::memcpy(widened, &wide, sizeof wide);
    SK_UNROLL for (int part = 0; part < kParts; ++part) parts[part] += widened[part];
  }
  SK_INLINE double total() const {
    return sum_lanes<double>(kParts == 2 ? parts[0] + parts[kParts - 1] : parts[0]);
  }
};

template <class V>
SK_INLINE V clamped(V value, V low, V high) {
  const V raised = larger(value, low);
  return raised < high ? raised : high;
}

// Clamping is exact in T, where a difference would not be. So the floors come off after the sums.
template <class T>
void excess_sums(Team team, Rows<T> x, Rows<T> y, Phi phi, Bounds bounds, bool mirrored,
                 double* sums) {
  double* of_y = sums + mirrored * x.count;
  std::fill(sums, of_y + y.count, 0.0);
  const auto floor_of = [&](int64_t i) { return std::isinf(bounds.low[i]) ? 0 : T(bounds.low[i]); };
  struct alignas(kCacheLine) Mirror {
    WideSum<T> sums[kStretch / kLanes<T>];
    double floors = 0;
  };
  for_stretches(x.count, [&](Range rows) {
    const std::vector<T> low = bounds_of<T>(bounds.low, rows, 0);
    const std::vector<T> high = bounds_of<T>(bounds.high, rows, 0);
    double floors = 0;
    for (int64_t i = rows.begin; i < rows.end; ++i) floors += floor_of(i);
    // One for each block and not each thread, so that every run adds in the same order.
    std::vector<Mirror> mirrors(mirrored * divide_up(y.count, kStreamedRows));
    stream(team, x.slice(rows), y, phi, [&](Tile<T>& tile, int) {
      const int64_t first = tile.down->begin;
      Mirror* mirror = mirrored ? &mirrors[first / kStreamedRows] : nullptr;
      with_phi<T>(phi, [&](auto lanes_phi) {
        for (int64_t j = first; j < tile.down->end(); ++j) {
          const T* raw = tile.matrix[j - first];
          const Vec<T> own_low = splat<T>(mirrored ? bounds.low[x.count + j] : 0);
          const Vec<T> own_high = splat<T>(mirrored ? bounds.high[x.count + j] : 0);
          WideSum<T> sum;
          for (int64_t i = 0; i < rows.size(); i += kLanes<T>) {
            const Vec<T> value = lanes_phi.value(load(raw + i));
            sum.add(clamped(value, load(low.data() + i), load(high.data() + i)));
            if (mirror) mirror->sums[i / kLanes<T>].add(clamped(value, own_low, own_high));
          }
          of_y[j] += sum.total() - floors;
          if (mirror) mirror->floors += floor_of(x.count + j);
        }
      });
    });
    for (const Mirror& mirror : mirrors) {
      double lanes[kStretch];
      std::memcpy(lanes, mirror.sums, sizeof lanes);
      for (int64_t i = 0; i < rows.size(); ++i) sums[rows.begin + i] += lanes[i] - mirror.floors;
    }
  });
}

template <class T>
bool list_pairs(Team team, Rows<T> x, Rows<T> y, Phi phi, const double* floors, PairList<T> list) {
  struct Pair {
    int32_t row, column;
    T value;
  };
  struct alignas(kCacheLine) Found {
    std::vector<Pair> pairs;
  };
  std::vector<Found> found(team.size());
  bool fits = true;
  for_stretches(x.count, [&](Range rows) {
    if (!fits) return;
    const std::vector<T> low = bounds_of<T>(floors, rows, kInfinity<T>);
    const Mask<T> lane_bits = (Mask<T>{} + 1) << lane_numbers<T>();
    stream(team, x.slice(rows), y, phi, [&](Tile<T>& tile, int worker) {
      tile.apply_phi();
      std::vector<Pair>& pairs = found[worker].pairs;
      for (int64_t j = 0; j < tile.down->size(); ++j) {
        const T* values = tile.matrix[j];
        for (int64_t start = 0; start < rows.size(); start += 64) {
          uint64_t is_above = 0;
          for (int64_t i = start; i < std::min(start + 64, rows.size()); i += kLanes<T>) {
            const Mask<T> bits = (load(values + i) > load(low.data() + i)) & lane_bits;
            is_above |= uint64_t(sum_lanes<Int<T>>(bits)) << (i - start);
          }
          for (; is_above; is_above &= is_above - 1) {
            const int32_t i = start + __builtin_ctzll(is_above);
            pairs.push_back({i, int32_t(tile.down->begin + j), values[i]});
          }
        }
      }
    });
    // A counting sort by row. The order within a row changes no sum.
    int64_t* starts = list.starts + rows.begin;
    std::fill_n(starts + 1, rows.size(), 0);
    for (const Found& own : found) {
      for (const Pair& pair : own.pairs) ++starts[pair.row + 1];
    }
    std::partial_sum(starts, starts + rows.size() + 1, starts);
    if (!(fits = starts[rows.size()] <= list.capacity)) return;
    std::vector<int64_t> next(starts, starts + rows.size());
    for (Found& own : found) {
      for (const Pair& pair : own.pairs) {
        list.columns[next[pair.row]] = pair.column;
        list.values[next[pair.row]++] = pair.value;
      }
      own.pairs.clear();
    }
  });
  return fits;
}

template <class T>
void listed_excess_sums(Team team, PairList<T> list, const int64_t* rows, int64_t count,
                        Bounds bounds, int64_t columns, double* sums) {
  std::fill_n(sums, columns, 0.0);
  for (int64_t r = 0; r < count; ++r) {
    const T low = bounds.low[r], high = bounds.high[r];
    for (int64_t at = list.starts[rows[r]]; at < list.starts[rows[r] + 1]; ++at) {
      const uint32_t j = list.columns[at];
      if (j < columns) sums[j] += double(clamped(list.values[at], low, high)) - low;
    }
    if (r % 1024 == 1023) team.stop_if_asked();
  }
}
