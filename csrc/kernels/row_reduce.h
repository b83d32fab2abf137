// Reductions that tell only a row's own class from all the others.

template <class T>
std::vector<T> padded_copy(const T* values, int64_t count) {
  std::vector<T> copy(count + kLanes<T>);
  std::copy_n(values, count, copy.data());
  return copy;
}

// Visits the upper triangle of all rows, with each tile's raw values computed.
template <class T, class Visit>
void walk_own_and_other(Walk<T>& walk, Rows<T> rows, Classes classes, Memo<T> memo,
                        const Visit& visit) {
  const std::vector<Int<T>> class_of = class_of_each_row<T>(classes);
  const Range all = walk.add(rows, {0, rows.count});
  walk.pack();
  walk.run(all, all, [&](Tile<T>& tile, int) {
    tile.compute(memo, rows.count);
    visit(tile, class_of.data());
  });
}

// Calls use(pick), where pick(i, j, own, other) chooses lane by lane for row i of `down` and the
// vector at row j of `across`. Most tiles are all one or the other, and then need no mask.
template <class T, class Use>
SK_INLINE void with_picker(const Int<T>* class_of, const Block<T>& down, const Block<T>& across,
                           Use use) {
  const Int<T>*first = class_of + down.begin, *second = class_of + across.begin;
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

// Folds a side's values into `own` and `other`, which start at the first kept row.
template <class T, class Pick>
void fold_sums(Side<T> side, Pick pick, T* own, T* other) {
  for_vectors<T>(side.kept.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
    Vec<T> own_sum{}, other_sum{};
    for (int64_t i = 0; i < side.reduced.size(); ++i) {
      const Vec<T> value = load(side.matrix[i] + j);
      own_sum = pick(i, j, own_sum + value, own_sum);
      other_sum = pick(i, j, other_sum, other_sum + value);
    }
    store(own + j, load(own + j, lanes) + own_sum, lanes);
    store(other + j, load(other + j, lanes) + other_sum, lanes);
  });
}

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

template <class T>
Walk<T> walk_of_all_pairs(Team team, Rows<T> rows, Phi phi) {
  return Walk<T>(team_for_pairs(team, double(rows.count) * rows.count, rows.width), phi);
}

template <class T>
void row_reduce(Team team, Rows<T> rows, Classes classes, Phi phi, Reduction reduction,
                Memo<T> memo, T* values) {
  const T empty = reduction == Reduction::kSum ? 0 : -kInfinity<T>;
  std::fill_n(values, 2 * rows.count, empty);
  Walk<T> walk = walk_of_all_pairs(team, rows, phi);
  walk_own_and_other(walk, rows, classes, memo, [&](Tile<T>& tile, const Int<T>* class_of) {
    tile.apply_phi();
    tile.set_diagonal(empty);
    const auto fold = [&](Side<T> side) {
      T *own = values + side.kept.begin, *other = own + rows.count;
      with_picker(class_of, side.reduced, side.kept, [&](auto pick) {
        if (reduction == Reduction::kSum) return fold_sums(side, pick, own, other);
        fold_logsumexps(side, pick, own, other);
      });
    };
    fold(tile.side());
    if (!tile.is_diagonal()) fold(tile.flipped_side());
  });
}

// The sum over i != j of phi_ij * (own_i within a class, u_i v_j between classes), and its
// gradient. The weights have one entry for each row, and padding.
template <class T>
double sum_over_pairs(Team team, Rows<T> rows, Classes classes, Phi phi, Memo<T> memo, const T* own,
                      const T* u, const T* v) {
  Walk<T> walk = walk_of_all_pairs(team, rows, phi);
  std::vector<double> totals(rows.count);  // by a block's first row, so that no thread shares one
  walk_own_and_other(walk, rows, classes, memo, [&](Tile<T>& tile, const Int<T>* class_of) {
    const int64_t down = tile.down->begin, across = tile.across->begin;
    const int64_t columns = tile.across->size();
    // Raw values at which phi is 0 take each row's pair with itself out of the sum.
    tile.set_diagonal(phi.kind == Kind::kRbf ? kInfinity<T> : 0);
    double total = 0;
    with_phi<T>(phi, [&](auto lanes_phi) {
      with_picker(class_of, *tile.down, *tile.across, [&, lanes_phi](auto pick) {
        const T *own_j = own + across, *u_j = u + across, *v_j = v + across;
        for (int64_t i = 0; i < tile.down->size(); ++i) {
          const T own_i = own[down + i], u_i = u[down + i], v_i = v[down + i];
          T* row = tile.matrix[i];
          Vec<T> sum{};
          for_vectors<T>(columns, [=, &sum](int64_t j, auto lanes) SK_LAMBDA {
            const Vec<T> value = lanes_phi.value(load(row + j));
            const Vec<T> weight =
                pick(i, j, own_i + load(own_j + j), u_i * load(v_j + j) + v_i * load(u_j + j));
            sum += keep(lanes, weight * value, T(0));
            store(row + j, weight * lanes_phi.slope(value));
          });
          total += sum_lanes<T>(sum);
        }
      });
    });
    totals[down] += tile.is_diagonal() ? total / 2 : total;
    tile.set_diagonal(0);
    if (rows.grad) tile.add_gradient();
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

template <class T>
double sum_total(Team team, Rows<T> rows, Classes classes, Phi phi, PairWeights weights) {
  if (phi.kind == Kind::kDot || phi.kind == Kind::kSquaredDistance) {
    return closed_sum_total(team, rows, classes, phi, weights);
  }
  const auto expand = [&](const double* by_class) {
    return per_row<T>(classes, [=](int64_t c) { return by_class[c]; });
  };
  double total = sum_over_pairs(team, rows, classes, phi, Memo<T>{}, expand(weights.own).data(),
                                expand(weights.row).data(), expand(weights.column).data());
  for (int64_t c = 0; weights.with_self && phi.kind == Kind::kRbf && c < classes.count; ++c) {
    total += phi.gain * weights.own[c] * classes[c].size();
  }
  return total;
}

template <class T>
void row_reduce_grad(Team team, Rows<T> rows, Classes classes, Phi phi, Reduction reduction,
                     Memo<T> memo, const T* values, const T* upstream) {
  const int64_t n = rows.count;
  const bool is_sum = reduction == Reduction::kSum;
  const std::vector<T> weights = padded_copy(upstream, (is_sum ? 2 : 3) * n),
                       peaks = padded_copy(values, 2 * n);
  if (is_sum) {
    const std::vector<T> ones(n + kLanes<T>, 1);
    sum_over_pairs(team, rows, classes, phi, memo, weights.data(), weights.data() + n, ones.data());
    return;
  }
  Walk<T> walk = walk_of_all_pairs(team, rows, phi);
  walk_own_and_other(walk, rows, classes, memo, [&](Tile<T>& tile, const Int<T>* class_of) {
    const T *weight_i = &weights[tile.down->begin], *weight_j = &weights[tile.across->begin];
    const T *peak_i = &peaks[tile.down->begin], *peak_j = &peaks[tile.across->begin];
    with_phi<T>(phi, [&](auto lanes_phi) {
      with_picker(class_of, *tile.down, *tile.across, [&, lanes_phi](auto pick) {
        tile.update([=](int64_t i, int64_t j, auto, Vec<T> raw) SK_LAMBDA {
          const auto of_i = [=](const T* at)
                                SK_LAMBDA { return pick(i, j, splat(at[i]), splat(at[n + i])); };
          const auto of_j = [=](const T* at)
                                SK_LAMBDA { return pick(i, j, load(at + j), load(at + n + j)); };
          const Vec<T> value = lanes_phi.value(raw);
          const Vec<T> weight = of_i(weight_i) * exp_lanes<T>(value - of_i(peak_i)) +
                                of_j(weight_j) * exp_lanes<T>(value - of_j(peak_j));
          const Vec<T> plain = weight_i[2 * n + i] + load(weight_j + 2 * n + j);
          return lanes_phi.slope(value) * pick(i, j, weight + plain, weight);
        });
      });
    });
    tile.set_diagonal(0);
    tile.add_gradient();
  });
}
