#if defined(__x86_64__)
#define SK_TARGET kAvx2
#define SK_FEATURES "avx2,fma"
#define SK_VECTOR_BYTES 32
#define SK_REGISTERS 16
#include "kernels/target.h"
#endif
