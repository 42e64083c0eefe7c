// Validation of the fields that the four cross-entropy argument structs have in common.
#pragma once

#include <stepfuse/loss.h>

#include "core/arguments.h"
#include "core/error.h"
#include "ops/loss/token_loss.h"

namespace stepfuse {

template <class Args>
Args token_loss_defaults() {
  Args args{};
  args.ignore_index = -100;
  args.dloss.value = 1;
  return args;
}

template <class Args>
void parse_loss_outputs(const Args& args, Arguments& check, Shape tokens, TokenLoss& loss) {
  const auto total = [&](const char* name, const stepfuse_tensor& view) {
    const Tensor tensor = check.output(name, view).f32().single();
    if (args.reduction == STEPFUSE_REDUCTION_NONE) {
      tensor.absent_because("with reduction NONE the result is token_loss");
    }
    return tensor.values();
  };
  loss.is_forward = true;
  loss.loss = total("loss", args.loss);
  loss.z_loss = total("z_loss", args.z_loss);
  loss.token_loss = check.output("token_loss", args.token_loss).f32().shaped(tokens).values();
  loss.lse = check.output("lse", args.lse).f32().shaped(tokens).values();
  loss.prediction = check.output("prediction", args.prediction).index().shaped(tokens).values();
  loss.invalid_count =
      check.output("invalid_count", args.invalid_count).of({DType::kI32}).single().values();
}

template <class Args>
void parse_loss_upstream(const Args& args, Arguments& check, Shape tokens, TokenLoss& loss) {
  const Tensor lse = check.input("lse", args.lse).f32().shaped(tokens);
  // The linear loss measures its rows again: a large lse has too few digits to stand for its row.
  if constexpr (requires { args.logits; }) loss.saved_lse = lse.required().values();
  const Tensor dtoken_loss = check.input("dtoken_loss", args.dtoken_loss);
  if (args.reduction != STEPFUSE_REDUCTION_NONE) {
    dtoken_loss.absent_because("it is for reduction NONE");
  }
  loss.dtoken_loss = dtoken_loss.floating().shaped(tokens).values();
}

// `input` has a row for each token; `classes` is the tensor whose shape gave `vocab`.
template <class Args>
TokenLoss parse_token_loss(const Args& args, Arguments& check, const Tensor& input,
                           const Tensor& classes, int64_t vocab) {
  const Shape tokens = input.leading_shape();
  const Tensor target = check.input("target", args.target);
  TokenLoss loss;
  static_cast<TokenTargets&>(loss) =
      TokenTargets::parse(input, classes, vocab, target, args.ignore_index);
  loss.inverse_vocab = 1 / static_cast<float>(vocab);
  loss.class_weight =
      check.input("class_weight", args.class_weight).parameter_of(input).shaped({vocab}).dense();
  loss.token_weight =
      check.input("token_weight", args.token_weight).floating().shaped(tokens).values();
  loss.label_smoothing = real("label_smoothing", args.label_smoothing, 0, 1);
  loss.z_loss_scale = real("z_loss_scale", args.z_loss_scale, 0);
  loss.softcap = Softcap(real("softcap", args.softcap, 0));
  loss.mean = integer("reduction", args.reduction, STEPFUSE_REDUCTION_MEAN,
                      STEPFUSE_REDUCTION_NONE) == STEPFUSE_REDUCTION_MEAN;
  loss.denominator = check.scalar("denominator", args.denominator);
  loss.has_denominator = loss.denominator.tensor || loss.denominator.value != 0;
  if (loss.has_denominator && !loss.mean)
    invalid(Fault::kCombination, "denominator", " is set, but reduction is not MEAN");
  loss.dloss = check.scalar("dloss", args.dloss);

  if constexpr (requires { args.dtoken_loss; }) {
    parse_loss_upstream(args, check, tokens, loss);
  } else {
    parse_loss_outputs(args, check, tokens, loss);
  }
  return loss;
}

}  // namespace stepfuse
