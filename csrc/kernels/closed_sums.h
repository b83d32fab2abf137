// Weighted sums of dot products or squared distances from class moments, in O(n d).
//
// Both are sums over the columns and the classes, so a task takes some of each.
// With u and v the row and column weights, and n and mean those of one class:
//   U = sum(u n), V = sum(v n), u_mean = sum(u n mean), v_mean = sum(v n mean).

template <class T>
class ClosedSums {
 public:
  ClosedSums(Rows<T> rows, Classes classes, Phi phi, PairWeights weights)
      : rows_(rows), classes_(classes), phi_(phi), weights_(weights) {
    if (classes.count == 1) weights_.row = {nullptr, 0};  // or its terms would only nearly cancel
    for (int64_t c = 0; c < classes.count; ++c) {
      U_ += weights_.row[c] * classes[c].size(), V_ += weights.column[c] * classes[c].size();
      crosses_classes_ |= weights_.row[c] != 0;
    }
  }

  double total(Team team) const {
    if (!classes_.count) return 0;
    team = team_for_entries(team, rows_.count * rows_.width);
    // Runs of rows suit the caches better than slices of columns, but classes must stay apart.
    const int64_t runs = crosses_classes_ || classes_.count < team.size() ? 1 : team.size();
    const int64_t wanted = round_up(divide_up(rows_.width, kSliceColumns), team.size() / runs);
    const int64_t step = round_up(divide_up(rows_.width, wanted), kCacheLine / sizeof(T));
    const int64_t slices = divide_up(rows_.width, step);
    const auto first_class = [&](int64_t run) {
      const int64_t* offsets = classes_.offsets;
      return std::lower_bound(offsets, offsets + classes_.count, rows_.count * run / runs) -
             offsets;
    };
    std::vector<double> totals(runs * slices);
    const auto add_part = [&](int64_t run, int64_t slice) {
      const Range columns{slice * step, std::min(rows_.width, (slice + 1) * step)};
      totals[run * slices + slice] = part({first_class(run), first_class(run + 1)}, columns);
    };
    team.for_runs(totals.size(), [&](Range tasks) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task)
        add_part(task / slices, task % slices);
    });
    return phi_.gain * std::accumulate(totals.begin(), totals.end(), 0.0);
  }

 private:
  static constexpr int kSliceColumns = 512;
  using Slice = std::array<double, kSliceColumns>;

  bool is_dot() const { return phi_.kind == Kind::kDot; }

  const T* row_at(int64_t i, Range columns) const {
    return rows_.data + i * rows_.width + columns.begin;
  }

  // Distances are measured from a class's first row, which keeps a tight, far class exact.
  const T* anchor_of(int64_t c, Range columns) const {
    static constexpr std::array<T, kSliceColumns> kZeros{};
    return is_dot() ? kZeros.data() : row_at(classes_[c].begin, columns);
  }

  // A class's mean and its summed squares, both from its anchor.
  SK_INLINE void moments(int64_t c, Range columns, Slice& mean, Slice& squares) const {
    const int64_t width = columns.size();
    const T *anchor = anchor_of(c, columns), *last = row_at(classes_[c].end - 1, columns);
    const double share = 1.0 / classes_[c].size();
    for (int64_t k = 0; k < width; ++k) {
      const double entry = double(last[k]) - anchor[k];
      mean[k] = share * entry, squares[k] = entry * entry;
    }
    for (int64_t i = classes_[c].begin + !is_dot(); i < classes_[c].end - 1; ++i) {
      const T* row = row_at(i, columns);
      for (int64_t k = 0; k < width; ++k) {
        const double entry = double(row[k]) - anchor[k];
        mean[k] += share * entry, squares[k] += entry * entry;
      }
    }
  }

  double part(Range classes, Range columns) const {
    const int64_t width = columns.size();
    const T* origin = anchor_of(0, columns);
    Slice u_mean, v_mean, total, local, squares;
    for (Slice* sums : {&u_mean, &v_mean, &total}) std::fill_n(sums->data(), width, 0.0);
    for (int64_t c = 0; crosses_classes_ && c < classes_.count; ++c) {
      const double n = classes_[c].size(), u = weights_.row[c], v = weights_.column[c];
      const T* anchor = anchor_of(c, columns);
      moments(c, columns, local, squares);
      for (int64_t k = 0; k < width; ++k) {
        const double mean = local[k] + (double(anchor[k]) - origin[k]);
        u_mean[k] += u * n * mean, v_mean[k] += v * n * mean;
      }
    }
    for (int64_t c = classes.begin; c < classes.end; ++c) {
      const double n = classes_[c].size(), u = weights_.row[c], v = weights_.column[c];
      const double within = weights_.own[c];
      // The weight of a class's squares about its mean (distances), or about 0 (dot products).
      const double weight = is_dot() ? (weights_.with_self ? 0 : -within)
                                     : 2 * within * n + u * (V_ - v * n) + v * (U_ - u * n);
      const double centring = is_dot() ? 0 : weight;
      // The means contribute n mean (own mean + cross u v_mean).
      const double own = is_dot() ? (within - u * v) * n : u * V_ + v * U_;
      const double cross = is_dot() ? 1 : -2, gain = phi_.gain;
      const T* anchor = anchor_of(c, columns);
      moments(c, columns, local, squares);
      Slice offset;
      if (crosses_classes_) {
        for (int64_t k = 0; k < width; ++k) {
          const double mean = local[k] + (double(anchor[k]) - origin[k]);
          total[k] += weight * squares[k] - centring * n * local[k] * local[k] +
                      n * mean * (own * mean + cross * u * v_mean[k]);
          offset[k] = gain * (2 * own * mean + cross * (u * v_mean[k] + v * u_mean[k]) -
                              2 * centring * local[k]);
        }
      } else {
        const double of_mean = own - centring;
        for (int64_t k = 0; k < width; ++k) {
          total[k] += weight * squares[k] + of_mean * n * local[k] * local[k];
          offset[k] = 2 * gain * of_mean * local[k];
        }
      }
      const double slope = 2 * gain * weight;
      for (int64_t i = classes_[c].begin; rows_.grad && i < classes_[c].end; ++i) {
        const T* row = row_at(i, columns);
        T* __restrict grad = rows_.grad + i * rows_.width + columns.begin;
        for (int64_t k = 0; k < width; ++k) grad[k] += T(slope * (row[k] - anchor[k]) + offset[k]);
      }
    }
    return std::accumulate(total.begin(), total.begin() + width, 0.0);
  }

  const Rows<T> rows_;
  const Classes classes_;
  const Phi phi_;
  PairWeights weights_;
  double U_ = 0, V_ = 0;
  bool crosses_classes_ = false;
};
