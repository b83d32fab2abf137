// bfloat16 numbers, two to each lane of a vector of floats.

// Rows are paired with those a vector further on, and so are columns. That takes no shuffle.
constexpr int kPairSpan = 2 * kLanes<float>;
constexpr uint32_t kHighHalf = 0xffff0000;

SK_INLINE Vec<float> round_to_bfloat16(Vec<float> x) {
  return (Vec<float>)(((Bits<float>)x + 0x8000) & kHighHalf);
}

// Both must be rounded already.
SK_INLINE Vec<float> pair_up(Vec<float> first, Vec<float> second) {
  return (Vec<float>)((Bits<float>)first >> 16 | (Bits<float>)second);
}

SK_INLINE Vec<float> unpair(Vec<float> pairs, bool second) {
  return (Vec<float>)((Bits<float>)pairs << (second ? 0 : 16) & kHighHalf);
}

// The number of the pair that holds an entry, and whether it is that pair's second.
constexpr int64_t pair_of(uint64_t entry) {
  return entry / kPairSpan * kLanes<float> + entry % kLanes<float>;
}
constexpr bool is_second(int64_t entry) { return entry & kLanes<float>; }

// Like Multiply, with two products to each lane. module.cpp sends rows here only if the processor
// has the instruction, or to test its emulation. As assembly, it needs no target of its own.
struct MultiplyPairs {
  SK_INLINE Vec<float> operator()(Vec<float> sum, float a, Vec<float> b, int64_t, int) const {
    const Vec<float> all_a = splat(a);
#if defined(SK_HAS_VDPBF16PS)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(all_a), "v"(b));
    return sum;
#else
    return sum + unpair(all_a, true) * unpair(b, true) + unpair(all_a, false) * unpair(b, false);
#endif
  }
};
