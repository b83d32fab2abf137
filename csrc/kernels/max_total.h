// The weighted sum of every row's maximum over every class, with its gradient and with no table.
//
// A class that lies in one block is settled inside each tile. Only the classes that span blocks
// keep running winners. To bound those, the rows are cut at class borders into chapters of so many
// blocks, and two chapters are taken at a time.

constexpr int kChapterBlocks = 64;

template <class T>
class MaxTotal {
 public:
  MaxTotal(Team team, Rows<T> rows, Classes classes, Phi phi, PairWeights weights)
      : rows_(rows),
        phi_(phi),
        weights_(weights),
        walk_(team_for_all_pairs(team, rows), phi),
        class_of_(class_of_each_row<T>(classes)),
        row_weights_(per_row<T>(classes, [&](int64_t c) { return weights.row[c]; })),
        slot_of_(classes.count),
        totals_(rows.count),
        scratch_(walk_.workers()) {
    for (int64_t c = 0, begin = 0; c < classes.count; ++c) {
      const int64_t end = classes[c].end;
      if (end - begin < kChapterBlocks * kBlockRows<T> && c + 1 < classes.count) continue;
      chapters_.push_back(walk_.add(rows, {std::exchange(begin, end), end}, classes));
    }
    walk_.pack({0, int64_t(walk_.blocks.size())});
    segments_ = segments_of_blocks(walk_, classes);
    for (const Range chapter : chapters_) {
      int64_t slots = 0, last = -1;
      for (int64_t b = chapter.begin; b < chapter.end; ++b) {
        const Segment& first = segments_[b].front();
        if (!first.is_whole && first.label != last) slot_of_[last = first.label] = slots++;
      }
      slots_ = std::max(slots_, slots);
    }
    running_raws_ = {raw_memory_.reserve(slots_ * rows.count), rows.count};
    running_rows_ = {row_memory_.reserve(slots_ * rows.count), rows.count};
  }

  double run() {
    for (size_t a = 0; a < chapters_.size(); ++a) {
      for (size_t b = a; b < chapters_.size(); ++b) {
        forget_winners(chapters_[a]), forget_winners(chapters_[b]);
        walk_.run(chapters_[a], chapters_[b],
                  [&](Tile<T>& tile, int worker) { find(tile, worker); });
        if (!slots_) continue;
        walk_.run(chapters_[a], chapters_[b],
                  [&](Tile<T>& tile, int worker) { settle(tile, worker); });
      }
    }
    return std::accumulate(totals_.begin(), totals_.end(), 0.0);
  }

 private:
  void forget_winners(Range chapter) {
    const int64_t begin = walk_.blocks[chapter.begin].begin,
                  end = walk_.blocks[chapter.end - 1].end();
    for (int64_t slot = 0; slot < slots_; ++slot) {
      std::fill(running_raws_[slot] + begin, running_raws_[slot] + end, T(0));
      std::fill(running_rows_[slot] + begin, running_rows_[slot] + end, -1);
    }
  }

  // Counts a class's winners for the kept rows, and lists them for the gradient.
  // best_at(j, lanes) gives them counted in their block, and negative for one in another.
  template <class BestAt>
  SK_INLINE void count(const Segment& segment, const Block<T>& kept, Winners<T>& winners,
                       BestAt best_at) {
    const std::pair<T*, Int<T>*> out = winners.add_segment();
    const T own = weights_.own[segment.label], column = weights_.column[segment.label];
    const T* row_weights = &row_weights_[kept.begin];
    const Int<T>*class_of = &class_of_[kept.begin], label = segment.label;
    totals_[kept.begin] += with_phi<T>(phi_, [&](auto phi) SK_LAMBDA {
      Vec<T> sum{};
      for_vectors<T>(kept.size(), [=, &sum](int64_t j, auto lanes) SK_LAMBDA {
        const Best<T> best = best_at(j, lanes);
        const Vec<T> value = phi.value(best.raw);
        const Vec<T> weight =
            load(class_of + j) == label ? splat(own) : column * load(row_weights + j);
        const Mask<T> is_here = best.row >= 0;
        sum += keep(lanes, is_here ? weight * value : Vec<T>{}, T(0));
        store(out.first + j, is_here ? weight * phi.slope(value) : Vec<T>{});
        store(out.second + j, best.row);
      });
      return sum_lanes<T>(sum);
    });
  }

  void find(Tile<T>& tile, int worker) {
    TileWinners<T>& winners = scratch_[worker];
    winners.start(tile);
    tile.compute();
    const auto search = [&](Side<T> side, Winners<T>& found) {
      with_flag(rises(phi_), [&](auto up) {
        constexpr bool kRises = decltype(up)::value;
        for (const Segment segment : segments_[walk_.number_of(&side.reduced)]) {
          if (segment.is_whole) {
            count(segment, side.kept, found,
                  [segment, matrix = side.matrix](int64_t j, auto)
                      SK_LAMBDA { return best_of_segment<kRises>(matrix, segment, j); });
          } else {
            const int64_t slot = slot_of_[segment.label];
            merge_winners<kRises>(side, segment, running_raws_[slot] + side.kept.begin,
                                  running_rows_[slot] + side.kept.begin);
          }
        }
      });
    };
    search(tile.side(), winners.for_across);
    if (!tile.is_diagonal()) search(tile.flipped_side(), winners.for_down);
    if (rows_.grad) winners.add_gradient(tile, phi_);
  }

  // Counts the final winners of the classes that span blocks, each in the tile that holds it.
  void settle(Tile<T>& tile, int worker) {
    TileWinners<T>& winners = scratch_[worker];
    winners.start(tile);
    const auto collect = [&](const Block<T>& reduced, const Block<T>& kept, Winners<T>& found) {
      const Int<T> begin = reduced.begin, size = reduced.size();
      for (const Segment& segment : segments_[walk_.number_of(&reduced)]) {
        if (segment.is_whole) continue;
        const T* raws = running_raws_[slot_of_[segment.label]] + kept.begin;
        const Int<T>* rows = running_rows_[slot_of_[segment.label]] + kept.begin;
        count(segment, kept, found, [=](int64_t j, auto lanes) SK_LAMBDA {
          const Mask<T> row = load(rows + j, lanes) - begin;
          return Best<T>{load(raws + j, lanes), row < size ? row : splat(Int<T>(-1))};
        });
      }
    };
    collect(*tile.down, *tile.across, winners.for_across);
    if (!tile.is_diagonal()) collect(*tile.across, *tile.down, winners.for_down);
    if (rows_.grad) winners.add_sparse_gradient(tile, phi_);
  }

  const Rows<T> rows_;
  const Phi phi_;
  const PairWeights weights_;
  Walk<T> walk_;
  const std::vector<Int<T>> class_of_;
  const std::vector<T> row_weights_;
  std::vector<Range> chapters_;
  std::vector<std::vector<Segment>> segments_;
  // A class that spans blocks has a slot within its chapter. The running winners of slot s are
  // those of the other chapter in hand, for each row of the two.
  std::vector<int64_t> slot_of_;
  int64_t slots_ = 0;
  Matrix<T> running_raws_;
  Matrix<Int<T>> running_rows_;
  Buffer<T> raw_memory_;
  Buffer<Int<T>> row_memory_;
  std::vector<double> totals_;  // by a block's first row, so that no thread shares one
  std::vector<TileWinners<T>> scratch_;
};

template <class T>
double max_total(Team team, Rows<T> rows, Classes classes, Phi phi, PairWeights weights) {
  return MaxTotal<T>(team, rows, classes, phi, weights).run();
}
