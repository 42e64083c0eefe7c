// The losses. Each takes a mean and an upstream gradient of its row count, so that a row's
// gradient is the same in a sample of the rows.
#include <cmath>
#include <vector>

#include "cases/common.h"

namespace bench {
namespace {

Work kl_div(Workload& workload, Pass pass, stepfuse_dtype dtype, int64_t width) {
  const auto with_target = [&](auto args) {
    args.target = workload.input(dtype, {kRows, width}, uniform(0, 2.0 / width));
    args.reduction = STEPFUSE_REDUCTION_BATCHMEAN;
    return args;
  };
  if (pass == Pass::kForward) {
    auto args = with_target(BENCH_ARGS(kl_div_forward));
    args.x = workload.input(dtype, {kRows, width}, normal(-std::log(width) - 0.5, 1));
    args.loss = workload.output(kF32, {});
    return workload.bind(args);
  }
  auto args = with_target(BENCH_ARGS(kl_div_backward));
  args.dloss.value = static_cast<double>(workload.rows());
  args.dx = workload.output(dtype, {kRows, width});
  return workload.bind(args);
}

BENCH_CASES(60) {
  list.both(kHeadline, "kl_div", kl_div, 2048, kVocab);
  list.both(kHost, "kl_div", kl_div, 8, 4096);
  list.sweep("kl_div", kl_div);
}

// A loss between two distributions, with a gradient for the student's alone.
Work divergence(Workload& workload, Pass pass, stepfuse_dtype dtype, int64_t width, auto forward,
                auto backward, Distribution data) {
  const auto with_inputs = [&](auto args) {
    args.x = workload.input(dtype, {kRows, width}, data);
    args.target = workload.input(dtype, {kRows, width}, data);
    return args;
  };
  if (pass == Pass::kForward) {
    auto args = with_inputs(forward);
    args.loss = workload.output(kF32, {});
    return workload.bind(args);
  }
  auto args = with_inputs(backward);
  args.dloss.value = static_cast<double>(workload.rows());
  args.dx = workload.output(dtype, {kRows, width});
  return workload.bind(args);
}

Work jsd(Workload& workload, Pass pass, stepfuse_dtype dtype, int64_t width) {
  return divergence(workload, pass, dtype, width, BENCH_ARGS(jsd_forward), BENCH_ARGS(jsd_backward),
                    normal(-std::log(width) - 0.5, 1));
}

Work tvd(Workload& workload, Pass pass, stepfuse_dtype dtype, int64_t width) {
  return divergence(workload, pass, dtype, width, BENCH_ARGS(tvd_forward), BENCH_ARGS(tvd_backward),
                    uniform(0, 2.0 / width));
}

BENCH_CASES(360) {
  list.both(kStreaming, "jsd", jsd, 2048, list.shrunk(kVocab));
  list.both(kStreaming, "tvd", tvd, 2048, list.shrunk(kVocab));
}

auto with_targets(auto args, Workload& workload, int64_t vocab) {
  args.target = workload.input(STEPFUSE_DTYPE_I64, {kRows}, uniform(0, static_cast<double>(vocab)));
  args.dloss.value = static_cast<double>(workload.rows());
  return args;
}

template <bool kOnePass>
Work cross_entropy_forward(Workload& workload, stepfuse_dtype dtype, int64_t width) {
  auto args = with_targets(BENCH_ARGS(cross_entropy_forward), workload, width);
  args.logits = workload.input(dtype, {kRows, width});
  args.loss = workload.output(kF32, {});
  if (kOnePass) {
    args.dlogits = workload.output(dtype, {kRows, width});
  } else {
    args.lse = workload.output(kF32, {kRows});
  }
  return workload.bind(args);
}

Work cross_entropy(Workload& workload, Pass pass, stepfuse_dtype dtype, int64_t width) {
  if (pass == Pass::kForward) return cross_entropy_forward<false>(workload, dtype, width);
  auto args = with_targets(BENCH_ARGS(cross_entropy_backward), workload, width);
  args.logits = workload.input(dtype, {kRows, width});
  args.lse = workload.input(kF32, {kRows}, normal(std::log(width) + 0.5, 0.01));
  args.dlogits = workload.output(dtype, {kRows, width});
  return workload.bind(args);
}

BENCH_CASES(80) {
  const auto one_pass = [&](Group group, int64_t rows, int64_t width, stepfuse_dtype dtype) {
    list.one(group, "cross_entropy", "one_pass", cross_entropy_forward<true>, rows, width, dtype);
  };
  list.both(kFused, "cross_entropy", cross_entropy, 2048, kVocab);
  one_pass(kFused, 2048, kVocab, kBF16);
  // BERT's and GPT-2's.
  for (const int64_t vocab : {30522, 50257}) {
    list.both(kModels, "cross_entropy", cross_entropy, 4096, vocab);
    one_pass(kModels, 4096, vocab, kBF16);
  }
  list.both(kHost, "cross_entropy", cross_entropy, 8, 4096);
  one_pass(kHost, 8, 4096, kBF16);
  for (const auto [rows, width, dtype] : sweep_sizes()) one_pass(kSweep, rows, width, dtype);
}

struct LinearLoss {
  int64_t hidden;
  int64_t vocab;
  bool frozen_head = false;
  // If not 0, the workspace is this much plus an fp32 copy of dx, not the preferred size.
  int64_t small_workspace = 0;
  stepfuse_dtype dtype = kBF16;
};

// The products of the head's size that a call needs, whose results are rounded.
void count_products(Workload& workload, const LinearLoss& loss, int products) {
  workload.count_product(products * workload.rows(), loss.vocab, loss.hidden);
  workload.round_intermediates_to(loss.dtype);
}

auto with_head(auto args, Workload& workload, const LinearLoss& loss) {
  args.x = workload.input(loss.dtype, {kRows, loss.hidden});
  args.weight = random_weight(workload, loss.vocab, loss.hidden, loss.dtype);
  args.dx = workload.output(loss.dtype, {kRows, loss.hidden});
  if (!loss.frozen_head) args.dweight = workload.output(loss.dtype, {loss.vocab, loss.hidden});
  return args;
}

Work linear_cross_entropy(Workload& workload, const LinearLoss& loss) {
  auto args = with_targets(BENCH_ARGS(linear_cross_entropy_forward), workload, loss.vocab);
  args = with_head(args, workload, loss);
  args.loss = workload.output(kF32, {});
  count_products(workload, loss, loss.frozen_head ? 2 : 3);
  if (loss.small_workspace == 0) return workload.bind(args);
  return workload.bind(args, loss.small_workspace + workload.rows() * loss.hidden * sizeof(float));
}

Work linear_cross_entropy_backward(Workload& workload, const LinearLoss& loss) {
  auto args = with_targets(BENCH_ARGS(linear_cross_entropy_backward), workload, loss.vocab);
  args = with_head(args, workload, loss);
  count_products(workload, loss, loss.frozen_head ? 2 : 3);
  return workload.bind(args);
}

// The same products, uncut and with no loss between them.
Work bare_gemms(Workload& workload, const LinearLoss& loss) {
  const auto head = with_head(BENCH_ARGS(linear_cross_entropy_forward), workload, loss);
  const stepfuse_tensor logits = workload.output(loss.dtype, {kRows, loss.vocab});
  std::vector products{product(workload, head.x, false, head.weight, true, logits),
                       product(workload, logits, false, head.weight, false, head.dx)};
  if (!loss.frozen_head)
    products.push_back(product(workload, logits, true, head.x, false, head.dweight));
  return in_order(products);
}

BENCH_CASES(90) {
  const auto add = [&](Group group, const char* plan, int64_t tokens, const LinearLoss& loss) {
    Case& added =
        list.add(group, "linear_cross_entropy", plan, kBF16, tokens,
                 shape_text({loss.hidden, loss.vocab}), builder(linear_cross_entropy, loss));
    if (group != kHost) added.baseline = builder(bare_gemms, loss);
  };
  const int64_t vocab = list.shrunk(kVocab);
  for (const int64_t tokens : {4096, 16384}) {
    add(kLinear, "one_pass", tokens, {4096, vocab});
    add(kLinear, "small_workspace", tokens, {4096, vocab, false, list.shrunk(64 * kMiB)});
    add(kLinear, "frozen_head", tokens, {4096, vocab, true});
  }
  add(kHost, "one_pass", 8, {64, 256});
}

Work token_log_probs(Workload& workload, Pass pass, const LinearLoss& loss, bool with_entropy) {
  const auto with_options = [&](auto args) {
    args.target =
        workload.input(STEPFUSE_DTYPE_I64, {kRows}, uniform(0, static_cast<double>(loss.vocab)));
    args.temperature = 0.7;
    return args;
  };
  if (pass == Pass::kBackward) {
    auto args = with_head(with_options(BENCH_ARGS(token_log_probs_backward)), workload, loss);
    count_products(workload, loss, loss.frozen_head ? 2 : 3);
    args.dlog_prob = workload.input(kF32, {kRows});
    if (with_entropy) args.dentropy = workload.input(kF32, {kRows});
    return workload.bind(args);
  }
  auto args = with_options(BENCH_ARGS(token_log_probs_forward));
  args.x = workload.input(loss.dtype, {kRows, loss.hidden});
  args.weight = random_weight(workload, loss.vocab, loss.hidden, loss.dtype);
  count_products(workload, loss, 1);
  args.log_prob = workload.output(kF32, {kRows});
  if (with_entropy) args.entropy = workload.output(kF32, {kRows});
  return workload.bind(args);
}

BENCH_CASES(530) {
  const auto add = [&](const char* plan, Pass pass, bool with_entropy, bool frozen_head = false) {
    const LinearLoss loss{list.shrunk(4096), list.shrunk(kVocab), frozen_head};
    Case& added = list.add(kChunked, "token_log_probs", plan, kBF16, 4096,
                           shape_text({loss.hidden, loss.vocab}),
                           builder(token_log_probs, pass, loss, with_entropy));
    added.baseline = pass == Pass::kForward ? builder(matmul, loss.vocab, loss.hidden)
                                            : builder(bare_gemms, loss);
  };
  add("forward", Pass::kForward, false);
  add("forward_entropy", Pass::kForward, true);
  add("backward", Pass::kBackward, false);
  add("backward_entropy", Pass::kBackward, true);
  add("backward_frozen_head", Pass::kBackward, false, true);
}

// The teacher has the student's sizes.
Work linear_jsd(Workload& workload, Pass pass, const LinearLoss& loss, double beta) {
  const auto with_inputs = [&](auto args) {
    args = with_head(args, workload, loss);
    args.teacher_x = workload.input(loss.dtype, {kRows, loss.hidden});
    args.teacher_weight = random_weight(workload, loss.vocab, loss.hidden, loss.dtype);
    count_products(workload, loss, 4);
    args.beta = beta;
    args.dloss.value = 1024.0 * workload.rows();  // a loss scale, or fp16 gradients are subnormal
    return args;
  };
  if (pass == Pass::kBackward) return workload.bind(with_inputs(BENCH_ARGS(linear_jsd_backward)));
  auto args = with_inputs(BENCH_ARGS(linear_jsd_forward));
  args.loss = workload.output(kF32, {});
  return workload.bind(args);
}

// The forward pass gives the gradients too, so either pass has four products.
Work distillation_gemms(Workload& workload, const LinearLoss& loss) {
  return in_order({matmul(workload, loss.vocab, loss.hidden), bare_gemms(workload, loss)});
}

BENCH_CASES(520) {
  const LinearLoss loss{list.shrunk(4096), list.shrunk(kVocab)};
  const auto add = [&](const char* plan, Pass pass, int64_t tokens, double beta) {
    Case& added =
        list.add(kChunked, "linear_jsd", plan, kBF16, tokens, shape_text({loss.hidden, loss.vocab}),
                 builder(linear_jsd, pass, loss, beta));
    added.baseline = builder(distillation_gemms, loss);
  };
  add("one_pass", Pass::kForward, 4096, 0.5);
  add("one_pass_kl", Pass::kForward, 4096, 0);
  add("backward", Pass::kBackward, 4096, 0.5);
  add("one_pass", Pass::kForward, 16384, 0.5);
}

CHECK_CASES(60) {
  const RowForm wide{kBF16, list.shrunk(kVocab)};
  const auto each_form = [&](const char* op, RowCall call) {
    list.each_form(op, call);
    list.both(op, call, wide);
  };
  each_form("kl_div", kl_div);
  each_form("jsd", jsd);
  each_form("tvd", tvd);
  each_form("cross_entropy", cross_entropy);
  for (const auto [dtype, width] : {wide, {kF16, 4096}, {kF32, list.shrunk(50257)}}) {
    list.add_streaming("cross_entropy_forward", dtype, {width},
                       builder(cross_entropy_forward<true>, dtype, width), "one pass");
  }
}

CHECK_CASES(120) {
  const auto add = [&](const std::string& op, const LinearLoss& loss, const Builder& build) {
    list.add(op, loss.dtype, kProductRows, {loss.hidden, loss.vocab}, build);
  };
  for (const LinearLoss& loss : {LinearLoss{512, list.shrunk(8192)},
                                 {256, list.shrunk(4096) + 1, false, 0, kF16},
                                 {256, list.shrunk(4096), false, 0, kF32}}) {
    add("linear_cross_entropy_forward", loss, builder(linear_cross_entropy, loss));
    add("linear_cross_entropy_backward", loss, builder(linear_cross_entropy_backward, loss));
    for (const Pass pass : kPasses) {
      add(operator_name("token_log_probs", pass), loss, builder(token_log_probs, pass, loss, true));
      add(operator_name("linear_jsd", pass), loss, builder(linear_jsd, pass, loss, 0.5));
    }
  }
}

}  // namespace
}  // namespace bench
