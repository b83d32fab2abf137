// The table of each class's reduction for a panel of rows, and its gradient.

// Visits every tile that touches the panel, with the panel's blocks across. The classes are y's, or
// without y those of x itself.
template <class T>
struct PanelWalk {
  Sweep<T> walk;
  const Range panel;
  const bool has_two_sides;
  Range inside, outside;
  std::vector<std::vector<Segment>> segments;

  PanelWalk(Team team, Rows<T> x, const Rows<T>* y, Classes classes, Phi phi, Range panel,
            bool has_products)
      : walk(team_for_pairs(team, double(y ? y->count : x.count) * panel.size(), x.width), phi),
        panel(panel),
        has_two_sides(y) {
    if (y) {
      walk.add_rows(x, panel, has_products);
      inside = walk.rows, outside = walk.add_columns(*y, classes);
    } else {
      inside = walk.add(x, panel);
      walk.add(x, {0, panel.begin});
      outside = {inside.end, walk.add(x, {panel.end, x.count}).end};
      walk.pack(has_products ? inside : Range{});
    }
    segments = segments_of_blocks(walk, classes, y ? outside.begin : 0);
  }

  // visit(tile, worker, both_sides): whether the table has entries for the tile's flipped side too.
  template <class Visit>
  void run(typename Sweep<T>::Pass pass, const Visit& visit) {
    const auto visit_tile = [&](Tile<T>& tile, int worker) {
      visit(tile, worker, !tile.is_diagonal() && walk.number_of(tile.down) < inside.end);
    };
    if (has_two_sides) return walk.sweep(inside, pass, visit_tile);
    walk.run(inside, inside, visit_tile);
    walk.run(outside, inside, visit_tile);
  }

  // A sweep learns its columns' lengths too late.
  bool has_moderate_phi() const { return !has_two_sides && walk.has_moderate_phi(); }

  // Whether logsumexps can be plain sums of exponentials. A class of one row would lose the digits
  // of a value near 0, which larger classes outweigh with the logarithm of their size.
  bool needs_no_peaks(Classes classes) const {
    for (int64_t c = 0; c < classes.count; ++c) {
      if (classes[c].size() == 1) return false;
    }
    return has_moderate_phi();
  }

  const std::vector<Segment>& segments_of(const Block<T>& block) const {
    return segments[walk.number_of(&block)];
  }

  // Where the table's entries for this class and block start.
  int64_t entry(const Segment& segment, const Block<T>& kept) const {
    return segment.label * panel.size() + kept.begin - panel.begin;
  }
};

template <class T>
void fold_segment(Side<T> side, const Segment& segment, Reduction reduction, T* values) {
  for_vectors<T>(side.kept.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
    Vec<T> sum{};
    if (reduction == Reduction::kSum) {
      for (int64_t i = segment.begin; i < segment.end; ++i) sum += load(side.matrix[i] + j);
      return store(values + j, segment.is_whole ? sum : sum + load(values + j, lanes), lanes);
    }
    Vec<T> peak = load(side.matrix[segment.begin] + j);
    for (int64_t i = segment.begin + 1; i < segment.end; ++i) {
      peak = larger(load(side.matrix[i] + j), peak);
    }
    const Vec<T> shift = finite_peak<T>(peak);
    for (int64_t i = segment.begin; i < segment.end; ++i) {
      sum += exp_lanes<T>(load(side.matrix[i] + j) - shift);
    }
    const Vec<T> part = peak + log_lanes<T>(sum);
    store(values + j, segment.is_whole ? part : log_add_exp<T>(load(values + j, lanes), part),
          lanes);
  });
}

// The table keeps raw values while the winners are still being found.
template <class T>
void fold_winners(Side<T> side, const Segment& segment, Phi phi, T* raws, int32_t* winners) {
  std::array<Int<T>, kMaxBlockRows<T>> rows;
  const int64_t size = side.kept.size();
  if (segment.is_whole) {
    std::fill_n(rows.data(), size, -1);
  } else {
    std::copy_n(winners, size, rows.data());
  }
  with_flag(rises(phi),
            [&](auto up) { merge_winners<decltype(up)::value>(side, segment, raws, rows.data()); });
  std::copy_n(rows.data(), size, winners);
}

// One class's entries of a table.
template <class T>
struct Entries {
  T* values;
  int32_t* winners;  // null but for kMax

  Entries operator+(int64_t skip) const {
    return {values + skip, winners ? winners + skip : nullptr};
  }

  void clear(int64_t count, Reduction reduction) const {
    std::fill_n(values, count, reduction == Reduction::kLogSumExp ? -kInfinity<T> : 0);
    if (winners) std::fill_n(winners, count, -1);
  }

  // Takes in those of the class's later rows.
  void merge(Entries later, int64_t count, Reduction reduction, Phi phi) const {
    for (int64_t j = 0; winners && j < count; ++j) {
      if (rises(phi) ? later.values[j] > values[j] : later.values[j] < values[j]) {
        values[j] = later.values[j], winners[j] = later.winners[j];
      }
    }
    if (winners) return;
    for_vectors<T>(count, [&](int64_t j, auto lanes) SK_LAMBDA {
      const Vec<T> a = load(values + j, lanes), b = load(later.values + j, lanes);
      store(values + j, reduction == Reduction::kSum ? a + b : log_add_exp<T>(a, b), lanes);
    });
  }
};

// In a sweep, a worker's columns may begin inside a class. Its part of that class is kept here.
template <class T>
struct Spill {
  int64_t label = -1;
  std::vector<T> values;
  std::vector<int32_t> winners;

  Entries<T> entries() { return {values.data(), winners.empty() ? nullptr : winners.data()}; }
};

template <class T>
std::vector<Spill<T>> spills_of(const PanelWalk<T>& panel, Classes classes, Reduction reduction) {
  std::vector<Spill<T>> spills(panel.walk.workers());
  const int64_t size = panel.panel.size();
  for (int worker = 1; panel.has_two_sides && worker < panel.walk.workers(); ++worker) {
    const Range run = panel.walk.run_of(worker);
    if (!run.size()) continue;
    const int64_t label = panel.segments[run.begin].front().label;
    if (classes[label].begin == panel.walk.blocks[run.begin].begin) continue;
    spills[worker] = {label, std::vector<T>(size),
                      std::vector<int32_t>(reduction == Reduction::kMax ? size : 0)};
    spills[worker].entries().clear(size, reduction);
  }
  return spills;
}

template <class T>
void class_reduce(Team team, Rows<T> x, const Rows<T>* y, Classes classes, Phi phi,
                  Reduction reduction, Memo<T> memo, Table<T> table) {
  PanelWalk<T> panel(team, x, y, classes, phi, table.panel, !memo.is_filled);
  const int64_t columns = table.panel.size();
  const bool is_max = reduction == Reduction::kMax;
  const bool sums_exps = reduction == Reduction::kLogSumExp && panel.needs_no_peaks(classes);
  if (sums_exps) reduction = Reduction::kSum;
  const auto entries_of = [&](int64_t label) {
    return Entries<T>{table.values, table.winners} + label * columns;
  };
  for (const std::vector<Segment>& segments : panel.segments) {
    // A class that spans blocks begins one of them.
    if (segments.empty() || segments.front().is_whole) continue;
    entries_of(segments.front().label).clear(columns, reduction);
  }
  std::vector<Spill<T>> spills = spills_of(panel, classes, reduction);
  panel.run({phi.kind != Kind::kDot || x.scales, false}, [&](Tile<T>& tile, int worker,
                                                             bool both_sides) {
    tile.compute(memo, x.count);
    if (!is_max) sums_exps ? tile.apply_exp_of_phi() : tile.apply_phi();
    const auto fold = [&](Side<T> side) {
      for (const Segment& segment : panel.segments_of(side.reduced)) {
        const bool spills_over = segment.label == spills[worker].label;
        const Entries<T> to = (spills_over ? spills[worker].entries() : entries_of(segment.label)) +
                              (side.kept.begin - table.panel.begin);
        if (is_max) {
          fold_winners(side, segment, phi, to.values, to.winners);
        } else {
          fold_segment(side, segment, reduction, to.values);
        }
      }
    };
    fold(tile.side());
    if (both_sides) fold(tile.flipped_side());
  });
  for (Spill<T>& spill : spills) {
    if (spill.label >= 0) entries_of(spill.label).merge(spill.entries(), columns, reduction, phi);
  }
  if (!is_max && !sums_exps) return;
  team.for_work(16.0 * classes.count * columns).for_each(classes.count, [&](int64_t c, int) {
    T* values = table.values + c * columns;
    if (sums_exps) return take_logs(values, columns);
    with_phi<T>(phi, [&](auto lanes_phi) {
      for_vectors<T>(columns, [=](int64_t j, auto lanes) SK_LAMBDA {
        store(values + j, lanes_phi.value(load(values + j, lanes)), lanes);
      });
    });
  });
}

template <class T>
void class_max_grad(PanelWalk<T>& panel, Classes classes, Phi phi, Table<T> table,
                    const T* upstream) {
  std::vector<TileWinners<T>> scratch(panel.walk.workers());
  const T sign = nearness_sign(phi);
  // With so few winners, a sweep need not pack its columns.
  const bool is_sparse = panel.has_two_sides && classes.count * TileWinners<T>::kSparseCost <
                                                    classes.offsets[classes.count];
  panel.run({!is_sparse, true}, [&](Tile<T>& tile, int worker, bool both_sides) {
    TileWinners<T>& winners = scratch[worker];
    winners.start(tile);
    Vec<T> nearest = splat(-kInfinity<T>);
    const auto list = [&](const Block<T>& reduced, const Block<T>& kept, Winners<T>& side) {
      const int64_t self = panel.has_two_sides ? -2 * kMaxBlockRows<T> : kept.begin;
      for (const Segment& segment : panel.segments_of(reduced)) {
        const int64_t entry = panel.entry(segment, kept);
        const std::pair<T*, Int<T>*> out = side.add_segment();
        std::copy_n(table.winners + entry, kept.size(), out.second);
        with_phi<T>(phi, [&](auto lanes_phi) {
          for_vectors<T>(kept.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
            const Vec<T> value = load(table.values + entry + j, lanes);
            const Mask<T> row = load(out.second + j);
            const Mask<T> is_here = (row >= Int<T>(reduced.begin)) & (row < Int<T>(reduced.end()));
            const Mask<T> is_other = row != lane_numbers<T>() + Int<T>(self + j);
            const Vec<T> weight = load(upstream + entry + j, lanes) * lanes_phi.slope(value);
            store(out.first + j, is_here ? weight : Vec<T>{});
            store(out.second + j,
                  (is_here ? row : splat(Int<T>(reduced.begin))) - Int<T>(reduced.begin));
            const Vec<T> nearness = keep(lanes, sign * value, -kInfinity<T>);
            nearest = larger((is_here & is_other) ? nearness : nearest, nearest);
          });
        });
      }
    };
    list(*tile.down, *tile.across, winners.for_across);
    if (both_sides) list(*tile.across, *tile.down, winners.for_down);
    if (is_sparse) return winners.add_sparse_gradient(tile, phi);
    tile.assume_nearest(squared_distance_at(phi, sign * largest_lane<T>(nearest)));
    winners.add_gradient(tile, phi);
  });
}

template <class T>
void class_reduce_grad(Team team, Rows<T> x, const Rows<T>* y, Classes classes, Phi phi,
                       Reduction reduction, Memo<T> memo, Table<T> table, const T* upstream) {
  const bool is_max = reduction == Reduction::kMax, is_log = reduction == Reduction::kLogSumExp;
  PanelWalk<T> panel(team, x, y, classes, phi, table.panel, !is_max && !memo.is_filled);
  if (is_max) return class_max_grad(panel, classes, phi, table, upstream);
  const bool by_peaks = is_log && !panel.has_moderate_phi();
  // Replaces a side's entries by the weights that its own direction gives them.
  const auto weigh = [&](Side<T> side) {
    with_phi<T>(phi, [&](auto lanes_phi) {
      for (const Segment& segment : panel.segments_of(side.reduced)) {
        const int64_t entry = panel.entry(segment, side.kept);
        for_vectors<T>(side.kept.size(), [&, lanes_phi](int64_t j, auto lanes) SK_LAMBDA {
          const Vec<T> weight = load(upstream + entry + j, lanes);
          const Vec<T> peak = finite_peak<T>(load(table.values + entry + j, lanes));
          const Vec<T> factor = is_log && !by_peaks ? softmax_factor<T>(peak) : splat(T(1));
          for (T *at = side.matrix[segment.begin] + j, *end = side.matrix[segment.end] + j;
               at != end; at += side.matrix.stride) {
            const Vec<T> held = load(at);
            store(at, by_peaks ? weight * exp_lanes<T>(held - peak) * lanes_phi.slope(held)
                               : held * factor * weight);
          }
        });
      }
    });
  };
  panel.run({true, true}, [&](Tile<T>& tile, int, bool both_sides) {
    tile.compute(memo, x.count);
    // The tile holds as much of the weights as its two directions have in common.
    with_phi<T>(phi, [&](auto lanes_phi) {
      tile.update([=](int64_t, int64_t, auto, Vec<T> raw) SK_LAMBDA {
        const Vec<T> value = lanes_phi.value(raw);
        if (by_peaks) return value;
        return is_log ? lanes_phi.slope(value) * exp_lanes<T>(value) : lanes_phi.slope(value);
      });
    });
    both_sides |= tile.is_diagonal();  // whose weights must come out symmetric
    if (both_sides) weigh(tile.flipped_side());
    weigh(tile.side());
    if (both_sides) {
      transpose<T, true>(tile.spare(), tile.across->size(), tile.down->size(), tile.matrix);
    }
    tile.add_gradient();
  });
}
