#include "ops/norm/modulation_reference.h"

namespace stepfuse::test {
namespace {

// Calls visit(i, j) for each of `count` elements i and the element j of `modulation` that serves
// it.
template <typename Visit>
void ForEachServed(int64_t count, const Tensor& modulation, Visit visit) {
  if (count == 0 || !IsGiven(modulation)) return;
  const int64_t width = Width(modulation);
  const int64_t rows_of_sample = count / Count(modulation);
  for (int64_t row = 0; row < count / width; ++row) {
    const int64_t sample = row / rows_of_sample;
    for (int64_t j = 0; j < width; ++j) visit(row * width + j, sample * width + j);
  }
}

}  // namespace

Shape DrawModulationShape(OpTester& test, const Tensor& x) {
  const int given_rank = test.conditions().sample_rank;
  const int64_t rank = given_rank >= 0 ? given_rank : test.random().Between(0, x.rank - 1);
  return Appended(Shape(x.shape, x.shape + rank), Width(x));
}

std::array<Tensor, 2> DrawModulationGradients(OpTester& test, Dtype activation,
                                              const Shape& shape) {
  const auto draw = [&](const Shape& sizes) {
    return test.ParameterGradient(activation, sizes, false);
  };
  if (!test.conditions().sliced_modulations && !test.Shares()) return {draw(shape), draw(shape)};
  const int64_t width = shape.back();
  const Tensor projection = draw(WithWidth(shape, 3 * width));
  return {Slice(projection, -1, width, width), Slice(projection, -1, 0, width)};
}

std::array<Tensor, 2> DrawModulations(OpTester& test, Dtype activation, const Shape& shape) {
  std::array<Tensor, 2> modulations = DrawModulationGradients(test, activation, shape);
  for (Tensor& modulation : modulations) {
    test.Write(modulation, test.random().Normal(Count(shape), 0.1, 0.7));
    if (test.Shares(0.1)) modulation = FirstRowRepeated(modulation);
  }
  return modulations;
}

Refs Scaled(const OpTester& test, Refs rows, const Tensor& factor, double offset) {
  const Values values = test.Before(factor);
  ForEachServed(std::ssize(rows), factor,
                [&](int64_t i, int64_t j) { rows[i] = rows[i] * (Ref(offset) + values[j]); });
  return rows;
}

Refs Shifted(const OpTester& test, Refs rows, const Tensor& term) {
  const Values values = test.Before(term);
  ForEachServed(std::ssize(rows), term, [&](int64_t i, int64_t j) { rows[i] += values[j]; });
  return rows;
}

Refs Modulated(const OpTester& test, Refs rows, const Tensor& scale, const Tensor& shift) {
  return Shifted(test, Scaled(test, std::move(rows), scale, 1), shift);
}

Refs Product(Refs a, const Refs& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] = a[i] * b[i];
  return a;
}

Refs SumInto(const OpTester& test, const Tensor& gradient, const Refs& rows, bool accumulate) {
  Refs sums = test.StartOfSum(gradient, Count(gradient), accumulate);
  ForEachServed(std::ssize(rows), gradient, [&](int64_t i, int64_t j) { sums[j] += rows[i]; });
  return sums;
}

void ExpectSum(OpTester& test, const Tensor& gradient, const Refs& rows, bool accumulate) {
  test.ExpectClose(gradient, SumInto(test, gradient, rows, accumulate));
}

}  // namespace stepfuse::test
