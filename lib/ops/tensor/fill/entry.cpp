#include "api/entry.h"
#include "ops/tensor/fill/op.h"

namespace stepfuse {
namespace {

[[noreturn]] void refuse_shift(double shift, DType dtype) {
  invalid(Fault::kValue, "shift", " is ", shift, ", expected a value that out's dtype, ",
          name_of(dtype), ", holds");
}

int64_t parse_integer_value(double shift, DType dtype) {
  const double bound = std::ldexp(1, 8 * size_of(dtype) - (dtype == DType::kU8 ? 0 : 1));
  const double least = dtype == DType::kU8 ? 0 : -bound;
  if (least <= shift && shift < bound && shift == std::floor(shift)) {
    return static_cast<int64_t>(shift);
  }
  refuse_shift(shift, dtype);
}

}  // namespace

stepfuse_fill_args Fill::defaults() {
  stepfuse_fill_args args{};
  args.scale = 1;
  return args;
}

Fill Fill::parse(const stepfuse_fill_args& args, Arguments& check) {
  const Tensor out = check.output("out", args.out).required();
  Fill op;
  op.layout = Layout<1>::of(out.shape(), {out});
  op.distribution = integer("distribution", args.distribution, STEPFUSE_DISTRIBUTION_CONSTANT,
                            STEPFUSE_DISTRIBUTION_NORMAL);
  if (op.distribution != STEPFUSE_DISTRIBUTION_CONSTANT || is_fp8(out.dtype())) out.floating();
  if (!op.fills_floats()) op.integer_value = parse_integer_value(args.shift, out.dtype());
  op.shift = static_cast<float>(args.shift);  // NaN and infinities are fair constants
  if (op.fills_floats() && std::isfinite(args.shift) &&
      std::isinf(round_to(out.dtype(), op.shift))) {
    refuse_shift(args.shift, out.dtype());
  }
  op.scale = real("scale", args.scale);
  op.key = random_key(args.seed, RandomUse::kFill);
  op.first_index = args.first_index;
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_fill, Fill)
