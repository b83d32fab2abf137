// The gradient of a few pairs, from exact differences.

// Another row, and its pair's upstream gradient times its slope.
template <class T>
struct Link {
  int32_t row;
  T weight;
};

template <class T>
struct Links {
  const Link<T>* begin;
  int64_t count;
};

template <bool kIsDot, int kVectors, class T, class Lanes>
SK_INLINE void pull_columns(const T* row, T* grad, Matrix<const T> others, Links<T> links,
                            Lanes lanes) {
  Vec<T> own[kVectors], sum[kVectors];
  SK_UNROLL for (int v = 0; v < kVectors; ++v) {
    own[v] = kIsDot ? Vec<T>{} : load(row + v * kLanes<T>, lanes), sum[v] = Vec<T>{};
  }
  for (const Link<T>* link = links.begin; link < links.begin + links.count; ++link) {
    const T *other = others[link->row], weight = link->weight;
    SK_UNROLL for (int v = 0; v < kVectors; ++v) {
      sum[v] -= weight * (own[v] - load(other + v * kLanes<T>, lanes));
    }
  }
  SK_UNROLL for (int v = 0; v < kVectors; ++v) {
    store(grad + v * kLanes<T>, load(grad + v * kLanes<T>, lanes) + sum[v], lanes);
  }
}

// Adds to each row the gradient of links_of(row), which lead to `others`. A pair needs a link from
// each of its ends: that reads twice as much as updating both ends at once, but is faster.
template <class T, class LinksOf>
void pull(Phi phi, Rows<T> rows, Rows<T> others, LinksOf links_of) {
  if (!rows.grad) return;
  const int64_t width = rows.width;
  with_flag(phi.kind == Kind::kDot, [&](auto is_dot) SK_LAMBDA {
    constexpr bool kIsDot = decltype(is_dot)::value;
    constexpr int kVectors = 8;
    for (int64_t j = 0; j < rows.count; ++j) {
      const Links<T> links = links_of(j);
      if (!links.count) continue;
      const auto columns = [&](auto vectors, int64_t k, auto lanes) SK_LAMBDA {
        const int64_t at = j * width + k;
        pull_columns<kIsDot, decltype(vectors)::value, T>(rows.data + at, rows.grad + at,
                                                          {others.data + k, width}, links, lanes);
      };
      int64_t k = 0;
      for (; k + kVectors * kLanes<T> <= width; k += kVectors * kLanes<T>) {
        columns(std::integral_constant<int, kVectors>{}, k, Whole{});
      }
      for (; k + 3 * kLanes<T> <= width; k += 3 * kLanes<T>) {
        columns(std::integral_constant<int, 3>{}, k, Whole{});
      }
      for_vectors<T>(width - k, [&](int64_t step, auto lanes) SK_LAMBDA {
        columns(std::integral_constant<int, 1>{}, k + step, lanes);
      });
    }
  });
}

template <class T>
void pull_one(Phi phi, Rows<T> rows, int64_t row, Rows<T> others, Link<T> link) {
  pull(phi, rows.slice({row, row + 1}), others, [&](int64_t) { return Links<T>{&link, 1}; });
}

// A list of links for each row of a block.
template <class T>
class LinkLists {
 public:
  void start(int64_t rows, int64_t most_links) {
    const int64_t stride = odd_stride<Link<T>>(most_links);
    links_ = {memory_.reserve(rows * stride), stride};
    std::fill_n(counts_.begin(), rows, 0);
  }

  SK_INLINE void add(int64_t row, Link<T> link) { links_[row][counts_[row]++] = link; }

  Links<T> operator[](int64_t row) const { return {links_[row], counts_[row]}; }

 private:
  Matrix<Link<T>> links_;
  std::array<int16_t, kMaxBlockRows<T>> counts_;
  Buffer<Link<T>> memory_;
};
