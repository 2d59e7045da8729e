// Annotations that differ between the CUDA and the host compiler.
#pragma once

// Marks code that runs where the data is. On the CPU it must be inlined: a copy compiled for one
// instruction set could otherwise be linked into callers that run on another.
#ifdef __CUDACC__
#define OPTIMCORE_DEVICE_INLINE __device__ __forceinline__
#define OPTIMCORE_INLINED
#define OPTIMCORE_UNROLL _Pragma("unroll")
#define OPTIMCORE_UNROLL_BY_16 _Pragma("unroll 16")
#define OPTIMCORE_NO_UNROLL _Pragma("unroll 1")
#else
#define OPTIMCORE_DEVICE_INLINE OPTIMCORE_INLINED inline
// For lambdas too, which GCC's `flatten` does not reach from a function that is always inlined. A
// sanitized build has one instruction set, and compiles five times as fast without inlining.
#ifdef OPTIMCORE_SANITIZE
#define OPTIMCORE_INLINED
#else
#define OPTIMCORE_INLINED __attribute__((always_inline))
#endif
#define OPTIMCORE_UNROLL _Pragma("GCC unroll 16")
#define OPTIMCORE_UNROLL_BY_16
#define OPTIMCORE_NO_UNROLL
#endif
