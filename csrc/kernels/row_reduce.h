// Reductions that tell only a row's own class from all the others.

template <class T>
std::vector<T> padded_copy(const T* values, int64_t count) {
  std::vector<T> copy(count + kLanes<T>);
  std::copy_n(values, count, copy.data());
  return copy;
}

template <class T>
Team team_for_all_pairs(Team team, Rows<T> rows) {
  return team_for_pairs(team, double(rows.count) * rows.count, rows.width);
}

// The upper triangle of all rows.
template <class T>
class OwnAndOther {
 public:
  Walk<T> walk;

  OwnAndOther(Team team, Rows<T> rows, Classes classes, Phi phi, Memo<T> memo)
      : walk(team_for_all_pairs(team, rows), phi),
        all_(walk.add(rows, {0, rows.count})),
        count_(rows.count),
        memo_(memo),
        class_of_(class_of_each_row<T>(classes)) {
    walk.pack(memo.is_filled ? Range{} : all_);
  }

  // Calls visit(tile) with each tile's raw values computed.
  template <class Visit>
  void run(const Visit& visit) {
    walk.run(all_, all_, [&](Tile<T>& tile, int) {
      tile.compute(memo_, count_);
      visit(tile);
    });
  }

  // Calls use(pick), where pick(i, j, own, other) chooses lane by lane for row i of `down` and the
  // vector at row j of `across`. Most tiles are all one or the other, and then need no mask.
  template <class Use>
  SK_INLINE void with_picker(const Block<T>& down, const Block<T>& across, Use use) const {
    const Int<T>*first = &class_of_[down.begin], *second = &class_of_[across.begin];
    const Int<T> first_last = first[down.size() - 1], second_last = second[across.size() - 1];
    if (first_last < second[0] || second_last < first[0]) {
      use([](int64_t, int64_t, Vec<T>, Vec<T> other) SK_LAMBDA { return other; });
    } else if (first[0] == second_last && second[0] == first_last) {
      use([](int64_t, int64_t, Vec<T> own, Vec<T>) SK_LAMBDA { return own; });
    } else {
      use([=](int64_t i, int64_t j, Vec<T> own, Vec<T> other)
              SK_LAMBDA { return load(second + j) == first[i] ? own : other; });
    }
  }

 private:
  const Range all_;
  const int64_t count_;
  const Memo<T> memo_;
  const std::vector<Int<T>> class_of_;
};

// Adds a tile's values to the sums [2, count] of the rows on both of its sides.
template <class T, class Pick>
void fold_sums(const Tile<T>& tile, Pick pick, T* sums, int64_t count) {
  const int64_t columns = tile.across->size();
  alignas(SK_VECTOR_BYTES) T own[round_up(kMaxBlockRows<T>, kLanes<T>)] = {},
                                                            other[std::size(own)] = {};
  for (int64_t i = 0; i < tile.down->size(); ++i) {
    const T* row = tile.matrix[i];
    Vec<T> own_sum{}, other_sum{};
    for_vectors<T>(columns, [&](int64_t j, auto lanes) SK_LAMBDA {
      const Vec<T> value = keep(lanes, load(row + j), T(0));
      own_sum = pick(i, j, own_sum + value, own_sum);
      other_sum = pick(i, j, other_sum, other_sum + value);
      store(own + j, pick(i, j, load(own + j) + value, load(own + j)));
      store(other + j, pick(i, j, load(other + j), load(other + j) + value));
    });
    sums[tile.down->begin + i] += sum_lanes<T>(own_sum);
    sums[count + tile.down->begin + i] += sum_lanes<T>(other_sum);
  }
  if (tile.is_diagonal()) return;
  T* across = sums + tile.across->begin;
  for (int64_t j = 0; j < columns; ++j) across[j] += own[j], across[count + j] += other[j];
}

// Folds a side's values into `own` and `other`, which start at the first kept row.
template <class T, class Pick>
void fold_logsumexps(Side<T> side, Pick pick, T* own, T* other) {
  for_vectors<T>(side.kept.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
    Vec<T> own_peak = splat(-kInfinity<T>), other_peak = own_peak, own_sum{}, other_sum{};
    for (int64_t i = 0; i < side.reduced.size(); ++i) {
      const Vec<T> value = load(side.matrix[i] + j);
      own_peak = pick(i, j, larger(value, own_peak), own_peak);
      other_peak = pick(i, j, other_peak, larger(value, other_peak));
    }
    const Vec<T> own_shift = finite_peak<T>(own_peak), other_shift = finite_peak<T>(other_peak);
    for (int64_t i = 0; i < side.reduced.size(); ++i) {
      const Vec<T> share =
          exp_lanes<T>(load(side.matrix[i] + j) - pick(i, j, own_shift, other_shift));
      own_sum = pick(i, j, own_sum + share, own_sum);
      other_sum = pick(i, j, other_sum, other_sum + share);
    }
    store(own + j, log_add_exp<T>(load(own + j, lanes), own_peak + log_lanes<T>(own_sum)), lanes);
    store(other + j, log_add_exp<T>(load(other + j, lanes), other_peak + log_lanes<T>(other_sum)),
          lanes);
  });
}

// Turns sums of exponentials into logsumexps.
template <class T>
void take_logs(T* sums, int64_t count) {
  for_vectors<T>(count, [=](int64_t j, auto lanes) SK_LAMBDA {
    const Vec<T> sum = load(sums + j, lanes);
    store(sums + j, sum == 0 ? splat(-kInfinity<T>) : log_lanes<T>(sum), lanes);
  });
}

template <class T>
void row_reduce(Team team, Rows<T> rows, Classes classes, Phi phi, Reduction reduction,
                Memo<T> memo, T* values) {
  OwnAndOther<T> pairs(team, rows, classes, phi, memo);
  const bool is_log = reduction == Reduction::kLogSumExp;
  const bool by_peaks = is_log && !pairs.walk.has_moderate_phi();
  const T empty = by_peaks ? -kInfinity<T> : 0;
  std::fill_n(values, 2 * rows.count, empty);
  pairs.run([&](Tile<T>& tile) {
    is_log && !by_peaks ? tile.apply_exp_of_phi() : tile.apply_phi();
    tile.set_diagonal(empty);
    if (!by_peaks) {
      return pairs.with_picker(*tile.down, *tile.across,
                               [&](auto pick) { fold_sums(tile, pick, values, rows.count); });
    }
    const auto fold = [&](Side<T> side) {
      T *own = values + side.kept.begin, *other = own + rows.count;
      pairs.with_picker(side.reduced, side.kept,
                        [&](auto pick) { fold_logsumexps(side, pick, own, other); });
    };
    fold(tile.side());
    if (!tile.is_diagonal()) fold(tile.flipped_side());
  });
  if (is_log && !by_peaks) take_logs(values, 2 * rows.count);
}

// The sum over i != j of phi_ij * (own_i within a class, u_i v_j between classes), and its
// gradient. The weights have one entry for each row, and padding.
template <class T>
double sum_over_pairs(Team team, Rows<T> rows, Classes classes, Phi phi, Memo<T> memo, const T* own,
                      const T* u, const T* v) {
  OwnAndOther<T> pairs(team, rows, classes, phi, memo);
  std::vector<double> totals(pairs.walk.blocks.size());  // by block, so that no thread shares one
  pairs.run([&](Tile<T>& tile) {
    const int64_t down = tile.down->begin, across = tile.across->begin;
    const int64_t columns = tile.across->size();
    // Raw values at which phi is 0 take each row's pair with itself out of the sum.
    tile.set_diagonal(phi.kind == Kind::kRbf ? kInfinity<T> : 0);
    tile.apply_phi();
    double total = 0;
    with_phi<T>(phi, [&](auto lanes_phi) {
      pairs.with_picker(*tile.down, *tile.across, [&, lanes_phi](auto pick) {
        const T *own_j = own + across, *u_j = u + across, *v_j = v + across;
        for (int64_t i = 0; i < tile.down->size(); ++i) {
          const T own_i = own[down + i], u_i = u[down + i], v_i = v[down + i];
          T* row = tile.matrix[i];
          Vec<T> sum{};
          for_vectors<T>(columns, [=, &sum](int64_t j, auto lanes) SK_LAMBDA {
            const Vec<T> value = load(row + j);
            const Vec<T> weight =
                pick(i, j, own_i + load(own_j + j), u_i * load(v_j + j) + v_i * load(u_j + j));
            sum += keep(lanes, weight * value, T(0));
            store(row + j, weight * lanes_phi.slope(value));
          });
          total += sum_lanes<T>(sum);
        }
      });
    });
    totals[pairs.walk.number_of(tile.down)] += tile.is_diagonal() ? total / 2 : total;
    tile.set_diagonal(0);
    tile.add_gradient();
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

template <class T>
double sum_total(Team team, Rows<T> rows, Classes classes, Phi phi, PairWeights weights) {
  if (phi.kind == Kind::kDot || phi.kind == Kind::kSquaredDistance) {
    return ClosedSums<T>(rows, classes, phi, weights).total(team);
  }
  const auto expand = [&](PerClass by_class) {
    return per_row<T>(classes, [=](int64_t c) { return by_class[c]; });
  };
  double total = sum_over_pairs(team, rows, classes, phi, Memo<T>{}, expand(weights.own).data(),
                                expand(weights.row).data(), expand(weights.column).data());
  for (int64_t c = 0; weights.with_self && phi.kind == Kind::kRbf && c < classes.count; ++c) {
    total += phi.gain * weights.own[c] * classes[c].size();
  }
  return total;
}

// For a moderate phi: turns logsumexps into the factors that make exp(phi) a softmax.
template <class T>
SK_INLINE Vec<T> softmax_factor(Vec<T> logsumexp) {
  return exp_lanes<T>(-finite_peak<T>(logsumexp));
}

template <class T>
void row_reduce_grad(Team team, Rows<T> rows, Classes classes, Phi phi, Reduction reduction,
                     Memo<T> memo, const T* values, const T* upstream) {
  const int64_t n = rows.count;
  const bool is_sum = reduction == Reduction::kSum;
  const std::vector<T> weights = padded_copy(upstream, 2 * n);
  if (is_sum) {
    const std::vector<T> ones(n + kLanes<T>, 1);
    sum_over_pairs(team, rows, classes, phi, memo, weights.data(), weights.data() + n, ones.data());
    return;
  }
  OwnAndOther<T> pairs(team, rows, classes, phi, memo);
  const bool moderate = pairs.walk.has_moderate_phi();
  std::vector<T> peaks = padded_copy(values, 2 * n);
  for (int64_t j = 0; moderate && j < 2 * n; j += kLanes<T>) {
    store(&peaks[j], softmax_factor<T>(load(&peaks[j])));
  }
  pairs.run([&](Tile<T>& tile) {
    const T *weight_i = &weights[tile.down->begin], *weight_j = &weights[tile.across->begin];
    const T *peak_i = &peaks[tile.down->begin], *peak_j = &peaks[tile.across->begin];
    with_phi<T>(phi, [&](auto lanes_phi) {
      pairs.with_picker(*tile.down, *tile.across, [&, lanes_phi](auto pick) {
        with_flag(moderate, [&, lanes_phi](auto by_factors) {
          tile.update([=](int64_t i, int64_t j, auto, Vec<T> raw) SK_LAMBDA {
            const auto of_i = [=](const T* at)
                                  SK_LAMBDA { return pick(i, j, splat(at[i]), splat(at[n + i])); };
            const auto of_j = [=](const T* at)
                                  SK_LAMBDA { return pick(i, j, load(at + j), load(at + n + j)); };
            const Vec<T> value = lanes_phi.value(raw);
            const auto share = [=](Vec<T> peak) SK_LAMBDA {
              return by_factors ? exp_lanes<T>(value) * peak : exp_lanes<T>(value - peak);
            };
            const Vec<T> weight =
                of_i(weight_i) * share(of_i(peak_i)) + of_j(weight_j) * share(of_j(peak_j));
            return lanes_phi.slope(value) * weight;
          });
        });
      });
    });
    tile.set_diagonal(0);
    tile.add_gradient();
  });
}
