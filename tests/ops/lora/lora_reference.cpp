#include "ops/lora/lora_reference.h"

#include "ops/quantize/int8_reference.h"

namespace stepfuse::test {
namespace {

RefMatrix Zeros(int64_t rows, int64_t width) { return {rows, width, Refs(rows * width)}; }

RefMatrix Read(const OpTester& test, const Tensor& view) {
  return {view.shape[0], Width(view), AsRefs(test.Before(view))};
}

// Element [i, j] is element(i, j).
template <class Element>
RefMatrix Tabulate(int64_t rows, int64_t width, const Element& element) {
  RefMatrix matrix = Zeros(rows, width);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < width; ++j) matrix.elements[i * width + j] = element(i, j);
  }
  return matrix;
}

Ref At(const RefMatrix& matrix, int64_t row, int64_t column) {
  return matrix.elements[row * matrix.width + column];
}

using test::Transposed;

RefMatrix Transposed(const RefMatrix& m) {
  return Tabulate(m.width, m.rows, [&](int64_t i, int64_t j) { return At(m, j, i); });
}

RefMatrix Rounded(Dtype dtype, RefMatrix m) {
  for (Ref& ref : m.elements) ref = RoundBothEnds(dtype, ref);
  return m;
}

// For values that the library has exactly, so that a tie has only one result.
RefMatrix RoundedToNearest(Dtype dtype, RefMatrix m) {
  for (Ref& ref : m.elements) ref = Round(dtype, ref.value);
  return m;
}

// Each column times its factor.
RefMatrix Scaled(const RefMatrix& m, const Values& factors) {
  return Tabulate(m.rows, m.width, [&](int64_t i, int64_t j) { return At(m, i, j) * factors[j]; });
}

// Each row, padded with zeros. The rotation is its own inverse.
RefMatrix Rotated(const RefMatrix& m) {
  RefMatrix rotated = Tabulate(m.rows, Padded(m.width),
                               [&](int64_t i, int64_t j) { return j < m.width ? At(m, i, j) : 0; });
  for (const size_t stride : {1, 4, 16, 64}) RotationStage(rotated.elements, stride);
  return rotated;
}

// a b. Ref's own product multiplies the sizes, which is far too much where both stand for a range.
// Zeros in `a` are skipped, since they are no terms of the header's formulas.
RefMatrix Product(const RefMatrix& a, const RefMatrix& b) {
  constexpr int64_t kStrip = 64;  // of b's columns, which stays in the cache
  RefMatrix product = Zeros(a.rows, b.width);
  for (int64_t left = 0; left < b.width; left += kStrip) {
    const int64_t count = std::min(kStrip, b.width - left);
    for (int64_t i = 0; i < a.rows; ++i) {
      Ref* const sums = &product.elements[i * b.width + left];
      for (int64_t p = 0; p < a.width; ++p) {
        const Ref factor = At(a, i, p);
        if (factor.size == 0) continue;
        const double excess = factor.size - std::abs(factor.value);
        const double largest = std::abs(factor.value) + kRelativeError * excess;
        const Ref* const row = &b.elements[p * b.width + left];
#pragma omp simd
        for (int64_t j = 0; j < count; ++j) {
          sums[j].value += factor.value * row[j].value;
          sums[j].size += excess * std::abs(row[j].value) + largest * row[j].size;
        }
      }
    }
  }
  return product;
}

// x, dy or a weight. If it is quantised, row r stands for scale[r] times the rotation of values[r].
struct Operand {
  RefMatrix values;
  Values scale;
  bool is_quantized;

  Operand(const OpTester& test, const Tensor& matrix, const Tensor& scales = kAbsent)
      : values(Read(test, matrix)),
        scale(test.BeforeOr(scales, values.rows, 1)),
        is_quantized(IsGiven(scales)) {}

  // thin times this matrix's transpose.
  RefMatrix Project(Dtype dtype, const RefMatrix& thin) const {
    const RefMatrix factors =
        is_quantized ? Rounded(dtype, Rotated(thin)) : RoundedToNearest(dtype, thin);
    return Scaled(Product(factors, Transposed(values)), scale);
  }

  // thin times this matrix. thin takes the scales before it is rounded.
  RefMatrix SumRows(Dtype dtype, const RefMatrix& thin) const {
    return Product(Rounded(dtype, Scaled(thin, scale)), is_quantized ? Rotated(values) : values);
  }

  // This matrix times the other's transpose, in which their rotations cancel.
  RefMatrix Times(const Operand& other) const {
    const RefMatrix sums = Product(values, Transposed(other.values));
    return Tabulate(sums.rows, sums.width, [&](int64_t i, int64_t j) {
      return At(sums, i, j) * (scale[i] * other.scale[j]);
    });
  }
};

// Calls visit(index in b, rank among all adapters' ranks, output) for each element of b.
template <class Args, class Visit>
void ForEachOfB(const Args& args, int64_t outputs, const Visit& visit) {
  const Stacking stacking{args.second_start, args.third_start, args.unadapted};
  const int64_t rank = Width(args.b);
  int64_t index = 0, first_rank = 0;
  for (const auto [begin, end] : stacking.AdaptedLayers(outputs)) {
    // A quantised dy's last layer ends in padding.
    for (int64_t output = begin; output < end && index < Count(args.b); ++output) {
      for (int64_t r = 0; r < rank; ++r) visit(index++, first_rank + r, output);
    }
    first_rank += rank;
  }
}

// scaling * b in fp32, as [ranks, outputs], with zeros where a rank is another layer's.
template <class Args>
RefMatrix SpreadB(const OpTester& test, const Args& args, int64_t outputs) {
  const Values b = test.Before(args.b);
  RefMatrix spread = Zeros(args.a.shape[0], outputs);
  ForEachOfB(args, outputs, [&](int64_t index, int64_t rank, int64_t output) {
    spread.elements[rank * outputs + output] = Round(kF32, Round(kF32, args.scaling) * b[index]);
  });
  return spread;
}

Expected Result(const Tensor& output, Refs elements) {
  for (Ref& ref : elements) ref = RoundBothEnds(output.dtype, ref);
  return {output, std::move(elements)};
}

// output = base + update + start. On a float weight, the last two may be rounded first.
Expected Updated(const Tensor& output, const RefMatrix& base, const RefMatrix& update, Refs start,
                 bool is_quantized) {
  for (size_t i = 0; i < start.size(); ++i) {
    Ref& sum = start[i] += update.elements[i];
    const double largest = std::abs(sum.value) + kRelativeError * sum.size;
    if (!is_quantized) sum.size += Ulp(output.dtype, largest) / 2 / kRelativeError;
    sum += base.elements[i];
  }
  return Result(output, std::move(start));
}

// y follows from the projected that the call returned.
template <class Args>
std::vector<Expected> Forward(const OpTester& test, const Args& args, const Operand& x,
                              const Operand& weight) {
  const Dtype dtype = args.projected.dtype;
  const RefMatrix projected{x.values.rows, Width(args.projected),
                            AsRefs(test.After(args.projected))};
  const RefMatrix b = RoundedToNearest(dtype, SpreadB(test, args, Width(args.y)));
  const RefMatrix projection = IsGiven(args.projection)
                                   ? Read(test, args.projection)
                                   : Transposed(x.Project(dtype, Read(test, args.a)));
  return {
      Result(args.projected, projection.elements),
      Updated(args.y, x.Times(weight), Transposed(Product(Transposed(b), Transposed(projected))),
              BiasAndAddend(test, args.y, args.bias, args.addend), x.is_quantized)};
}

// These are read only if a gradient needs them.
struct LazyOperands {
  std::function<Operand()> x;
  std::function<Operand()> weight_transposed;
};

template <class Args>
std::vector<Expected> Backward(const OpTester& test, const Args& args, Dtype dtype,
                               const Operand& dy, const LazyOperands& lazy) {
  const int64_t outputs = dy.values.width;
  const RefMatrix dprojected = dy.Project(dtype, SpreadB(test, args, outputs));
  const auto start_of = [&](const Tensor& gradient) {
    return test.StartOfSum(gradient, Count(gradient), args.accumulate != 0);
  };
  std::vector<Expected> results;
  if (IsGiven(args.dprojected))
    results.push_back(Result(args.dprojected, Transposed(dprojected).elements));
  if (IsGiven(args.dx)) {
    const RefMatrix update = IsGiven(args.dprojected)
                                 ? Zeros(dy.values.rows, Width(args.dx))
                                 : Product(Transposed(Rounded(dtype, dprojected)),
                                           RoundedToNearest(dtype, Read(test, args.a)));
    results.push_back(Updated(args.dx, dy.Times(lazy.weight_transposed()), update,
                              BiasAndAddend(test, args.dx, kAbsent, args.dsum), dy.is_quantized));
  }
  if (IsGiven(args.da)) {
    const RefMatrix sums = lazy.x().SumRows(dtype, dprojected);
    Refs da = start_of(args.da);
    const int64_t inputs = Width(args.da);
    for (int64_t i = 0; i < std::ssize(da); ++i) da[i] += At(sums, i / inputs, i % inputs);
    results.push_back(Result(args.da, std::move(da)));
  }
  if (IsGiven(args.db)) {
    const RefMatrix sums = dy.SumRows(dtype, Transposed(Read(test, args.projected)));
    Refs db = start_of(args.db);
    ForEachOfB(args, outputs, [&](int64_t index, int64_t rank, int64_t output) {
      db[index] += At(sums, rank, output) * args.scaling;
    });
    results.push_back(Result(args.db, std::move(db)));
  }
  return results;
}

}  // namespace

std::vector<OutputRange> Stacking::AdaptedLayers(int64_t outputs) const {
  std::vector<int64_t> edges = {0};
  for (const int64_t start : {second_start, third_start}) {
    if (start != 0) edges.push_back(start);
  }
  edges.push_back(outputs);
  std::vector<OutputRange> layers;
  for (size_t i = 0; i + 1 < edges.size(); ++i) {
    if ((unadapted >> i & 1) == 0) layers.push_back({edges[i], edges[i + 1]});
  }
  return layers;
}

std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_lora_linear_forward_args& args) {
  return Forward(test, args, {test, args.x}, {test, args.weight});
}

std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_lora_linear_backward_args& args) {
  return Backward(test, args, args.dy.dtype, {test, args.dy},
                  {[&] { return Operand(test, args.x); },
                   [&] { return Operand(test, Transposed(args.weight)); }});
}

std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_int8_lora_linear_forward_args& args) {
  return Forward(test, args, {test, args.q, args.scale}, {test, args.weight_q, args.weight_scale});
}

std::vector<Expected> LoraResults(const OpTester& test,
                                  const stepfuse_int8_lora_linear_backward_args& args) {
  return Backward(test, args, kBF16, {test, args.q, args.scale},
                  {[&] { return Operand(test, args.x_q, args.x_scale); },
                   [&] { return Operand(test, args.weight_transposed, args.weight_scale); }});
}

}  // namespace stepfuse::test
