// A tile's gradient for rows in bfloat16, to which its weights must be rounded too.

class RoundedWeights {
 public:
  // As Tile::add_gradient. It overwrites `weights`, and the sums start at 0.
  void add_gradient(Matrix<float> weights, const Block<float>& down, const Block<float>& across,
                    Phi phi, float* row_sums, float* column_sums) {
    take_out_largest(weights, down, across, phi);
    const int64_t rows = round_up(down.size(), kPairSpan),
                  columns = round_up(across.size(), kPairSpan);
    float* memory = memory_.reserve(rows * weights.stride / 2);
    with_flag(phi.kind != Kind::kDot, [&](auto is_distance) {
      round_all(is_distance, weights, down, across, row_sums, column_sums);
      if (down.source.grad) {
        const Matrix<float> pairs{memory, weights.stride / 2};
        for (int64_t i = 0; i < down.size(); ++i) {
          for (int64_t j = 0; j < columns; j += kPairSpan) {
            store(pairs[i] + j / 2, pair_up(load(weights[i] + j), load(weights[i] + j + kStep)));
          }
        }
        add_side(is_distance, down, across, {memory, pairs.stride, 1}, row_sums);
      }
      if (across.source.grad && &across != &down) {
        const Matrix<float> pairs{memory, weights.stride};
        for (int64_t i = 0; i < rows; ++i) {
          for (int64_t j = 0; !is_second(i) && j < columns; j += kStep) {
            store(pairs[pair_of(i)] + j,
                  pair_up(load(weights[i] + j), load(weights[i + kStep] + j)));
          }
        }
        add_side(is_distance, across, down, {memory, 1, pairs.stride}, column_sums);
      }
    });
  }

 private:
  static constexpr int kStep = kLanes<float>;

  // The rounding of many small weights averages out. A few large ones, such as those of a key and
  // its hard negative, may nearly cancel, so they get their gradient in float32.
  static void take_out_largest(Matrix<float> weights, const Block<float>& down,
                               const Block<float>& across, Phi phi) {
    constexpr int kMostPerRow = 4;
    std::array<float, kMaxBlockRows<float> + kStep> peaks;
    float total = 0;
    for_vectors<float>(across.size(), [&](int64_t j, auto lanes) SK_LAMBDA {
      Vec<float> peak{}, sum{};
      for (int64_t i = 0; i < down.size(); ++i) {
        const Vec<float> size = (Vec<float>)((Bits<float>)load(weights[i] + j) & 0x7fffffff);
        peak = larger(size, peak), sum += size;
      }
      store(&peaks[j], peak);
      total += sum_lanes<float>(keep(lanes, sum, 0.0f));
    });
    const float limit = total / (kMostPerRow * std::max(down.size(), across.size()));
    for (int32_t j = 0; j < across.size(); ++j) {
      for (int32_t i = 0; peaks[j] > limit && i < down.size(); ++i) {
        if (!(std::abs(weights[i][j]) > limit)) continue;
        const float weight = std::exchange(weights[i][j], 0.0f);
        pull_one(phi, down.source, i, across.source, Link<float>{j, weight});
        if (&across != &down) pull_one(phi, across.source, j, down.source, Link<float>{i, weight});
      }
    }
  }

  // Rounds each weight times its two rows' scales, and clears the padding. The sums are of what is
  // left, or they would no longer cancel against the product.
  template <class IsDistance>
  static void round_all(IsDistance, Matrix<float> weights, const Block<float>& down,
                        const Block<float>& across, float* row_sums, float* column_sums) {
    const int64_t size = across.size(), columns = round_up(size, kPairSpan);
    const float *scales = across.packed.scales, *inverses = across.packed.inverse_scales;
    for (int64_t i = 0; i < down.size(); ++i) {
      const float scale = down.packed.scales[i], inverse = down.packed.inverse_scales[i];
      float* row = weights[i];
      Vec<float> sum{};
      for_vectors<float>(size, [&](int64_t j, auto lanes) SK_LAMBDA {
        const Vec<float> rounded =
            round_to_bfloat16(keep(lanes, load(row + j), 0.0f) * load(scales + j) * scale);
        store(row + j, rounded);
        if constexpr (IsDistance::value) {
          sum += rounded * load(inverses + j);
          store(column_sums + j, load(column_sums + j) + rounded * inverse);
        }
      });
      if (size + kStep <= columns) store(row + columns - kStep, Vec<float>{});
      if constexpr (IsDistance::value) row_sums[i] = sum_lanes<float>(sum);
    }
    std::fill(weights[down.size()], weights[round_up(down.size(), kPairSpan)], 0.0f);
  }

  // As Tile::add_side, from pairs of weights.
  template <class IsDistance>
  static void add_side(IsDistance, const Block<float>& own, const Block<float>& other,
                       Left<float> weights, const float* sums) {
    const float* inverses = own.packed.inverse_scales;
    const Matrix<float> anchors = own.packed.couples, others = other.packed.couples;
    add_product<float>(
        {own.source.grad, own.source.width}, own.size(), round_up(other.size(), kPairSpan) / 2,
        weights, {others.data, others.stride}, [](int64_t) { return MultiplyPairs{}; },
        [=](int64_t i, int64_t k, Vec<float> sum) SK_LAMBDA {
          if constexpr (!IsDistance::value) return sum * inverses[i];
          return sum * inverses[i] - sums[i] * unpair(load(anchors[pair_of(i)] + k), is_second(i));
        });
  }

  Buffer<float> memory_;
};
