// Small arithmetic that host and device code share.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __CUDACC__
#define STEPFUSE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define STEPFUSE_HOST_DEVICE inline
#endif

namespace stepfuse {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

template <class Integer>
constexpr Integer ceil_div(Integer value, std::type_identity_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
constexpr Integer round_up(Integer value, std::type_identity_t<Integer> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// For a std::array, argument-dependent lookup picks std::bit_cast instead, which compiles to other
// machine code. <bit> is included here so that every file makes the same choice.
template <class To, class From>
STEPFUSE_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// On the GPU these are the special-function unit's forms: reciprocal and square root are within
// 2 ulp, log within 3 ulp or 4e-7, and exp within 4e-6 (relative) of any result above 1e-30.
// Denormal results of exp and reciprocal flush to 0.

STEPFUSE_HOST_DEVICE float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504088896341F));
  return result;
#else
  return std::exp(x);
#endif
}

STEPFUSE_HOST_DEVICE float fast_log(float x) {
#ifdef __CUDA_ARCH__
  return __logf(x);
#else
  return std::log(x);
#endif
}

STEPFUSE_HOST_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1 / x;
#endif
}

STEPFUSE_HOST_DEVICE float fast_sqrt(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return std::sqrt(x);
#endif
}

}  // namespace stepfuse
