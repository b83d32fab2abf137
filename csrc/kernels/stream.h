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

// Calls visit(tile, run) for tiles with a block of y down and all of x, which is few, across. The
// blocks come in at most so many runs, each of which one thread takes in order.
template <class T, class Visit>
void stream(Team team, Rows<T> x, Rows<T> y, Phi phi, const Visit& visit,
            int64_t runs = std::numeric_limits<int64_t>::max()) {
  team = team_for_pairs(team, double(round_up(x.count, kColumnUnit<T>)) * y.count, x.width);
  ReusedBuffer<T> memory;
  Block<T> across{0, x, {}};
  across.packed.fill(memory.reserve(Packed<T>::entries(x)), x, nullptr, true);
  const int64_t blocks = divide_up(y.count, kStreamedRows);
  runs = std::min(runs, blocks);
  team.for_each(runs, [&](int64_t run, int) {
    for (int64_t b = blocks * run / runs; b < blocks * (run + 1) / runs; ++b) {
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
      visit(tile, run);
      team.stop_if_asked();
    }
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
    stream(team, x.slice(rows), y, phi, [&](Tile<T>& tile, int64_t) {
      tile.apply_phi();
      const Matrix<T> flipped = tile.flipped_side().matrix;
      copy_rows<T>({flipped.data, flipped.stride}, rows.size(), tile.down->size(),
                   {values + rows.begin * y.count + tile.down->begin, y.count});
    });
  });
}

// The lanes of a Vec<T> in double.
template <class T>
struct Widened {
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Vec<double> parts[kParts]{};

  static SK_INLINE Widened of(Vec<T> vector) {
    typedef double Wide __attribute__((vector_size(sizeof parts)));
    const Wide wide = __builtin_convertvector(vector, Wide);
    Widened widened;
    std::memcpy(widened.parts, &wide, sizeof wide);
    return widened;
  }
  SK_INLINE void add(Vec<T> vector) {
    const Widened more = of(vector);
    SK_UNROLL for (int part = 0; part < kParts; ++part) parts[part] += more.parts[part];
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
    Widened<T> sums[kStretch / kLanes<T>];
    double floors = 0;
  };
  for_stretches(x.count, [&](Range rows) {
    const std::vector<T> low = bounds_of<T>(bounds.low, rows, 0);
    const std::vector<T> high = bounds_of<T>(bounds.high, rows, 0);
    double floors = 0;
    for (int64_t i = rows.begin; i < rows.end; ++i) floors += floor_of(i);
    // One for each block and not each thread, so that every run adds in the same order.
    std::vector<Mirror> mirrors(mirrored * divide_up(y.count, kStreamedRows));
    stream(team, x.slice(rows), y, phi, [&](Tile<T>& tile, int64_t) {
      const int64_t first = tile.down->begin;
      Mirror* mirror = mirrored ? &mirrors[first / kStreamedRows] : nullptr;
      with_phi<T>(phi, [&](auto lanes_phi) {
        for (int64_t j = first; j < tile.down->end(); ++j) {
          const T* raw = tile.matrix[j - first];
          const Vec<T> own_low = splat<T>(mirrored ? bounds.low[x.count + j] : 0);
          const Vec<T> own_high = splat<T>(mirrored ? bounds.high[x.count + j] : 0);
          Widened<T> sum;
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
