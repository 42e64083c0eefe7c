// Numbers as the references see them: float64 values, and conversions that share no code with the
// library's.
#pragma once

#include <stepfuse.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace stepfuse::test {

using Dtype = stepfuse_dtype;
inline constexpr Dtype kF32 = STEPFUSE_DTYPE_F32;
inline constexpr Dtype kBF16 = STEPFUSE_DTYPE_BF16;
inline constexpr Dtype kF16 = STEPFUSE_DTYPE_F16;
inline constexpr Dtype kI32 = STEPFUSE_DTYPE_I32;
inline constexpr Dtype kI64 = STEPFUSE_DTYPE_I64;
inline constexpr Dtype kU8 = STEPFUSE_DTYPE_U8;
inline constexpr Dtype kI8 = STEPFUSE_DTYPE_I8;
// The tester sees FP8 elements as their bits.
inline constexpr Dtype kE4M3 = STEPFUSE_DTYPE_E4M3;
inline constexpr Dtype kE5M2 = STEPFUSE_DTYPE_E5M2;
inline constexpr Dtype kFloatDtypes[] = {kF32, kBF16, kF16};

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

bool IsFloat(Dtype dtype);
int64_t SizeOf(Dtype dtype);
const char* NameOf(Dtype dtype);

// An element's bits, in the low bytes. Floats round to nearest even.
uint64_t Encode(Dtype dtype, double value);
double Decode(Dtype dtype, uint64_t bits);
double Round(Dtype dtype, double value);
// The spacing of `dtype` at `value`; 0 for an integer dtype.
double Ulp(Dtype dtype, double value);

// A reference value, and the size that it would have had if nothing in its formula had cancelled.
// Rounding error grows with that size and not with the value, so tolerances are scaled to it.
// Normalisers and other factors that cannot cancel are plain doubles.
struct Ref {
  double value = 0;
  double size = 0;

  constexpr Ref() = default;
  constexpr Ref(double exact) : value(exact), size(exact < 0 ? -exact : exact) {}
  constexpr Ref(double result, double uncancelled) : value(result), size(uncancelled) {}
};

inline Ref operator+(Ref a, Ref b) { return {a.value + b.value, a.size + b.size}; }
inline Ref operator-(Ref a, Ref b) { return {a.value - b.value, a.size + b.size}; }
inline Ref operator*(Ref a, Ref b) { return {a.value * b.value, a.size * b.size}; }
inline Ref operator/(Ref a, double b) { return {a.value / b, a.size / std::abs(b)}; }
inline Ref& operator+=(Ref& a, Ref b) { return a = a + b; }
inline Ref Round(Dtype dtype, Ref a) { return {Round(dtype, a.value), a.size}; }

// A logarithm's size is at least 1, since its argument's relative error is its own absolute error.
inline Ref AsLogarithm(double value) { return {value, std::max(1.0, std::abs(value))}; }

// Stands for an element of which the headers promise nothing.
inline constexpr Ref kUnspecified{0, kInfinity};

// A tensor's elements in row-major order.
using Values = std::vector<double>;
using Refs = std::vector<Ref>;

// NaN if any value is.
inline double LargestMagnitude(const Values& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isnan(value) || std::abs(value) > largest) largest = std::abs(value);
  }
  return largest;
}

inline Refs AsRefs(const Values& values) { return {values.begin(), values.end()}; }

double LogSumExp(const Values& row);

}  // namespace stepfuse::test
