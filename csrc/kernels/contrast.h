// Each row's logsumexp over all columns, less its mean logit with its own class, and the gradient.
//
// A row's positives and negatives are summed apart. So a softmax that is nearly 1 at a row's one
// positive is never taken from 1, and a loss that has converged keeps its digits.

// What is known of some rows' softmaxes. Exponentials are of gain * (product - peak).
template <class T>
class Softmaxes {
 public:
  std::vector<Int<T>> classes;  // numbered as x's are

  void start(std::vector<Int<T>> row_classes, int copies) {
    classes = std::move(row_classes);
    stride_ = round_up(classes.size(), kCacheLine), copies_ = copies;
    peaks_.assign(copies * stride_, -kInfinity<T>);
    for (auto* sums : {&positives_, &negatives_, &products_}) sums->assign(copies * stride_, 0);
  }

  // Takes in a tile whose kept rows are these. A row's product with itself is -inf.
  void fold(Side<T> side, const Int<T>* column_classes, T rate, int copy) {
    const int64_t count = side.reduced.size(), first = side.kept.begin;
    for_vectors<T>(side.kept.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
      const int64_t at = copy * stride_ + first + j;
      const Matrix<T> matrix{side.matrix.data + j, side.matrix.stride};
      const Vec<T> before = load(&peaks_[at], lanes);
      Vec<T> peak = before, odd_peak = load(matrix[count - 1]);  // two chains hide the latency
      for (int64_t i = 0; i + 1 < count; i += 2) {
        peak = larger(load(matrix[i]), peak), odd_peak = larger(load(matrix[i + 1]), odd_peak);
      }
      peak = larger(peak, odd_peak);
      const Vec<T> shift = finite_peak<T>(peak);
      const Mask<T> own = load(&classes[first + j]);
      Vec<T> positives{}, negatives{}, products{};
      for (int64_t i = 0; i < count; ++i) {
        const Vec<T> product = load(matrix[i]), share = exp2_lanes<T>(product - shift, rate);
        const Mask<T> is_positive = own == column_classes[i];
        positives = is_positive ? positives + share : positives;
        negatives = is_positive ? negatives : negatives + share;
        products = is_positive & (product != -kInfinity<T>) ? products + product : products;
      }
      const Vec<T> fade = exp2_lanes<T>(before - shift, rate);
      store(&peaks_[at], peak, lanes);
      store(&positives_[at], load(&positives_[at], lanes) * fade + positives, lanes);
      store(&negatives_[at], load(&negatives_[at], lanes) * fade + negatives, lanes);
      store(&products_[at], load(&products_[at], lanes) + products, lanes);
    });
  }

  // Gives the terms of rows that have met all their columns, and readies `slope`.
  // counts[a] is how many positives a row of class a has.
  void finish(Range rows, const int64_t* counts, double gain, const T* weights, T* terms) {
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      T peak = peaks_[i];
      for (int copy = 1; copy < copies_; ++copy) peak = larger(peaks_[copy * stride_ + i], peak);
      double positives = 0, negatives = 0, products = 0;
      for (int64_t at = i; at < copies_ * stride_; at += stride_) {
        const double fade = peaks_[at] == peak ? 1 : std::exp(gain * (peaks_[at] - peak));
        positives += fade * positives_[at], negatives += fade * negatives_[at];
        products += products_[at];
      }
      const double count = classes[i] < 0 ? 0 : counts[classes[i]], all = positives + negatives;
      if (!count) {
        terms[i] = products_[i] = positives_[i] = negatives_[i] = 0, peaks_[i] = kInfinity<T>;
        continue;
      }
      terms[i] = count == 1 && positives > negatives
                     ? std::log1p(T(negatives / positives))
                     : std::max(std::log(T(all)) + gain * (peak - products / count), 0.0);
      peaks_[i] = peak, positives_[i] = positives / count, negatives_[i] = negatives / count;
      products_[i] = weights ? gain * weights[i] / all : 0;
    }
  }

  // The slope of a weighted term in one product. of(array) reads the entry for its row.
  struct Slope {
    const T *peaks, *positives, *negatives, *factors;

    template <class Of>
    SK_INLINE Vec<T> operator()(Vec<T> product, Mask<T> is_positive, T rate, Of of) const {
      const Vec<T> share = exp2_lanes<T>(product - of(peaks), rate);
      return of(factors) * (is_positive ? share - of(positives) - of(negatives) : share);
    }
  };

  Slope slope(int64_t first) const {
    return {&peaks_[first], &positives_[first], &negatives_[first], &products_[first]};
  }

 private:
  // Each worker of a sweep has a copy. `finish` leaves the arrays of a Slope in the first.
  std::vector<T> peaks_, positives_, negatives_, products_;
  int64_t stride_ = 0;
  int copies_ = 0;
};

template <class T>
class Contrast {
 public:
  Contrast(Team team, const Batch<T>& x, Columns<T> columns, double gain, bool mirrored)
      : x_(x),
        gain_(gain),
        rate_(gain / kLog2),
        is_symmetric_(columns.count == 1 && !columns.sides[0]),
        is_mirrored_(mirrored),
        column_count_(count_columns(x, columns)),
        walk_(team_for_pairs(team, double(x.rows.count) * column_count_, x.rows.width),
              {Kind::kDot, 1, 0}),
        positives_(x.classes.count) {
    ours_.start(class_of_each_row<T>(x.classes), is_symmetric_ ? 1 : walk_.workers());
    if (is_symmetric_) {
      walk_.rows = walk_.columns = walk_.add(x.rows, {0, x.rows.count});
      walk_.pack(walk_.rows);
    } else {
      walk_.add_rows(x.rows, {0, x.rows.count});
    }
    sides_.reserve(columns.count);
    for (int64_t s = 0; s < columns.count; ++s) add_side(columns.sides[s]);
    if (mirrored) theirs_.start(sides_[0].classes, 1);
  }

  void run(const T* weights, T* terms) {
    // Where columns have terms too, no slope is known until every row has been seen.
    const Range all = walk_.rows;
    const int64_t step = is_symmetric_ || is_mirrored_ ? all.size() : 1;
    if (weights) reserve_products(step);
    const auto finish_columns = [&] {
      std::vector<int64_t> sizes(x_.classes.count);
      for (int64_t a = 0; a < x_.classes.count; ++a) sizes[a] = x_.classes[a].size();
      const int64_t n = x_.rows.count;
      theirs_.finish({0, sides_[0].count}, sizes.data(), gain_, weights ? weights + n : nullptr,
                     terms + n);
    };
    if (is_mirrored_ && !all.size()) finish_columns();
    for (panel_ = {0, step}; panel_.begin < all.end; panel_ = {panel_.end, panel_.end + step}) {
      visit({x_.rows.scales != nullptr, false},
            [&](Tile<T>& tile, int worker) { fold(tile, worker); });
      const Range rows{walk_.blocks[panel_.begin].begin, walk_.blocks[panel_.end - 1].end()};
      ours_.finish(rows, positives_.data(), gain_, weights, terms);
      if (is_mirrored_) finish_columns();
      if (weights) visit({true, true}, [&](Tile<T>& tile, int) { add_gradient(tile); });
    }
  }

 private:
  struct ColumnSide {
    Range blocks;
    int64_t count;
    bool is_x;
    std::vector<Int<T>> classes;
  };

  static int64_t count_columns(const Batch<T>& x, Columns<T> columns) {
    int64_t count = 0;
    for (int64_t s = 0; s < columns.count; ++s) {
      count += (columns.sides[s] ? *columns.sides[s] : x).rows.count;
    }
    return count;
  }

  void add_side(const Batch<T>* other) {
    const Batch<T>& y = other ? *other : x_;
    const std::vector<int64_t> matches = matching_classes(y, x_);
    for (int64_t b = 0; b < y.classes.count; ++b) {
      if (matches[b] >= 0) positives_[matches[b]] += y.classes[b].size() - !other;
    }
    sides_.push_back({is_symmetric_ ? walk_.rows : walk_.add_columns(y.rows), y.rows.count, !other,
                      per_row<Int<T>>(y.classes, [&](int64_t b) { return matches[b]; })});
  }

  const ColumnSide& side_of(const Tile<T>& tile) const {
    const int64_t number = walk_.number_of(tile.down);
    return *std::partition_point(sides_.begin(), sides_.end(),
                                 [=](const ColumnSide& side) { return side.blocks.end <= number; });
  }

  template <class Visit>
  void visit(typename Sweep<T>::Pass pass, const Visit& visit) {
    is_symmetric_ ? walk_.run(panel_, panel_, visit) : walk_.sweep(panel_, pass, visit);
  }

  // Keeps a panel's products for its gradient, if they take at most 4 MiB or four times the rows.
  // Past that, the rows are narrow and their products cheap, or the panel is a large square.
  void reserve_products(int64_t panel_blocks) {
    if (!panel_blocks) return;
    const int64_t n = x_.rows.count, longest = walk_.blocks[0].size();
    const double entries = double(std::min(n, panel_blocks * longest)) * column_count_;
    if (entries > std::max(1048576.0, 4.0 * (n + column_count_) * x_.rows.width)) return;
    // Below this width, a product takes less time than a round trip through fresh memory.
    constexpr int kWideRows = 192;
    if (entries * sizeof(T) > kMaxReusedBytes && Packed<T>::depth_of(x_.rows) < kWideRows) return;
    kept_.stride = odd_stride<T>(round_up(longest, kColumnUnit<T>));
    int64_t rows = 0;
    for (int64_t b = walk_.columns.begin; b < walk_.columns.end; ++b) {
      kept_rows_.push_back(rows);
      rows +=
          round_up(walk_.blocks[b].size(), kLanes<T>) * (panel_blocks - (is_symmetric_ ? b : 0));
    }
    kept_.data = kept_memory_.reserve(rows * kept_.stride);
  }

  Matrix<T> kept(const Tile<T>& tile) const {
    const int64_t down = walk_.number_of(tile.down);
    const int64_t across = tile.across->begin / walk_.blocks[0].size();
    const int64_t before = across - (is_symmetric_ ? down : panel_.begin);
    const int64_t first = kept_rows_[down - walk_.columns.begin];
    return {kept_[first + before * round_up(tile.down->size(), kLanes<T>)], kept_.stride};
  }

  void set_own_pairs(Tile<T>& tile, T value) const {
    if (!side_of(tile).is_x) return;
    const Block<T>&down = *tile.down, &across = *tile.across;
    for (int64_t i = std::max(down.begin, across.begin); i < std::min(down.end(), across.end());
         ++i) {
      tile.matrix[i - down.begin][i - across.begin] = value;
    }
  }

  // The softmaxes of the tile's columns, if they have terms.
  Softmaxes<T>* softmaxes_down(const Tile<T>& tile) {
    return is_symmetric_                                  ? &ours_
           : is_mirrored_ && &side_of(tile) == &sides_[0] ? &theirs_
                                                          : nullptr;
  }

  void fold(Tile<T>& tile, int worker) {
    if (kept_.data) tile.matrix = kept(tile);
    tile.compute();
    set_own_pairs(tile, -kInfinity<T>);
    ours_.fold(tile.side(), &side_of(tile).classes[tile.down->begin], rate_,
               is_symmetric_ ? 0 : worker);
    Softmaxes<T>* down = softmaxes_down(tile);
    if (!down || tile.is_diagonal()) return;
    down->fold(tile.flipped_side(), &ours_.classes[tile.across->begin], rate_, 0);
  }

  void add_gradient(Tile<T>& tile) {
    if (!tile.down->source.grad && !tile.across->source.grad) return;
    if (!kept_.data) tile.compute();
    const Matrix<T> products = kept_.data ? kept(tile) : tile.matrix, slopes = tile.matrix;
    const Softmaxes<T>* down = softmaxes_down(tile);
    const auto of_row = ours_.slope(tile.across->begin);
    const auto of_column = down ? down->slope(tile.down->begin) : of_row;
    const Int<T>* row_classes = &ours_.classes[tile.across->begin];
    const Int<T>* column_classes = &side_of(tile).classes[tile.down->begin];
    const int64_t count = tile.down->size(), size = tile.across->size();
    const T rate = rate_;
    with_flag(down, [=](auto both_ways) {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < size; j += kLanes<T>) {
          const Vec<T> product = load(products[i] + j);
          const Mask<T> is_positive = load(row_classes + j) == column_classes[i];
          Vec<T> slope = of_row(product, is_positive, rate,
                                [=](const T* at) SK_LAMBDA { return load(at + j); });
          if constexpr (decltype(both_ways)::value) {
            slope += of_column(product, is_positive, rate,
                               [=](const T* at) SK_LAMBDA { return splat(at[i]); });
          }
          store(slopes[i] + j, slope);
        }
      }
    });
    set_own_pairs(tile, 0);
    tile.add_gradient();
  }

  const Batch<T> x_;
  const double gain_;
  const T rate_;
  const bool is_symmetric_, is_mirrored_;
  const int64_t column_count_;
  Sweep<T> walk_;
  std::vector<ColumnSide> sides_;
  std::vector<int64_t> positives_;  // of a row, for each class of x
  Softmaxes<T> ours_, theirs_;
  Range panel_{};  // the blocks of rows in hand
  Matrix<T> kept_;
  std::vector<int64_t> kept_rows_;  // where the tiles of each block of columns start
  ReusedBuffer<T, Contrast> kept_memory_;
};

template <class T>
void contrast(Team team, Batch<T> x, Columns<T> columns, double gain, bool mirrored,
              const T* weights, T* terms) {
  Contrast<T>(team, x, columns, gain, mirrored).run(weights, terms);
}
