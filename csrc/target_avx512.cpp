#if defined(__x86_64__)
#define SK_TARGET kAvx512
// SK_EMULATE_AVX512 keeps the vector and tile sizes but not the instructions, so that a machine
// without AVX-512 can test them.
#if !defined(SK_EMULATE_AVX512)
#define SK_FEATURES "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma"
#define SK_HAS_VDPBF16PS
#endif
#define SK_VECTOR_BYTES 64
#define SK_REGISTERS 32
#include "kernels/target.h"
#endif
