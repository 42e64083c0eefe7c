// The arithmetic of int8.h in float64.
//
// A Ref stands here for every value within 1e-5 of its size. A rounding takes both ends of that
// range. Usually they round alike; near a tie the size grows to cover both results. So the bounds
// hold for any order of adding, and q is still pinned to little more than half a step.
#pragma once

#include "support/op_tester.h"

namespace stepfuse::test {

inline constexpr int64_t kRun = 256;
inline constexpr double kLeastInt8Scale = 0x1p-100 / 127;

constexpr int64_t Padded(int64_t size) { return (size + kRun - 1) / kRun * kRun; }

Ref RoundBothEnds(Dtype dtype, Ref value);

// One stage of quantize.h's rotation, over whole runs.
void RotationStage(Refs& v, size_t s);

// In the L2 norm.
double RelativeError(const Values& got, const Values& want);

struct RefMatrix {
  int64_t rows = 0;
  int64_t width = 0;
  Refs elements;

  Refs Row(int64_t row) const;
  Refs Column(int64_t column) const;
};

// Each tensor is optional.
struct Int8Outputs {
  Tensor q{};
  Tensor scale{};
  Tensor balance{};
  Tensor q_transposed{};
  Tensor scale_transposed{};
};

void ExpectQuantized(OpTester& test, const RefMatrix& source, const Int8Outputs& outputs);

// A matrix whose row r stands for scale[r] * q[r].
struct Int8Operand {
  Tensor q;
  Tensor scale;
};

// What the product is added to: bias[j] + addend[i, j]. Both are optional.
Refs BiasAndAddend(const OpTester& test, const Tensor& out, const Tensor& bias,
                   const Tensor& addend);

// out = start + a b^T.
void ExpectProduct(OpTester& test, const Tensor& out, Refs start, const Int8Operand& a,
                   const Int8Operand& b);

// The same, where b is `weight` times `balance`, quantised along dimension `summed`.
void ExpectWeightProduct(OpTester& test, const Tensor& out, Refs start, const Int8Operand& a,
                         const Tensor& weight, const Tensor& balance, int summed);

}  // namespace stepfuse::test
