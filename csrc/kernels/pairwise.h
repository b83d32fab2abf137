// phi for every pair, stored, and its gradient.

// The blocks of x down and those of y across. Without y, the upper triangle of x with itself.
template <class T>
struct DenseWalk {
  const int64_t columns;
  Walk<T> walk;
  const Range down, across;

  DenseWalk(Team team, Rows<T> x, const Rows<T>* y, Phi phi)
      : columns(y ? y->count : x.count),
        walk(team_for_pairs(team, double(x.count) * columns, x.width), phi),
        down(walk.add(x, {0, x.count}, {}, y ? Sharing::kWithOthers : Sharing::kWithItself)),
        across(y ? walk.add(*y, {0, y->count}, {}, Sharing::kWithOthers) : down) {}

  // The tile's part of a dense [x.count, columns] array.
  template <class V>
  Matrix<V> part(V* dense, const Block<T>& rows, const Block<T>& block) const {
    return {dense + rows.begin * columns + block.begin, columns};
  }
};

template <class T>
void pairwise(Team team, Rows<T> x, const Rows<T>* y, Phi phi, T* values) {
  DenseWalk<T> dense(team, x, y, phi);
  prefer_huge_pages(values, x.count * dense.columns);
  dense.walk.pack(dense.across);
  dense.walk.run_in_any_order(dense.down, dense.across, [&](Tile<T>& tile, int) {
    tile.compute();
    tile.apply_phi(dense.part(values, *tile.down, *tile.across));
    if (y || tile.is_diagonal()) return;
    const Matrix<T> flipped = tile.flipped_side().matrix;
    copy_rows<T>({flipped.data, flipped.stride}, tile.across->size(), tile.down->size(),
                 dense.part(values, *tile.across, *tile.down));
  });
}

// Adds a tile's gradient from its stored `values`, with no product to find them again.
// upstream(i, j, lanes, entries of the tile) gives the pairs' upstream gradients.
template <class T, class Upstream>
void add_gradient_of_stored(Tile<T>& tile, Phi phi, Matrix<const T> values, Upstream upstream) {
  const T sign = nearness_sign(phi);
  // Off the diagonal, this puts the pair of a row with itself outside every vector.
  const int64_t self = tile.is_diagonal() ? 0 : -kMaxBlockRows<T>;
  Vec<T> nearest = splat(-kInfinity<T>);
  with_phi<T>(phi, [&](auto lanes_phi) {
    tile.update([&](int64_t i, int64_t j, auto lanes, Vec<T> entries) SK_LAMBDA {
      const Vec<T> value = load(values[i] + j, lanes);
      const Mask<T> is_self = lane_numbers<T>() == Int<T>(self + i - j);
      nearest = larger(is_self ? nearest : keep(lanes, sign * value, -kInfinity<T>), nearest);
      return upstream(i, j, lanes, entries) * lanes_phi.slope(value);
    });
  });
  tile.assume_nearest(squared_distance_at(phi, sign * largest_lane<T>(nearest)));
  tile.add_gradient();
}

template <class T>
void pairwise_grad(Team team, Rows<T> x, const Rows<T>* y, Phi phi, const T* values,
                   const T* upstream) {
  DenseWalk<T> dense(team, x, y, phi);
  dense.walk.pack({});
  dense.walk.run(dense.down, dense.across, [&](Tile<T>& tile, int) {
    const Block<T>&down = *tile.down, &across = *tile.across;
    if (!y) {  // a pair also takes the upstream gradient of its mirror image
      const Matrix<T> spare = tile.spare();
      copy_rows(dense.part(upstream, across, down), across.size(), down.size(), spare);
      transpose(spare, across.size(), down.size(), tile.matrix);
    }
    const Matrix<const T> own = dense.part(upstream, down, across);
    add_gradient_of_stored(tile, phi, dense.part(values, down, across),
                           [=](int64_t i, int64_t j, auto lanes, Vec<T> mirrored) SK_LAMBDA {
                             return load(own[i] + j, lanes) + (y ? Vec<T>{} : mirrored);
                           });
  });
}
