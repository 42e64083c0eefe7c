// Modulations: how to draw them, and their arithmetic. A weight or a bias is the case in which all
// rows are one sample, so the same arithmetic serves it.
#pragma once

#include <array>

#include "support/op_tester.h"

namespace stepfuse::test {

// The first few sizes of `x`, then its width.
Shape DrawModulationShape(OpTester& test, const Tensor& x);

// Two of T or F32, which now and then are slices of one projection.
std::array<Tensor, 2> DrawModulations(OpTester& test, Dtype activation, const Shape& shape);
std::array<Tensor, 2> DrawModulationGradients(OpTester& test, Dtype activation, const Shape& shape);

// Draws the scale and shift of a forward pass.
template <typename Args>
Args WithModulations(OpTester& test, Args args) {
  const auto [scale, shift] =
      DrawModulations(test, args.x.dtype, DrawModulationShape(test, args.x));
  if (test.Gives(0.8)) args.scale = scale;
  if (test.Gives(0.8)) args.shift = shift;
  return args;
}

// Draws the scale, dscale and dshift of a backward pass.
template <typename Args>
Args WithModulationGradients(OpTester& test, Args args) {
  const Shape shape = DrawModulationShape(test, args.dy);
  const auto [dscale, dshift] = DrawModulationGradients(test, args.dy.dtype, shape);
  if (test.Gives(0.8)) args.scale = DrawModulations(test, args.dy.dtype, shape)[1];
  if (IsGiven(args.scale) && test.Gives(0.8)) args.dscale = dscale;
  if (test.Gives(0.8)) args.dshift = dshift;
  return args;
}

// These read a modulation as it was before the last call. An absent one changes nothing.

// rows * (offset + factor)
Refs Scaled(const OpTester& test, Refs rows, const Tensor& factor, double offset = 0);
// rows + term
Refs Shifted(const OpTester& test, Refs rows, const Tensor& term);
// rows * (1 + scale) + shift
Refs Modulated(const OpTester& test, Refs rows, const Tensor& scale, const Tensor& shift);

// Element by element.
Refs Product(Refs a, const Refs& b);

// What `gradient` should hold once each of its samples' `rows` are summed into it.
Refs SumInto(const OpTester& test, const Tensor& gradient, const Refs& rows,
             bool accumulate = false);
// An absent gradient passes.
void ExpectSum(OpTester& test, const Tensor& gradient, const Refs& rows, bool accumulate = false);

}  // namespace stepfuse::test
