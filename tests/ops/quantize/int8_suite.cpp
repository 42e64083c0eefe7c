#include "ops/quantize/int8_suite.h"

#include "ops/norm/norm_reference.h"
#include "ops/quantize/swiglu_reference.h"

namespace stepfuse::test {
namespace {

template <class Args>
Int8Outputs OutputsOf(const Args& args) {
  return {args.q, args.scale, args.balance, args.q_transposed, args.scale_transposed};
}

void VerifyQuantize(OpTester& test, const stepfuse_int8_quantize_args& args) {
  ExpectQuantized(test, {args.x.shape[0], Width(args.x), AsRefs(test.Before(args.x))},
                  OutputsOf(args));
}

void VerifyRmsNorm(OpTester& test, const stepfuse_int8_rms_norm_args& args) {
  const NormReference norm(test, args.x, args.weight, args.weight_offset, args.rounding);
  const Values rstd = norm.Rstd(args.eps), weight = test.Before(args.weight);
  test.ExpectClose(args.rstd, AsRefs(rstd));
  RefMatrix y{args.x.shape[0], Width(args.x), AsRefs(norm.rows())};
  for (int64_t i = 0; i < std::ssize(y.elements); ++i) {
    Ref h = y.elements[i] * rstd[i / y.width];
    if (norm.RoundsIntermediate()) h = RoundBothEnds(args.x.dtype, h);
    y.elements[i] = h * (Ref(args.weight_offset) + weight[i % y.width]);
  }
  ExpectQuantized(test, y, OutputsOf(args));
}

void VerifySwiGluForward(OpTester& test, const stepfuse_int8_swiglu_forward_args& args) {
  const SwiGlu want(test, args.gate_up, kAbsent);
  ExpectQuantized(test, {args.gate_up.shape[0], Width(args.gate_up) / 2, want.y}, OutputsOf(args));
}

void VerifySwiGluBackward(OpTester& test, const stepfuse_int8_swiglu_backward_args& args) {
  const SwiGlu want(test, args.gate_up, args.dy);
  const int64_t rows = args.dy.shape[0], width = Width(args.dy);
  ExpectQuantized(test, {rows, 2 * width, want.dgate_up}, OutputsOf(args));
  ExpectQuantized(test, {rows, width, want.y},
                  {.q_transposed = args.y_transposed, .scale_transposed = args.y_scale});
}

Tensor Scales(OpTester& test, int64_t count) { return test.Output(kF32, {count}, Layout::kSpaced); }

template <class Args>
Args WithOutputs(OpTester& test, Args args, int64_t rows, int64_t width, Wanted wanted) {
  if (wanted.rows) {
    args.q = AlignedInt8(test, rows, Padded(width));
    args.scale = Scales(test, rows);
  }
  if (wanted.balance) args.balance = test.Output(kF32, {width});
  if (wanted.columns) {
    args.q_transposed = AlignedInt8(test, width, Padded(rows));
    args.scale_transposed = Scales(test, width);
  }
  return args;
}

bool HoldsSpecialValue(const OpTester& test, const Tensor& view) {
  return IsFloat(view.dtype) && !std::isfinite(LargestMagnitude(test.After(view)));
}

}  // namespace

#define INT8_OUTPUTS \
  OUTPUT(q), OUTPUT(scale), OUTPUT(balance), OUTPUT(q_transposed), OUTPUT(scale_transposed)

const OperatorOf<stepfuse_int8_quantize_args> kInt8Quantize =
    OPERATOR(int8_quantize, VerifyQuantize, INPUT(x), INT8_OUTPUTS);
const OperatorOf<stepfuse_int8_rms_norm_args> kInt8RmsNorm = OPERATOR(
    int8_rms_norm, VerifyRmsNorm, INPUT(x), INPUT(weight), INT8_OUTPUTS, OUTPUT(rstd),
    OPTION(eps, 0x1p-23), OPTION(weight_offset, 0), OPTION(rounding, STEPFUSE_NORM_ROUND_ONCE));
const OperatorOf<stepfuse_int8_swiglu_forward_args> kInt8SwiGluForward =
    OPERATOR(int8_swiglu_forward, VerifySwiGluForward, INPUT(gate_up), INT8_OUTPUTS);
const OperatorOf<stepfuse_int8_swiglu_backward_args> kInt8SwiGluBackward =
    OPERATOR(int8_swiglu_backward, VerifySwiGluBackward, INPUT(dy), INPUT(gate_up), INT8_OUTPUTS,
             OUTPUT(y_transposed), OUTPUT(y_scale));

Wanted DrawWanted(OpTester& test) {
  return {test.Gives(), test.Gives(0.4), test.Gives(0.4), test.Gives(0.4)};
}

Tensor AlignedInt8(OpTester& test, int64_t rows, int64_t width) {
  Conditions& conditions = test.conditions();
  const Conditions before = conditions;
  conditions.moved_tensor = -1;
  if (conditions.placement == Placement::kScattered) conditions.placement = Placement::kPadded;
  const Tensor q = test.Output(kI8, {rows, width});
  conditions = before;
  return q;
}

stepfuse_int8_quantize_args QuantizeArgsFor(OpTester& test, const Tensor& x, Wanted wanted) {
  auto args = kInt8Quantize.Defaults();
  args.x = x;
  return WithOutputs(test, args, x.shape[0], Width(x), wanted);
}

Call DrawQuantize(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted) {
  const Tensor x = test.Normal(dtype, {rows, width}, 0, test.random().OneOf({0.01, 1.0, 20.0}));
  return kInt8Quantize(QuantizeArgsFor(test, test.Shares(0.1) ? FirstRowRepeated(x) : x, wanted));
}

Call DrawRmsNorm(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted) {
  auto args = kInt8RmsNorm.Defaults();
  args.x = test.Normal(dtype, {rows, width}, 0, 3);
  args.weight = test.Normal(test.random().OneOf({dtype, dtype, kF32}), {width}, 1, 0.5);
  args.rstd = Scales(test, rows);
  args.eps = test.random().OneOf({1e-6, 0.5});
  args.weight_offset = test.random().OneOf({0, 1});
  args.rounding = test.random().OneOf({STEPFUSE_NORM_ROUND_ONCE, STEPFUSE_NORM_ROUND_LLAMA});
  return kInt8RmsNorm(WithOutputs(test, args, rows, width, wanted));
}

Call DrawSwiGluForward(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted) {
  auto args = kInt8SwiGluForward.Defaults();
  args.gate_up = test.Normal(dtype, {rows, 2 * width});
  return kInt8SwiGluForward(WithOutputs(test, args, rows, width, wanted));
}

Call DrawSwiGluBackward(OpTester& test, Dtype dtype, int64_t rows, int64_t width, Wanted wanted) {
  auto args = kInt8SwiGluBackward.Defaults();
  args.gate_up = test.Normal(dtype, {rows, 2 * width});
  args.dy = test.Upstream(Slice(args.gate_up, 1, 0, width));
  if (wanted.y_columns) {
    args.y_transposed = AlignedInt8(test, width, Padded(rows));
    args.y_scale = Scales(test, width);
  }
  return kInt8SwiGluBackward(WithOutputs(test, args, rows, 2 * width, wanted));
}

int64_t ContractRows(OpTester& test, const Shape& shape) {
  return std::min<int64_t>(Count(Leading(shape)),
                           test.device().backend() == Backend::kCpu ? 300 : 5000);
}

void CheckSpecialValuesAreShown(OpTester& test, const Call& call) {
  test.AllowNan();
  const auto is_shown = [&](const Tensor& output) { return HoldsSpecialValue(test, output); };
  for (const Field& field : call.GivenFields()) {
    Tensor element = call.TensorOf(field);
    if (field.kind != Field::Kind::kInput || !IsFloat(element.dtype)) continue;
    for (int dim = 0; dim < element.rank; ++dim) {
      element = Slice(element, dim, test.random().Between(0, element.shape[dim] - 1), 1);
    }
    const Values ordinary = test.After(element);
    for (const double special : {kNan, kInfinity, -kInfinity}) {
      test.Write(element, {special});
      test.Check(call);
      if (std::ranges::none_of(call.Outputs(), is_shown)) {
        test.Fail(std::to_string(special) + " in " + field.name + " is hidden");
      }
      test.Rewind();
    }
    test.Write(element, ordinary);
  }
}

void ExpectRefusal(OpTester& test, const Call& call, stepfuse_status status,
                   stepfuse_error_kind kind, const char* field) {
  test.ExpectRefused(call, status, field);
  EXPECT_STREQ(stepfuse_last_error_field(), field) << stepfuse_last_error();
  EXPECT_EQ(stepfuse_last_error_kind(), kind) << stepfuse_last_error();
}

}  // namespace stepfuse::test
