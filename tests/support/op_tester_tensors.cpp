// The part of OpTester that makes and reads tensors.
#include "support/op_tester.h"

namespace stepfuse::test {

OpTester::OpTester(Device& device, const Conditions& conditions)
    : device_(device), conditions_(conditions), random_(conditions.seed), memory_(device) {}

Tensor OpTester::Output(Dtype dtype, const Shape& shape, Layout layout) {
  Tensor view = DrawStrides(random_, dtype, shape, layout, conditions_.placement);
  int64_t offset = tensor_count_++ == conditions_.moved_tensor ? SizeOf(dtype) : 0;
  if (conditions_.placement == Placement::kPadded) offset += 16 * random_.Between(0, 3);
  if (conditions_.placement == Placement::kScattered) {
    offset += SizeOf(dtype) * random_.OneOf({0, 0, 1, 2, 3, 5});
  }
  if (Count(shape) > 0) view.data = memory_.Allocate(offset + SpanBytes(view)) + offset;
  return view;
}

Tensor OpTester::OutputLike(const Tensor& model, Layout layout) {
  return Output(model.dtype, ShapeOf(model), layout);
}

Tensor OpTester::Input(Dtype dtype, const Shape& shape, const Values& pattern, Layout layout) {
  const Tensor view = Output(dtype, shape, layout);
  Write(view, pattern);
  return view;
}

Tensor OpTester::Normal(Dtype dtype, const Shape& shape, double mean, double deviation,
                        Layout layout) {
  return Input(dtype, shape, random_.Normal(Count(shape), mean, deviation), layout);
}

void OpTester::Write(const Tensor& view, const Values& pattern) {
  if (std::ssize(pattern) == Count(view)) return memory_.Write(view, pattern);
  Values values(Count(view));
  for (size_t i = 0; i < values.size(); ++i) values[i] = pattern[i % pattern.size()];
  memory_.Write(view, values);
}

bool OpTester::Gives(double probability) {
  return conditions_.all_tensors || random_.Chance(probability);
}

bool OpTester::Shares(double probability) {
  return conditions_.sharing && random_.Chance(probability);
}

Tensor OpTester::OutputOver(std::initializer_list<Tensor> inputs, Layout layout) {
  for (const Tensor& input : inputs) {
    const int64_t* const strides_end = input.strides + input.rank;
    const bool repeats_elements = std::find(input.strides, strides_end, 0) != strides_end;
    if (IsGiven(input) && !repeats_elements && Shares()) return input;
  }
  return OutputLike(*inputs.begin(), layout);
}

Tensor OpTester::Upstream(const Tensor& model) {
  const Tensor gradient = Normal(model.dtype, ShapeOf(model), 0.25);
  return Shares(0.15) ? FirstRowRepeated(gradient) : gradient;
}

Tensor OpTester::ParameterGradient(Dtype activation, const Shape& shape, bool accumulate) {
  const Dtype dtype = random_.ParameterDtype(activation);
  return accumulate ? Normal(dtype, shape, 0, 0.05) : Output(dtype, shape);
}

stepfuse_scalar OpTester::Scalar(double value, Dtype dtype) {
  if (!Gives(0.5)) return {value, kAbsent};
  return {value + 1, Input(dtype, {}, {value})};
}

Values OpTester::BeforeOr(const Tensor& view, int64_t count, double fallback) const {
  return IsGiven(view) ? Before(view) : Values(count, fallback);
}

double OpTester::Before(const stepfuse_scalar& scalar) const {
  return BeforeOr(scalar.tensor, 1, scalar.value)[0];
}

Refs OpTester::StartOfSum(const Tensor& gradient, int64_t count, bool accumulate) const {
  return AsRefs(BeforeOr(accumulate ? gradient : kAbsent, count, 0));
}

Bytes OpTester::Bits(const Tensor& view, Moment moment) const {
  return memory_.ReadBits(view, moment);
}

std::vector<Bytes> OpTester::Bits(const Tensors& views) const {
  std::vector<Bytes> bits;
  bits.reserve(views.size());
  for (const Tensor& view : views) bits.push_back(Bits(view));
  return bits;
}

}  // namespace stepfuse::test
