#include "ops/quantize/int8_reference.h"

#include <sstream>

namespace stepfuse::test {
namespace {

constexpr int64_t kLongestSum = 130816;

double Least(Ref ref) { return ref.value - kRelativeError * ref.size; }
double Most(Ref ref) { return ref.value + kRelativeError * ref.size; }

Ref Between(double least, double most) {
  const double middle = (least + most) / 2;
  return {middle, std::abs(middle) + (most - least) / 2 / kRelativeError};
}

// Zeros, of which padding makes many, are left alone.
void RoundToBf16(Refs& v) {
  for (Ref& ref : v) {
    if (ref.size != 0) ref = RoundBothEnds(kBF16, ref);
  }
}

// Of a row that is rounded to BF16 already.
Refs Rotated(Refs v) {
  v.resize(Padded(std::ssize(v)));
  RotationStage(v, 1);
  RotationStage(v, 16);
  RoundToBf16(v);
  RotationStage(v, 4);
  RotationStage(v, 64);
  return v;
}

Ref ScaleOf(const Refs& v) {
  double least = 0x1p-100, most = 0x1p-100;
  for (const Ref& ref : v) {
    if (!(std::abs(ref.value) <= std::numeric_limits<float>::max())) return kNan;
    const Ref magnitude{std::abs(ref.value), ref.size};
    least = std::max(least, Least(magnitude));
    most = std::max(most, Most(magnitude));
  }
  return Between(least, most) / 127;
}

// scale * q, for every scale and q that a row may get.
Refs Dequantized(const Refs& row) {
  Refs v = Rotated(row);
  const Ref scale = ScaleOf(v);
  for (Ref& ref : v) {
    const auto [least, most] = std::minmax({Least(ref) / Least(scale), Least(ref) / Most(scale),
                                            Most(ref) / Least(scale), Most(ref) / Most(scale)});
    const Ref q = Between(std::rint(least), std::rint(most));
    ref = {q.value * scale.value, q.size * scale.value + std::abs(q.value) * scale.size};
  }
  return v;
}

// Checks `count` rows or columns against `q` and `scale`, if given, and returns their scales.
Refs ExpectLines(OpTester& test, const char* name, int64_t count,
                 const std::function<Refs(int64_t)>& line, const Tensor& q, const Tensor& scale) {
  const Values got = IsGiven(q) ? test.After(q) : Values{};
  const Values got_scales = IsGiven(q) ? test.After(scale) : Values{};
  Refs scales;
  std::ostringstream fault;
  for (int64_t i = 0; i < count; ++i) {
    const Refs v = Rotated(line(i));
    scales.push_back(ScaleOf(v));
    if (!IsGiven(q) || std::isnan(scales[i].value) || fault.tellp() > 0) continue;
    for (size_t j = 0; j < v.size(); ++j) {
      const Ref want = v[j] / got_scales[i];
      const double value = got[i * v.size() + j];
      if (value >= Least(want) - 0.5 && value <= Most(want) + 0.5) continue;
      fault << "q of " << name << ' ' << i << " is " << value << " at " << j << ", want "
            << want.value << " +- " << 0.5 + kRelativeError * want.size;
      break;
    }
  }
  test.ExpectClose(scale, scales);
  if (fault.tellp() > 0) test.Fail(fault.str());
  return scales;
}

std::vector<int16_t> Integers(const Values& values) { return {values.begin(), values.end()}; }

int32_t SumOfProducts(const int16_t* a, const int16_t* b, int64_t count) {
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

Ref RoundBothEnds(Dtype dtype, Ref value) {
  return Between(Round(dtype, Least(value)), Round(dtype, Most(value)));
}

void RotationStage(Refs& v, size_t s) {
  for (size_t first = 0; first < v.size(); first += 4 * s) {
    for (size_t i = first; i < first + s; ++i) {
      const Ref a = v[i], b = v[i + s], c = v[i + 2 * s], d = v[i + 3 * s];
      v[i] = (a + b + c - d) / 2;
      v[i + s] = (a + b - c + d) / 2;
      v[i + 2 * s] = (a - b + c + d) / 2;
      v[i + 3 * s] = (b - a + c + d) / 2;
    }
  }
}

double RelativeError(const Values& got, const Values& want) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  return std::sqrt(error / norm);
}

Refs RefMatrix::Row(int64_t row) const {
  return {elements.begin() + row * width, elements.begin() + (row + 1) * width};
}

Refs RefMatrix::Column(int64_t column) const {
  Refs values(rows);
  for (int64_t row = 0; row < rows; ++row) values[row] = elements[row * width + column];
  return values;
}

void ExpectQuantized(OpTester& test, const RefMatrix& source, const Int8Outputs& outputs) {
  RefMatrix x = source;
  RoundToBf16(x.elements);
  if (IsGiven(outputs.q_transposed) || IsGiven(outputs.balance)) {
    Refs balance = ExpectLines(
        test, "column", x.width, [&](int64_t i) { return x.Column(i); }, outputs.q_transposed,
        outputs.scale_transposed);
    for (Ref& ref : balance) {
      ref = std::isnan(ref.value) ? 1 : Between(std::sqrt(Least(ref)), std::sqrt(Most(ref)));
    }
    test.ExpectClose(outputs.balance, balance);
  }
  if (!IsGiven(outputs.q)) return;
  if (IsGiven(outputs.balance)) {
    const Values balance = test.After(outputs.balance);
    for (size_t i = 0; i < x.elements.size(); ++i) {
      x.elements[i] = RoundBothEnds(kBF16, x.elements[i] / balance[i % x.width]);
    }
  }
  ExpectLines(
      test, "row", x.rows, [&](int64_t i) { return x.Row(i); }, outputs.q, outputs.scale);
}

Refs BiasAndAddend(const OpTester& test, const Tensor& out, const Tensor& bias,
                   const Tensor& addend) {
  if (!IsGiven(out)) return {};
  Refs start = AsRefs(test.BeforeOr(addend, Count(out), 0));
  const Values biases = test.BeforeOr(bias, Width(out), 0);
  for (size_t i = 0; i < start.size(); ++i) start[i] += biases[i % biases.size()];
  return start;
}

void ExpectProduct(OpTester& test, const Tensor& out, Refs start, const Int8Operand& a,
                   const Int8Operand& b) {
  if (!IsGiven(out)) return;
  const std::vector<int16_t> a_q = Integers(test.Before(a.q)), b_q = Integers(test.Before(b.q));
  const Values a_scale = test.Before(a.scale), b_scale = test.Before(b.scale);
  const int64_t n = Width(out), k = Width(a.q);
  for (int64_t at = 0; at < std::ssize(start); ++at) {
    const int64_t i = at / n, j = at % n;
    for (int64_t first = 0; first < k; first += kLongestSum) {
      if (first > 0) start[at] = RoundBothEnds(out.dtype, start[at]);
      const int32_t sum =
          SumOfProducts(&a_q[i * k + first], &b_q[j * k + first], std::min(k - first, kLongestSum));
      start[at] += sum * a_scale[i] * b_scale[j];
    }
  }
  test.ExpectClose(out, start);
}

void ExpectWeightProduct(OpTester& test, const Tensor& out, Refs start, const Int8Operand& a,
                         const Tensor& weight, const Tensor& balance, int summed) {
  if (!IsGiven(out)) return;
  const RefMatrix w{weight.shape[0], weight.shape[1], AsRefs(test.Before(weight))};
  const Values factors = test.BeforeOr(balance, weight.shape[summed], 1);
  const Values q = test.Before(a.q), scale = test.Before(a.scale);
  const int64_t n = Width(out), k = Width(a.q);
  for (int64_t j = 0; j < n; ++j) {
    Refs line = summed == 1 ? w.Row(j) : w.Column(j);
    for (size_t p = 0; p < line.size(); ++p) line[p] = RoundBothEnds(kBF16, line[p] * factors[p]);
    const Refs b = Dequantized(line);
    for (int64_t i = 0; i < std::ssize(scale); ++i) {
      Ref sum;
      for (int64_t p = 0; p < k; ++p) sum += b[p] * q[i * k + p];
      start[i * n + j] += sum * scale[i];
    }
  }
  // A sum's range can reach into the next binade, where rounding errs twice as much.
  test.ExpectClose(out, start, /*ulps=*/1);
}

}  // namespace stepfuse::test
