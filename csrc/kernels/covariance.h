// One class's covariance roots, as simkernels/backends/closed_forms.py defines them.

template <class T>
class CovarianceRoots {
 public:
  // If `rows` have a gradient, the roots get one of their own, which starts at zero.
  Rows<T> of(Rows<T> rows) {
    const int64_t width = rows.width, entries = rows.count * width;
    scale_ = 1 / std::sqrt(T(rows.count)), share_ = 1 / (rows.count + std::sqrt(T(rows.count)));
    sums_ = memory_.reserve(width + (rows.grad ? 2 : 1) * entries);
    T *__restrict sums = sums_, *__restrict roots = sums_ + width;
    grad_ = rows.grad ? roots + entries : nullptr;
    std::fill_n(sums_, 2 * width, T(0));  // the first root too
    if (grad_) std::fill_n(grad_, entries, T(0));
    const T *first = rows.data, scale = scale_, share = share_;
    for (int64_t at = width; at < entries; at += width) {
      for (int64_t k = 0; k < width; ++k) sums[k] += rows.data[at + k] - first[k];
    }
    for (int64_t at = width; at < entries; at += width) {
      for (int64_t k = 0; k < width; ++k) {
        roots[at + k] = (rows.data[at + k] - first[k] - share * sums[k]) * scale;
      }
    }
    return {roots, rows.count, width, grad_};
  }

  // Takes the roots' gradient back to the rows that they came from.
  void add_gradient(Rows<T> rows) {
    const int64_t width = rows.width, entries = rows.count * width;
    T *__restrict sums = sums_, *__restrict grad = rows.grad;
    const T *from = grad_, scale = scale_, share = share_;
    std::fill_n(sums, width, T(0));
    for (int64_t at = width; at < entries; at += width) {
      for (int64_t k = 0; k < width; ++k) sums[k] += from[at + k];
    }
    for (int64_t k = 0; k < width; ++k) grad[k] -= sums[k] / rows.count;
    for (int64_t at = width; at < entries; at += width) {
      for (int64_t k = 0; k < width; ++k) grad[at + k] += (from[at + k] - share * sums[k]) * scale;
    }
  }

 private:
  T scale_, share_, *sums_, *grad_;
  Buffer<T> memory_;
};
