// Takes one block of rows at a time past all the columns of other sides.
//
// The columns may be a bank of many times more rows, so it is they that the threads share out.
// For a few rows no copy of them is held: a thread packs each block just before it needs it.

template <class T>
class Sweep : public Walk<T> {
 public:
  Range rows{}, columns{};  // the blocks that lie across a tile, and those that lie down it

  using Walk<T>::Walk;

  // Call first.
  void add_rows(Rows<T> source, Range places, bool has_products = true) {
    rows = this->add(source, places, {}, Sharing::kNone);
    this->pack(has_products ? rows : Range{});
    columns = {rows.end, rows.end};
    scratch_.resize(this->workers());
  }

  Range add_columns(Rows<T> source, Classes classes = {}) {
    const Range added = this->add(source, {0, source.count}, classes, Sharing::kWithOthers);
    for (int64_t b = added.begin; b < added.end; ++b) {
      starts_.push_back(std::exchange(count_, count_ + this->blocks[b].size()));
    }
    columns.end = added.end;
    return added;
  }

  // The blocks of columns that one worker always takes.
  Range run_of(int worker) const {
    const auto first = [&](int64_t run) {
      const auto at = std::lower_bound(starts_.begin(), starts_.end(),
                                       count_ * run / this->workers() - kMinBlockRows);
      return run == this->workers() ? columns.end : columns.begin + (at - starts_.begin());
    };
    return {first(worker), first(worker + 1)};
  }

  struct Pass {
    // Without packing, a tile can take only sparse gradients, and dot products of unscaled rows.
    bool packs, adds_gradient;
  };

  // Calls visit(tile, worker) for each tile of these blocks of rows. Each worker meets its columns
  // in order, and has its own copy of the rows' gradient, so every run gives the same bits.
  template <class Visit>
  void sweep(Range across, Pass pass, const Visit& visit) {
    constexpr int kBlocksThatRepayACopy = 3;
    if (pass.packs && rows.size() >= kBlocksThatRepayACopy &&
        !std::exchange(holds_columns_, true)) {
      this->pack_into(column_memory_, columns, {});
    }
    for (int64_t a = across.begin; a < across.end; ++a) {
      const Rows<T> source = this->blocks[a].source;
      const bool has_copies = pass.adds_gradient && source.grad && this->workers() > 1;
      this->team_.for_each(this->workers(), [&](int64_t worker, int) {
        Block<T> own = this->blocks[a];
        if (has_copies) {
          own.source.grad = scratch_[worker].grad.reserve(source.count * source.width);
          std::fill_n(own.source.grad, source.count * source.width, T(0));
          scratch_[worker].copy = own.source.grad;
        }
        const Range run = run_of(worker);
        for (int64_t b = run.begin; b < run.end; ++b) {
          Block<T>& block = this->blocks[b];
          if (!holds_columns_) prepare(block, pass, scratch_[worker].packed);
          visit(this->start_tile(block, own, worker), worker);
          this->team_.stop_if_asked();
        }
      });
      if (has_copies) add_copies(source);
    }
  }

 private:
  void prepare(Block<T>& block, Pass pass, Buffer<T>& buffer) const {
    if (!pass.packs) return block.packed.borrow(block.source);
    T* memory = buffer.reserve(Packed<T>::entries(block.source));
    block.packed.fill(memory, block.source, this->centre_, false, pass.adds_gradient);
  }

  void add_copies(Rows<T> target) const {
    const int64_t entries = target.count * target.width;
    team_for_entries(this->team_, entries).for_runs(entries, [&](Range run) {
      for (const Scratch& scratch : scratch_) {
        for (int64_t k = run.begin; k < run.end; ++k) target.grad[k] += scratch.copy[k];
      }
    });
  }

  struct alignas(kCacheLine) Scratch {
    Buffer<T> packed, grad;
    const T* copy;
  };

  std::vector<int64_t> starts_;  // how many columns come before each block
  int64_t count_ = 0;
  std::vector<Scratch> scratch_;
  bool holds_columns_ = false;
  ReusedBuffer<T, Sweep> column_memory_;
};

// For each class of y, the number of x's class with the same label, or -1.
template <class T>
std::vector<int64_t> matching_classes(const Batch<T>& y, const Batch<T>& x) {
  std::vector<int64_t> matches(y.classes.count, -1);
  for (int64_t b = 0, a = 0; b < y.classes.count; ++b) {
    while (a < x.classes.count && x.labels[a] < y.labels[b]) ++a;
    if (a < x.classes.count && x.labels[a] == y.labels[b]) matches[b] = a;
  }
  return matches;
}
