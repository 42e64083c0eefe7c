#include <algorithm>

#include "api/entry.h"
#include "ops/rope/rope_table/op.h"

namespace stepfuse {
namespace {

void parse_llama3(const stepfuse_rope_table_args& args, RopeTable& op) {
  op.ramp_start = positive("low_freq_factor", args.low_freq_factor);
  op.ramp_end = positive("high_freq_factor", args.high_freq_factor);
  if (op.ramp_end <= op.ramp_start) {
    invalid(Fault::kValue, "high_freq_factor", " is ", op.ramp_end,
            ", expected more than low_freq_factor, ", op.ramp_start);
  }
}

double yarn_amplitude(const stepfuse_rope_table_args& args) {
  const auto magnitude = [&](double mscale) {
    return args.factor <= 1 ? 1 : 1 + 0.1 * mscale * std::log(args.factor);
  };
  const double mscale = number("mscale", args.mscale, 0);
  const double all_dim = number("mscale_all_dim", args.mscale_all_dim, 0);
  if (number("attention_factor", args.attention_factor, 0) > 0) return args.attention_factor;
  return mscale > 0 && all_dim > 0 ? magnitude(mscale) / magnitude(all_dim) : magnitude(1);
}

void parse_yarn(const stepfuse_rope_table_args& args, RopeTable& op) {
  if (op.theta <= 1)
    invalid(Fault::kValue, "theta", " is ", op.theta, ", expected more than 1 with YARN");
  const auto pairs = static_cast<double>(op.pairs);
  const auto pair_with_turns = [&](double turns) {
    return pairs * std::log(op.original_length / (2 * std::numbers::pi * turns)) /
           std::log(op.theta);
  };
  const double start = pair_with_turns(positive("beta_fast", args.beta_fast));
  const double end = pair_with_turns(positive("beta_slow", args.beta_slow));
  const bool truncate = flag("truncate", args.truncate);
  op.ramp_start = std::max(truncate ? std::floor(start) : start, 0.0);
  op.ramp_end = std::min(truncate ? std::ceil(end) : end, 2 * pairs - 1);
  if (op.ramp_end == op.ramp_start) op.ramp_end += 0.001;
  op.amplitude = yarn_amplitude(args);
}

}  // namespace

stepfuse_rope_table_args RopeTable::defaults() {
  stepfuse_rope_table_args args{};
  args.theta = 10000;
  args.factor = 1;
  args.low_freq_factor = 1;
  args.high_freq_factor = 4;
  args.beta_fast = 32;
  args.beta_slow = 1;
  args.truncate = 1;
  return args;
}

RopeTable RopeTable::parse(const stepfuse_rope_table_args& args, Arguments& check) {
  const Tensor cos = check.output("cos", args.cos).required().floating();
  RopeTable op;
  op.cos = cos.rows();
  op.sin = check.output("sin", args.sin).required().like(cos).rows();
  op.rows = cos.row_count();
  op.pairs = cos.width();
  const Tensor positions = check.input("positions", args.positions);
  if (cos.rank() > 2) cos.needs(positions);
  op.positions = positions.index().shaped(cos.leading_shape()).values();
  op.theta = positive("theta", args.theta);
  op.factor = positive("factor", args.factor);
  op.scaling =
      integer("scaling", args.scaling, STEPFUSE_ROPE_SCALING_DEFAULT, STEPFUSE_ROPE_SCALING_YARN);
  if (op.scaling == STEPFUSE_ROPE_SCALING_LLAMA3 || op.scaling == STEPFUSE_ROPE_SCALING_YARN) {
    op.original_length = static_cast<double>(
        integer("original_max_position_embeddings", args.original_max_position_embeddings, 1));
    (op.scaling == STEPFUSE_ROPE_SCALING_LLAMA3 ? parse_llama3 : parse_yarn)(args, op);
  }
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_rope_table, RopeTable)
