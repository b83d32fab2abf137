// The best row of each class in a tile, and the gradient through those winners alone.

// The rows of one class that lie in one block, counted from the block's start.
struct Segment {
  int64_t label, begin, end;
  bool is_whole;  // whether the class has no rows in other blocks
};

template <class T>
std::vector<std::vector<Segment>> segments_of_blocks(const Walk<T>& walk, Classes classes) {
  std::vector<std::vector<Segment>> all;
  for (const Block<T>& block : walk.blocks) {
    const int64_t* after =
        std::upper_bound(classes.offsets, classes.offsets + classes.count, block.begin);
    std::vector<Segment>& segments = all.emplace_back();
    for (int64_t c = after - classes.offsets - 1; c < classes.count; ++c) {
      if (classes[c].begin >= block.end()) break;
      const int64_t begin = std::max(classes[c].begin, block.begin);
      const int64_t end = std::min(classes[c].end, block.end());
      segments.push_back(
          {c, begin - block.begin, end - block.begin, end - begin == classes[c].size()});
    }
  }
  return all;
}

template <class T>
struct Best {
  Vec<T> raw;
  Mask<T> row;
};

// phi is monotonic in the raw value, so winners can be found before phi is applied.
template <bool kRises, class T>
SK_INLINE Best<T> better(Best<T> old, Best<T> challenger) {
  const Mask<T> wins = kRises ? challenger.raw > old.raw : challenger.raw < old.raw;
  const Vec<T> raw = kRises ? larger(challenger.raw, old.raw)
                            : (challenger.raw < old.raw ? challenger.raw : old.raw);
  return {raw, wins ? challenger.row : old.row};
}

// For the vector of kept rows at j, the winner among the segment's rows, counted in its block.
template <bool kRises, class T>
SK_INLINE Best<T> best_of_segment(Matrix<T> matrix, const Segment& segment, int64_t j) {
  Mask<T> row = splat(Int<T>(segment.begin));
  const T* entry = matrix[segment.begin] + j;
  Best<T> best{load(entry), row};
  for (int64_t i = segment.begin + 1; i < segment.end; ++i) {
    best = better<kRises, T>(best, {load(entry += matrix.stride), row += 1});
  }
  return best;
}

// Folds a segment's winners into the running ones of a class that spans several blocks.
template <bool kRises, class T>
void merge_winners(Side<T> side, const Segment& segment, T* raws, Int<T>* rows) {
  for_vectors<T>(side.kept.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
    Best<T> best = best_of_segment<kRises>(side.matrix, segment, j);
    best.row += Int<T>(side.reduced.begin);
    const Best<T> old{load(raws + j, lanes), load(rows + j, lanes)};
    const Best<T> merged = better<kRises, T>(old, best);
    const Mask<T> is_first = old.row < 0;
    store(raws + j, is_first ? best.raw : merged.raw, lanes);
    store(rows + j, is_first ? best.row : merged.row, lanes);
  });
}

template <class Use>
SK_INLINE void with_flag(bool flag, Use use) {
  flag ? use(std::true_type{}) : use(std::false_type{});
}

// One pair of a sparse gradient: another row, and its upstream gradient times its slope.
template <class T>
struct Link {
  int64_t offset;  // of the other row, in entries
  T weight;
};

template <bool kIsDot, int kVectors, class T, class Lanes>
SK_INLINE void pull_columns(const T* row, T* grad, const T* others, T* other_grads,
                            const Link<T>* links, int64_t count, Lanes lanes) {
  Vec<T> own[kVectors], sum[kVectors];
  SK_UNROLL for (int v = 0; v < kVectors; ++v) {
    own[v] = load(row + v * kLanes<T>, lanes), sum[v] = Vec<T>{};
  }
  for (int64_t link = 0; link < count; ++link) {
    const auto [offset, weight] = links[link];
    SK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t at = offset + v * kLanes<T>;
      const Vec<T> other = load(others + at, lanes), old = load(other_grads + at, lanes);
      const Vec<T> towards = kIsDot ? other : other - own[v];
      sum[v] += weight * towards;
      store(other_grads + at, kIsDot ? old + weight * own[v] : old - weight * towards, lanes);
    }
  }
  SK_UNROLL for (int v = 0; v < kVectors; ++v) {
    store(grad + v * kLanes<T>, load(grad + v * kLanes<T>, lanes) + sum[v], lanes);
  }
}

// Adds the gradient of row j's links to both of their ends, from exact differences.
template <class T>
void pull(Phi phi, Rows<T> rows, int64_t j, Rows<T> others, const Link<T>* links, int64_t count) {
  constexpr int kVectors = 4;
  const int64_t width = rows.width;
  const T* row = rows.data + j * width;
  T* grad = rows.grad + j * width;
  with_flag(phi.kind == Kind::kDot, [&](auto is_dot) SK_LAMBDA {
    constexpr bool kIsDot = decltype(is_dot)::value;
    int64_t k = 0;
    for (; k + kVectors * kLanes<T> <= width; k += kVectors * kLanes<T>) {
      pull_columns<kIsDot, kVectors>(row + k, grad + k, others.data + k, others.grad + k, links,
                                     count, Whole{});
    }
    for_vectors<T>(width - k, [&](int64_t step, auto lanes) SK_LAMBDA {
      const int64_t at = k + step;
      pull_columns<kIsDot, 1>(row + at, grad + at, others.data + at, others.grad + at, links, count,
                              lanes);
    });
  });
}

// For one side of a tile: each listed segment's winner for each kept row, and that pair's weight.
// A weight of 0 stands for no pair.
template <class T>
class Winners {
 public:
  void start(const Block<T>& reduced, const Block<T>& kept) {
    reduced_ = &reduced, kept_ = &kept, count_ = 0;
    const int64_t stride = odd_stride<T>(kept.size());
    weights_ = {weight_memory_.reserve(reduced.size() * stride), stride};
    rows_ = {row_memory_.reserve(reduced.size() * stride), stride};
  }

  std::pair<T*, Int<T>*> add_segment() {
    ++count_;
    return {weights_[count_ - 1], rows_[count_ - 1]};
  }

  int64_t pairs() const { return count_ * kept_->size(); }

  void pull_each(Phi phi) const {
    std::array<Link<T>, kMaxBlockRows<T>> links;
    for (int64_t j = 0; count_ && j < kept_->size(); ++j) {
      int64_t count = 0;
      for (int64_t s = 0; s < count_; ++s) {
        links[count] = {rows_[s][j] * kept_->source.width, weights_[s][j]};
        count += weights_[s][j] != 0;
      }
      if (count) pull(phi, kept_->source, j, reduced_->source, links.data(), count);
    }
  }

  // Adds each weight at winner * winner_step + kept row * kept_step.
  void spread(T* matrix, int64_t winner_step, int64_t kept_step) const {
    const int64_t size = kept_->size();
    for (int64_t s = 0; s < count_; ++s) {
      const T* weights = weights_[s];
      const Int<T>* rows = rows_[s];
      for (int64_t j = 0; j < size; ++j)
        matrix[rows[j] * winner_step + j * kept_step] += weights[j];
    }
  }

 private:
  const Block<T>*reduced_, *kept_;
  int64_t count_;
  Matrix<T> weights_;
  Matrix<Int<T>> rows_;
  Buffer<T> weight_memory_;
  Buffer<Int<T>> row_memory_;
};

// The winners of both sides of a tile.
template <class T>
struct alignas(kCacheLine) TileWinners {
  Winners<T> for_across, for_down;

  void start(const Tile<T>& tile) {
    for_across.start(*tile.down, *tile.across);
    for_down.start(*tile.across, *tile.down);
  }

  // A sparse pair costs about as much as this many pairs of a dense product.
  static constexpr int kSparseCost = 4;

  bool is_dense(const Tile<T>& tile) const {
    const int64_t dense = tile.down->size() * tile.across->size() / (tile.is_diagonal() ? 2 : 1);
    return (for_across.pairs() + for_down.pairs()) * kSparseCost > dense;
  }

  void pull_each(Phi phi) const {
    for_across.pull_each(phi);
    for_down.pull_each(phi);
  }

  void add_gradient(Tile<T>& tile, Phi phi) const {
    if (!is_dense(tile)) return pull_each(phi);
    const Matrix<T> matrix = tile.matrix;
    std::fill(matrix[0], matrix[tile.down->size()], T(0));
    for_across.spread(matrix.data, matrix.stride, 1);
    (tile.is_diagonal() ? for_across : for_down).spread(matrix.data, 1, matrix.stride);
    tile.add_gradient();
  }
};
