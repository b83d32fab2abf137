// phi, from a pair's raw value: the dot product for kDot, and otherwise the squared distance.

template <class T, Kind kKind>
struct PhiLanes {
  T gain, decay, rate;  // exp(-decay x) is 2^(rate x)

  SK_INLINE Vec<T> value(Vec<T> raw) const {
    if constexpr (kKind == Kind::kRbf) return gain * exp2_lanes<T>(raw, rate);
    if constexpr (kKind == Kind::kDistance) return gain * sqrt_lanes<T>(raw);
    return gain * raw;
  }

  // The gradient of phi(x, y) in x is slope * y for kDot, and slope * (y - x) for the others.
  SK_INLINE Vec<T> slope(Vec<T> value) const {
    if constexpr (kKind == Kind::kRbf) return 2 * decay * value;
    if constexpr (kKind == Kind::kDistance) return value == 0 ? Vec<T>{} : -gain * gain / value;
    return splat(kKind == Kind::kDot ? gain : -2 * gain);
  }
};

// Calls use(PhiLanes), so that the kind is known at compile time inside the loops.
template <class T, class Use>
SK_INLINE auto with_phi(Phi phi, Use use) {
  // An infinite decay would turn a distance of 0 into NaN.
  phi.decay = std::min<double>(phi.decay, std::numeric_limits<T>::max() / 4);
  const T gain = phi.gain, decay = phi.decay, rate = -phi.decay / kLog2;
  switch (phi.kind) {
    case Kind::kDot:
      return use(PhiLanes<T, Kind::kDot>{gain, decay, rate});
    case Kind::kSquaredDistance:
      return use(PhiLanes<T, Kind::kSquaredDistance>{gain, decay, rate});
    case Kind::kDistance:
      return use(PhiLanes<T, Kind::kDistance>{gain, decay, rate});
    default:
      return use(PhiLanes<T, Kind::kRbf>{gain, decay, rate});
  }
}

// Whether phi rises with the raw value.
inline bool rises(Phi phi) { return (phi.gain >= 0) != (phi.kind == Kind::kRbf); }

// Whether exp(phi) stays so far inside float's range that a logsumexp need not subtract its peak,
// for rows whose squared length is at most `longest`.
inline bool is_moderate(Phi phi, double longest) {
  const double reach = phi.kind == Kind::kRbf        ? 1
                       : phi.kind == Kind::kDot      ? longest
                       : phi.kind == Kind::kDistance ? 2 * std::sqrt(longest)
                                                     : 4 * longest;
  return std::abs(phi.gain) * reach < 40 && phi.decay < 1e15;  // the slope has room too
}

// The sign that makes a distance's phi largest for the nearest pair.
inline int nearness_sign(Phi phi) { return rises(phi) ? -1 : 1; }

// The squared distance at which phi takes this value.
inline double squared_distance_at(Phi phi, double value) {
  const double base = value / phi.gain;
  if (phi.kind == Kind::kRbf) return -std::log(base) / phi.decay;
  return phi.kind == Kind::kDistance ? base * base : base;
}

// |x|^2 + |y|^2 - 2 x.y is off by a few roundings of `lengths`, which is |x|^2 + |y|^2. Pairs that
// are closer than the result need their differences taken directly.
template <class T>
T trusted_squared_distance(Phi phi, T lengths) {
  // Where that error is too small to show in phi, only the gradient's rowsum x - W y cancels.
  const bool value_is_safe = sizeof(T) == 8 || (phi.kind == Kind::kRbf && phi.decay * lengths < 32);
  return lengths * T(value_is_safe ? 1e-4 : 1.0 / 32);
}
