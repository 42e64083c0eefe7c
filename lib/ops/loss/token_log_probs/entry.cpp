#include "api/entry.h"

#include <stepfuse/log_probs.h>

#include "ops/loss/token_log_probs/steps.h"

namespace stepfuse {
namespace {

// The forward pass's results.
void parse_by_token(const stepfuse_token_log_probs_forward_args& args, Arguments& check,
                    Shape tokens, LogProbs& loss) {
  loss.log_prob = check.output("log_prob", args.log_prob).required().f32().shaped(tokens).values();
  loss.entropy = check.output("entropy", args.entropy).f32().shaped(tokens).values();
  loss.prediction = check.output("prediction", args.prediction).index().shaped(tokens).values();
  loss.invalid_count =
      check.output("invalid_count", args.invalid_count).of({DType::kI32}).single().values();
}

// Their gradients.
void parse_by_token(const stepfuse_token_log_probs_backward_args& args, Arguments& check,
                    Shape tokens, LogProbs& loss) {
  loss.dlog_prob = check.input("dlog_prob", args.dlog_prob).floating().shaped(tokens).values();
  loss.dentropy = check.input("dentropy", args.dentropy).floating().shaped(tokens).values();
  if (!loss.dlog_prob && !loss.dentropy) {
    invalid(Fault::kMissing, "dlog_prob", " or dentropy is required, but neither was given");
  }
}

template <class Args>
struct TokenLogProbsCall : TokenLogProbs {
  static Args defaults() {
    Args args{};
    args.temperature = 1;
    args.ignore_index = -100;
    args.max_kept_tokens = -1;
    return args;
  }

  static TokenLogProbsCall parse(const Args& args, Arguments& check) {
    return {parse_head(args, check, [&](const Tensor& x, const Tensor& weight, int64_t vocab) {
      const Tensor target = check.input("target", args.target);
      LogProbs loss;
      static_cast<TokenTargets&>(loss) =
          TokenTargets::parse(x, weight, vocab, target, args.ignore_index);
      loss.inverse_temperature = parse_inverse_temperature(args.temperature);
      loss.softcap = Softcap(real("softcap", args.softcap, 0));
      parse_by_token(args, check, x.leading_shape(), loss);
      return loss;
    })};
  }
};

using TokenLogProbsForward = TokenLogProbsCall<stepfuse_token_log_probs_forward_args>;
using TokenLogProbsBackward = TokenLogProbsCall<stepfuse_token_log_probs_backward_args>;

}  // namespace
}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_token_log_probs_forward, TokenLogProbsForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_token_log_probs_backward, TokenLogProbsBackward)
