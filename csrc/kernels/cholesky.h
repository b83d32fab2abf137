// The log-determinant and the inverse of one symmetric matrix, from A = U^T U.
//
// Row operations turn [A | I] into [U | M], with M the inverse of U^T. The inverse of A is M^T M.
// All three steps are products whose operands are both read row by row.

// The first pass over a large block faults in gigabytes, which would hold up Ctrl-C for seconds.
template <class Visit>
SK_INLINE void for_block_rows(Team team, int64_t size, Visit visit) {
  for (int64_t i = 0; i < size; ++i) {
    if (i % 256 == 255) team.stop_if_asked();
    visit(i);
  }
}

template <class T>
class Cholesky {
 public:
  // Before factor(): the upper triangle of A, without its diagonal. After invert(): all of A^-1.
  Matrix<T> matrix;
  // The diagonal is kept apart, in double, so that a small jitter on it is not rounded away.
  double* diagonal;

  explicit Cholesky(Team team) : team_(team) {}

  void start(int64_t size, bool wants_inverse) {
    size_ = size, padded_ = round_up(size, kColumnUnit<T>);
    const int64_t stride = odd_stride<T>(padded_), entries = round_up(size, kLanes<T>) * stride;
    matrix = {memory_.reserve(entries * (wants_inverse ? 2 : 1)), stride};
    half_inverse_ = {wants_inverse ? matrix.data + entries : nullptr, stride};
    diagonal = diagonal_memory_.reserve(size);
  }

  // NaN if a pivot is not above min_pivot times its diagonal entry.
  double factor(double min_pivot) {
    min_pivot_ = min_pivot, logdet_ = 0, product_ = 1;
    for_block_rows(team_, size_, [&](int64_t i) {
      // What lies below the diagonal or past the end is never used, but should not be denormal.
      std::fill(matrix[i] + i / kPanel<T> * kPanel<T>, matrix[i] + i + 1, T(0));
      std::fill(matrix[i] + size_, matrix[i] + padded_, T(0));
      if (!half_inverse_.data) return;
      std::fill_n(half_inverse_[i], std::min(padded_, round_up(i + 1, kPanel<T>)), T(0));
      half_inverse_[i][i] = 1;
    });
    return eliminate({0, size_}) ? logdet_ + std::log(product_) : std::nan("");
  }

  void invert() {
    const auto depths = [&](int64_t j) { return Range{j, size_}; };
    add_product<true>(matrix, {0, size_}, {0, size_}, half_inverse_, half_inverse_, depths, true);
    mirror(matrix, size_);
  }

 private:
  bool eliminate(Range rows) {
    if (rows.size() <= kStripRows) return eliminate_strip(rows);
    const int64_t middle = rows.begin + round_up(rows.size() / 2, kStripRows);
    const Range done{rows.begin, middle}, rest{middle, rows.end};
    if (!eliminate(done)) return false;
    add_product<false>(
        matrix, rest, {middle, size_}, matrix, matrix, [=](int64_t) { return done; }, true);
    if (half_inverse_.data) {
      const auto depths = [=](int64_t j) { return Range{std::max(j, done.begin), done.end}; };
      add_product<false>(half_inverse_, rest, {0, middle}, matrix, half_inverse_, depths, false);
    }
    return eliminate(rest);
  }

  bool eliminate_strip(Range rows) {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const double pivot = diagonal[i] + matrix[i][i];
      if (!(pivot > 0 && pivot > min_pivot_ * diagonal[i] && pivot < kInfinity<double>))
        return false;
      // One logarithm serves many pivots, for as long as their product stays in range.
      if (const double product = product_ * pivot; product > 1e-200 && product < 1e200) {
        product_ = product;
      } else {
        logdet_ += std::log(pivot);
      }
      const T scale = 1 / std::sqrt(pivot);
      const int64_t later = rows.end - i - 1;
      std::array<T, kStripRows> factors;
      for (int64_t r = 0; r < later; ++r) factors[r] = matrix[i][i + 1 + r] * scale;
      const auto sweep = [&](Matrix<T> target, int64_t begin, int64_t end) SK_LAMBDA {
        for (int64_t j = begin; j < end; j += kLanes<T>) {
          T* entry = target[i] + j;
          const Vec<T> row = load(entry) * scale;
          store(entry, row);
          for (int64_t r = 0; r < later; ++r) {
            entry += target.stride;
            store(entry, load(entry) - factors[r] * row);
          }
        }
      };
      sweep(matrix, i / kLanes<T> * kLanes<T>, size_);
      if (half_inverse_.data) sweep(half_inverse_, 0, i + 1);
    }
    return true;
  }

  // Subtracts from out[i][j], or with kSet stores there, the sum of left[k][i] * right[k][j] over
  // the k in depths(first column of j's panel).
  template <bool kSet, class Depths>
  void add_product(Matrix<T> out, Range rows, Range columns, Matrix<T> left, Matrix<T> right,
                   Depths depths, bool upper_only) const {
    // A task's part of `left`, kChunk x kDepth, stays in L2 while the panels pass through L1.
    constexpr int kChunk = 192, kDepth = 128;
    columns.begin -= columns.begin % kPanel<T>;
    const int64_t across = divide_up(columns.size(), kChunk);
    const auto task = [&](int64_t index, int) {
      const int64_t top = rows.begin + index / across * kChunk;
      const int64_t first = columns.begin + index % across * kChunk;
      const int64_t last = std::min(columns.end, first + kChunk);
      const Range all = depths(first);
      for (int64_t k = all.begin; k < all.end; k += kDepth) {
        for (int64_t j = first; j < last; j += kPanel<T>) {
          const int64_t begin = std::max(k, depths(j).begin), end = std::min(k + kDepth, all.end);
          int64_t bottom = std::min(rows.end, top + kChunk);
          if (upper_only) bottom = std::min(bottom, j + kPanel<T>);
          if (begin >= end || top >= bottom) continue;
          const Matrix<T> corner{out[top] + j, out.stride};
          const bool is_first = begin == depths(j).begin;
          panel_product<T>(
              bottom - top, columns.end - j, end - begin, {left[begin] + top, 1, left.stride},
              {right[begin] + j, right.stride}, {}, Multiply{},
              [=](int64_t i, int at, Vec<T> sum) SK_LAMBDA {
                T* entry = corner[i] + at;
                store(entry, !kSet ? load(entry) - sum : is_first ? sum : load(entry) + sum);
              });
        }
      }
    };
    const int64_t tasks = divide_up(rows.size(), kChunk) * across;
    if (tasks == 1) return task(0, 0);
    const double work = double(rows.size()) * columns.size() * depths(columns.begin).size();
    team_.for_work(work / 2).for_each(tasks, task);
  }

  const Team team_;
  int64_t size_, padded_;
  double min_pivot_, logdet_, product_;
  Matrix<T> half_inverse_;
  Buffer<T> memory_;
  Buffer<double> diagonal_memory_;
};

// Calls solve(solver, block) for each block, with one Solver(team) for each thread.
// A block that would keep one thread busy long after the others gets the whole team to itself.
template <class Solver, class Cost, class Solve>
void for_each_block(Team team, int64_t count, Cost cost, Solve solve) {
  constexpr double kSharedCost = 2e7;    // below this, a block does not split well
  constexpr double kLongestCost = 2e10;  // above this, Ctrl-C could wait long for a worker
  constexpr double kShortCost = 1e9;     // below this, a whole call can wait to see Ctrl-C
  constexpr double kTaskCost = 1e5;
  double total = 0;
  for (int64_t block = 0; block < count; ++block) total += cost(block);
  team = team.for_work(total);
  const double limit = std::clamp(total / team.size(), kSharedCost, kLongestCost);
  std::vector<int64_t> shared;
  std::vector<std::pair<double, Range>> tasks;
  for (int64_t block = 0; block < count; ++block) {
    if (cost(block) > limit || count == 1) {
      shared.push_back(block);
    } else if (!tasks.empty() && tasks.back().second.end == block &&
               tasks.back().first < kTaskCost) {
      tasks.back().first += cost(block), tasks.back().second.end += 1;
    } else {
      tasks.push_back({cost(block), {block, block + 1}});
    }
  }
  if (!shared.empty()) {
    Solver solver(team);
    team.alone().for_each(shared.size(), [&](int64_t index, int) { solve(solver, shared[index]); });
  }
  const auto solve_tasks = [&](Solver& solver, Range run) {
    for (int64_t task = run.begin; task < run.end; ++task) {
      const Range blocks = tasks[task].second;
      for (int64_t block = blocks.begin; block < blocks.end; ++block) solve(solver, block);
    }
  };
  // Even tasks go in runs, which keeps rows on the core that gathered them.
  const auto is_even = [&](const auto& task) { return task.first * tasks.size() < 1.5 * total; };
  if (total < kShortCost && tasks.size() >= 8u * team.size() &&
      std::all_of(tasks.begin(), tasks.end(), is_even)) {
    return team.for_runs(tasks.size(), [&](Range run) {
      Solver solver(team.alone());
      solve_tasks(solver, run);
    });
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.first > b.first; });
  std::vector<std::unique_ptr<Solver>> solvers(team.size());
  team.for_each(tasks.size(), [&](int64_t index, int worker) {
    if (!solvers[worker]) solvers[worker].reset(new Solver(team.alone()));
    solve_tasks(*solvers[worker], {index, index + 1});
  });
}

// In multiply-adds. The terms after the first stand for the row operations and the set-up.
inline double factoring_cost(double size) { return size * size * (size / 2 + 64) + 4000; }

template <class T>
void cholesky_logdet(Team team, const T* matrices, int64_t count, int64_t size, double min_pivot,
                     T* logdets, T* inverses) {
  const auto cost = [&](int64_t) { return factoring_cost(size); };
  for_each_block<Cholesky<T>>(team, count, cost, [&](Cholesky<T>& solver, int64_t block) {
    const Matrix<const T> source{matrices + block * size * size, size};
    solver.start(size, inverses);
    const Matrix<T> matrix = solver.matrix;
    // With the lower triangle's transpose beside it, the upper triangle is a row-wise mean.
    for_block_rows(team, size, [&](int64_t i) { std::copy_n(source[i], i + 1, matrix[i]); });
    mirror<T, true>(matrix, size);
    for_block_rows(team, size, [&](int64_t i) {
      solver.diagonal[i] = source[i][i];
      for (int64_t j = i + 1; j < size; ++j) matrix[i][j] = matrix[i][j] / 2 + source[i][j] / 2;
    });
    logdets[block] = solver.factor(min_pivot);
    if (std::isnan(logdets[block]) || !inverses) return;
    solver.invert();
    copy_rows<T>({matrix.data, matrix.stride}, size, size, {inverses + block * size * size, size});
  });
}
