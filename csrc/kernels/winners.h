// The best row of each class in a tile, and the gradient through those winners alone.

// The rows of one class that lie in one block, counted from the block's start.
struct Segment {
  int64_t label, begin, end;
  bool is_whole;  // whether the class has no rows in other blocks
};

// The blocks before `first` are of another side, and get none.
template <class T>
std::vector<std::vector<Segment>> segments_of_blocks(const Walk<T>& walk, Classes classes,
                                                     int64_t first = 0) {
  std::vector<std::vector<Segment>> all(first);
  while (all.size() < walk.blocks.size()) {
    const Block<T>& block = walk.blocks[all.size()];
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

  int64_t segments() const { return count_; }

  // Lists each pair for its kept row and for its winner.
  void link(LinkLists<T>& of_kept, LinkLists<T>& of_winners) const {
    const int32_t size = kept_->size();
    for (int64_t s = 0; s < count_; ++s) {
      const T* weights = weights_[s];
      const Int<T>* rows = rows_[s];
      for (int32_t j = 0; j < size; ++j) {
        const T weight = weights[j];
        const int32_t winner = rows[j];
        if (weight == 0) continue;
        of_kept.add(j, {winner, weight});
        of_winners.add(winner, {j, weight});
      }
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

  void add_sparse_gradient(const Tile<T>& tile, Phi phi) {
    if (!for_across.segments() && !for_down.segments()) return;
    const Rows<T> down = tile.down->source, across = tile.across->source;
    of_down_.start(down.count,
                   across.count + (tile.is_diagonal() ? for_across : for_down).segments());
    of_across_.start(across.count, down.count + for_across.segments());
    for_across.link(tile.is_diagonal() ? of_down_ : of_across_, of_down_);
    for_down.link(of_down_, of_across_);
    pull(phi, down, across, [&](int64_t i) { return of_down_[i]; });
    pull(phi, across, down, [&](int64_t j) { return of_across_[j]; });
  }

  void add_gradient(Tile<T>& tile, Phi phi) {
    if (!is_dense(tile)) return add_sparse_gradient(tile, phi);
    const Matrix<T> matrix = tile.matrix;
    std::fill(matrix[0], matrix[tile.down->size()], T(0));
    for_across.spread(matrix.data, matrix.stride, 1);
    (tile.is_diagonal() ? for_across : for_down).spread(matrix.data, 1, matrix.stride);
    tile.add_gradient();
  }

 private:
  LinkLists<T> of_down_, of_across_;
};
