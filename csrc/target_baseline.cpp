// SSE2 on x86-64, NEON on Arm.
#define SK_TARGET kBaseline
#define SK_VECTOR_BYTES 16
#if defined(__x86_64__)
#define SK_REGISTERS 16
#else
#define SK_REGISTERS 32
#endif
#include "kernels/target.h"
