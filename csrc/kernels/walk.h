// Cuts rows into blocks, and visits each pair of blocks once.

// The border between two classes that is nearest to `place`, if within `reach`, or else `place`.
inline int64_t border_near(Classes classes, int64_t place, int64_t reach) {
  const int64_t* after = std::upper_bound(classes.offsets, classes.offsets + classes.count, place);
  const int64_t border = *after - place < place - after[-1] ? *after : after[-1];
  return std::abs(border - place) <= reach ? border : place;
}

// How many blocks each thread needs of some rows, to have a tile of its own in every round.
enum class Sharing { kNone = 0, kWithOthers = 1, kWithItself = 2 };

template <class T>
class Walk {
 public:
  std::vector<Block<T>> blocks;

  Walk(Team team, Phi phi) : team_(team), phi_(phi), tiles_(team.size()) {}

  int workers() const { return team_.size(); }

  // Starts again on other rows, with the memory that it has.
  void clear() { blocks.clear(); }

  // Adds the rows at these places as blocks of even size, and returns the blocks' numbers.
  // Given `classes`, it keeps them whole where it can.
  Range add(Rows<T> rows, Range places, Classes classes = {},
            Sharing sharing = Sharing::kWithItself) {
    const int64_t per_round = workers() == 1 ? 1 : std::max(1, int(sharing) * workers());
    const int64_t count =
        round_up(divide_up(places.size() + !places.size(), kBlockRows<T>), per_round);
    const int64_t size =
        round_up(std::max<int64_t>(divide_up(places.size(), count), kMinBlockRows), kPanel<T>);
    const int64_t first = blocks.size();
    for (int64_t begin = places.begin, even = begin + size; begin < places.end; even += size) {
      const bool may_move = classes.count && even < places.end;
      const int64_t end =
          std::min(may_move ? border_near(classes, even, size / kShiftShare) : even, places.end);
      blocks.push_back({begin, rows.slice({begin, end}), {}});
      begin = end;
    }
    return {first, static_cast<int64_t>(blocks.size())};
  }

  // Call once all blocks are added. Those that will lie across a tile's product need more work.
  void pack(Range across) {
    if (blocks.empty()) return;
    centre_ = phi_.kind == Kind::kDot ? nullptr : rough_centre();
    pack_into(packed_memory_, {0, int64_t(blocks.size())}, across);
  }

  bool has_moderate_phi() const {
    return std::all_of(blocks.begin(), blocks.end(), [&](const Block<T>& block) {
      return is_moderate(phi_, block.packed.longest);
    });
  }

  // Calls visit(tile, worker) for each tile with `down` in one range and `across` in the other, or
  // for the upper triangle if the ranges are the same.
  //
  // No two tiles that share a block run at once, and each block sees its tiles in a fixed order.
  // So a visit may add to the results of both its blocks, and every run gives the same bits.
  template <class Visit>
  void run(Range down, Range across, const Visit& visit) {
    if (!down.size() || !across.size()) return;
    if (workers() == 1) return run_in_any_order(down, across, visit);
    std::vector<std::atomic<int>> done(blocks.size());
    std::vector<int> planned(blocks.size());
    std::vector<Task> tasks;
    const bool is_triangle = down.begin == across.begin;
    if (is_triangle) run_neighbours(down, visit);
    const int64_t rounds =
        is_triangle ? round_up(down.size(), 2) - 2 : std::max(down.size(), across.size());
    for (int64_t round = 0; round < rounds; ++round) {
      for_round(down, across, round, [&](int a, int b) {
        tasks.push_back({a, b, planned[a], planned[b]});
        planned[a] += 1, planned[b] += 1;
      });
      // Planning only so far ahead keeps the list of tasks from growing with the square of n.
      if (tasks.size() < 4096 && round + 1 < rounds) continue;
      team_.for_each(tasks.size(), [&](int64_t index, int worker) {
        const auto [a, b, a_turn, b_turn] = tasks[index];
        team_.wait_for(done[a], a_turn);
        team_.wait_for(done[b], b_turn);
        visit(start_tile(blocks[a], blocks[b], worker), worker);
        done[a].store(a_turn + 1, std::memory_order_release);
        done[b].store(b_turn + 1, std::memory_order_release);
      });
      tasks.clear();
    }
  }

  // The same tiles, for visits that write nothing per block.
  template <class Visit>
  void run_in_any_order(Range down, Range across, const Visit& visit) {
    team_.for_each(down.size() * across.size(), [&](int64_t index, int worker) {
      const int64_t a = down.begin + index / across.size(),
                    b = across.begin + index % across.size();
      if (down.begin != across.begin || a <= b)
        visit(start_tile(blocks[a], blocks[b], worker), worker);
    });
  }

  int64_t number_of(const Block<T>* block) const { return block - blocks.data(); }

 protected:
  Tile<T>& start_tile(const Block<T>& down, const Block<T>& across, int worker) {
    tiles_[worker].tile.start(down, across, phi_);
    return tiles_[worker].tile;
  }

  template <class Memory>
  void pack_into(Memory& buffer, Range range, Range across) {
    starts_.assign(1, 0);
    for (int64_t b = range.begin; b < range.end; ++b) {
      starts_.push_back(starts_.back() + Packed<T>::entries(blocks[b].source));
    }
    T* memory = buffer.reserve(starts_.back());
    team_for_entries(team_, starts_.back()).for_runs(range.size(), [&](Range run) {
      for (int64_t b = range.begin + run.begin; b < range.begin + run.end; ++b) {
        blocks[b].packed.fill(memory + starts_[b - range.begin], blocks[b].source, centre_,
                              across.begin <= b && b < across.end);
      }
    });
  }

  Team team_;
  const T* centre_ = nullptr;

 private:
  struct Task {
    int down, across, down_turn, across_turn;
  };

  // The three tiles of each two neighbouring blocks, on the thread that packed them.
  template <class Visit>
  void run_neighbours(Range range, const Visit& visit) {
    team_.for_each(divide_up(range.size(), 2), [&](int64_t pair, int worker) {
      const int64_t first = range.begin + 2 * pair, end = std::min(first + 2, range.end);
      for (int64_t a = first; a < end; ++a) {
        for (int64_t b = a; b < end; ++b) visit(start_tile(blocks[a], blocks[b], worker), worker);
      }
    });
  }

  // The other tiles of one round, which share no block.
  template <class Add>
  static void for_round(Range down, Range across, int64_t round, Add add) {
    if (down.begin != across.begin) {
      const bool turn_down = down.size() > across.size();
      for (int64_t i = 0; i < std::min(down.size(), across.size()); ++i) {
        add(down.begin + (turn_down ? (i + round) % down.size() : i),
            across.begin + (turn_down ? i : (i + round) % across.size()));
      }
      return;
    }
    // A round-robin tournament: all seats but the last form a circle. Neighbours sit so that they
    // would meet in the round before the first.
    const int64_t circle = round_up(down.size(), 2) - 1;
    const auto block_at = [&](int64_t seat) {
      return down.begin + (seat <= circle / 2 ? 2 * seat : 2 * (circle - seat) + 1);
    };
    for (int64_t i = 0; i < circle; ++i) {
      const int64_t opposite = (round + 1 + circle - i) % circle,
                    j = opposite == i ? circle : opposite;
      const int64_t a = std::min(block_at(i), block_at(j)), b = std::max(block_at(i), block_at(j));
      if (i < j && b < down.end) add(a, b);
    }
  }

  // Any point among the rows keeps their lengths small, so a sample's mean will do.
  const T* rough_centre() {
    constexpr int kSamples = 16;
    const int64_t width = blocks[0].source.width, count = blocks.size();
    T* centre = centre_memory_.reserve(round_up(width, kLanes<T>));
    std::fill_n(centre, round_up(width, kLanes<T>), T(0));
    for (int64_t sample = 0; sample < kSamples; ++sample) {
      const Rows<T>& rows = blocks[sample * count / kSamples].source;
      const T* row = rows.data + sample * count % kSamples * rows.count / kSamples * width;
      for (int64_t k = 0; k < width; ++k) centre[k] += row[k] * (T(1) / kSamples);
    }
    return centre;
  }

  struct alignas(kCacheLine) WorkerTile {
    Tile<T> tile;
  };

  Phi phi_;
  std::vector<WorkerTile> tiles_;
  std::vector<int64_t> starts_;
  ReusedBuffer<T> packed_memory_;
  Buffer<T> centre_memory_;
};

// The team for visiting this many pairs. A pair costs its width, and a little for phi.
inline Team team_for_pairs(Team team, double pairs, int64_t width) {
  // With fewer pairs than this, passing wide rows between cores costs more than a thread gains.
  constexpr double kPairsPerThread = 8192;
  return team.for_work(pairs * (width + 32) / 4).at_most(pairs / kPairsPerThread);
}
