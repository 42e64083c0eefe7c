#include "helpers.h"
#include "optimizer/schedule.h"
#include "step/fit.h"

namespace trainer {
namespace {

using testing::Each;
using testing::Le;

constexpr size_t kGiB = size_t{1} << 30U;

TEST(Presets, HaveThePublishedParameterCounts) {
  const auto count = [](const char* name) {
    return ModelSpec(model_presets().at(name)).layout().parameter_count();
  };
  EXPECT_EQ(count("qwen3-0.6b"), 596'049'920);
  EXPECT_EQ(count("qwen3-1.7b"), 1'720'574'976);
  EXPECT_EQ(count("qwen3-4b"), 4'022'468'096);
  EXPECT_EQ(count("qwen3-8b"), 8'190'735'360);
}

TEST(Schedule, WarmsUpThenFollowsACosine) {
  const Schedule schedule{.steps = 9, .warmup_steps = 4, .peak = 2, .final_ratio = 0.1};
  EXPECT_DOUBLE_EQ(schedule.learning_rate(1), 0.5);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(4), 2);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(5), 2);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(7), 1.1);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(9), 0.2);
  EXPECT_DOUBLE_EQ((Schedule{.steps = 1, .peak = 2, .final_ratio = 0.1}).learning_rate(1), 2);
}

// Plans for a GPU, which need not be there.
FittedStep fit_qwen3_8b(int64_t seq_len, size_t budget_bytes, int64_t micro_batches = 1,
                        int ranks = 1, const Precision& precision = kDense,
                        std::optional<LoraSpec> lora = {}) {
  StepSettings settings{.model = model_presets().at("qwen3-8b"),
                        .batch = {seq_len, 1, micro_batches},
                        .backend = STEPFUSE_BACKEND_CUDA,
                        .dtype = kBF16,
                        .adamw = {},
                        .ranks = ranks};
  settings.precision = &precision;
  settings.lora = std::move(lora);
  return fit_step(settings, {.budget_bytes = budget_bytes}, Attention(settings.attention_request()),
                  RandomWeights(0));
}

TEST(Fit, Qwen3With8BParametersFitsTheseBudgetsAtFullSpeed) {
  for (const auto& [seq_len, budget] : {std::pair(4096, 62 * kGiB), std::pair(8192, 74 * kGiB)}) {
    const FittedStep step = fit_qwen3_8b(seq_len, budget);
    EXPECT_LE(step.plan.total_bytes(), budget);
    EXPECT_THAT(step.choices.activations.recompute, Each(Le(Recompute::kNorms)));
    EXPECT_EQ(step.choices.activations.loss_workspace_share, 1);
  }
}

TEST(Fit, KeepsNormsOnlyForLittleMemory) {
  for (const auto& [seq_len, most] : {std::pair(4096, 63 * kGiB), std::pair(8192, 74 * kGiB)}) {
    const FittedStep step = fit_qwen3_8b(seq_len, 78 * kGiB);
    EXPECT_EQ(step.choices.activations.recompute.back(), Recompute::kNothing);
    EXPECT_LE(step.plan.total_bytes(), most);
  }
  EXPECT_THAT(fit_qwen3_8b(12288, 78 * kGiB).choices.activations.recompute,
              Each(testing::Ne(Recompute::kNothing)));
}

TEST(Fit, NoPrecisionRecomputesAGemmOnAn80GBCard) {
  for (const Precision* precision : kPrecisions) {
    for (const int64_t seq_len : {4096, 8192}) {
      SCOPED_TRACE(testing::Message() << precision->flag << " at " << seq_len);
      const FittedStep step =
          fit_qwen3_8b(seq_len, 78 * kGiB, /*micro_batches=*/1, /*ranks=*/1, *precision);
      EXPECT_LE(step.plan.total_bytes(), 78 * kGiB);
      EXPECT_THAT(step.choices.activations.recompute, Each(Le(Recompute::kNorms)));
      EXPECT_EQ(step.choices.activations.recompute.back(), Recompute::kNothing);
    }
  }
}

TEST(Fit, ARankOfEightHasFp32StateAndNoRecomputeWithin50GiB) {
  const FittedStep step = fit_qwen3_8b(8192, 78 * kGiB, /*micro_batches=*/1, /*ranks=*/8);
  EXPECT_LE(step.plan.total_bytes(), 50 * kGiB);
  EXPECT_EQ(step.choices.state_dtype, kF32);
  EXPECT_THAT(step.choices.activations.recompute, Each(Le(Recompute::kNorms)));
  EXPECT_EQ(step.choices.activations.loss_workspace_share, 1);
}

TEST(Fit, TakesFp32WhereItFits) {
  EXPECT_EQ(fit_qwen3_8b(4096, 138 * kGiB).choices.state_dtype, kF32);
  EXPECT_EQ(fit_qwen3_8b(4096, 78 * kGiB).choices.state_dtype, kBF16);
  EXPECT_EQ(fit_qwen3_8b(4096, 100 * kGiB, 4).choices.accumulator_dtype, kF32);
  EXPECT_EQ(fit_qwen3_8b(4096, 76 * kGiB, 4).choices.accumulator_dtype, kBF16);
}

TEST(Fit, RecomputesNoMoreBlocksThanItMust) {
  constexpr size_t kBudget = 78 * kGiB;
  constexpr size_t kGateUpBytes = size_t{12288} * 2 * 12288 * 2;
  const FittedStep step = fit_qwen3_8b(12288, kBudget);
  const std::vector<Recompute>& blocks = step.choices.activations.recompute;
  EXPECT_EQ(blocks.front(), Recompute::kMlp);
  EXPECT_EQ(blocks.back(), Recompute::kNorms);
  EXPECT_LE(step.plan.total_bytes(), kBudget);
  EXPECT_GT(step.plan.total_bytes() + kGateUpBytes, kBudget);
}

TEST(Fit, OneLongDocumentAmongManyShortOnesCostsLittleMemory) {
  const auto bytes = [](int64_t longest) {
    const StepSettings settings{
        .model = model_presets().at("qwen3-8b"),
        .batch = {8192, 1},
        .backend = STEPFUSE_BACKEND_CUDA,
        .dtype = kBF16,
        .adamw = {},
        .documents = DocumentBounds{.per_sequence = 280, .longest = longest}};
    const Attention attention(settings.attention_request());
    return fit_step(settings, {.recompute = Recompute::kNorms}, attention, RandomWeights(0))
        .plan.total_bytes();
  };
  EXPECT_LE(bytes(8192), bytes(128) + kGiB / 4);
}

TEST(Attention, TakesTilesWhereCudnnCannotServeAndSaysWhy) {
  const auto described = [](int64_t seq, DType dtype,
                            std::optional<DocumentBounds> documents = {}) {
    return Attention({.shape = {1, seq, /*heads=*/32, /*kv_heads=*/8, /*head_dim=*/128, documents},
                      .kinds = {{}},
                      .backend = STEPFUSE_BACKEND_CUDA,
                      .dtype = dtype,
                      .deterministic = true})
        .description();
  };
  EXPECT_THAT(described(8192, kBF16), testing::StartsWith("cuDNN, with its workspace bounded"));
  EXPECT_THAT(described(16384, kBF16),
              testing::HasSubstr("backward pass: tiled, which is slower (cuDNN needs"));
  EXPECT_THAT(described(128, kBF16, DocumentBounds{4, 64}),
              testing::HasSubstr("on packed documents"));
  EXPECT_EQ(described(128, kF32), "tiled, which is slower (cuDNN has no fp32 attention)");
}

TEST(Fit, ALongSequenceFitsAn80GBCard) {
  EXPECT_LE(fit_qwen3_8b(32768, 78 * kGiB).plan.total_bytes(), 78 * kGiB);
}

TEST(Fit, LoraFitsSmallCardsAndLongSequences) {
  for (const auto& [precision, seq_len, gib] :
       {std::tuple(&kDense, 4096, 22), std::tuple(&kInt8, 4096, 14), std::tuple(&kInt8, 32768, 23),
        std::tuple(&kInt8, 131072, 78)}) {
    const FittedStep step = fit_qwen3_8b(seq_len, gib * kGiB, /*micro_batches=*/1, /*ranks=*/1,
                                         *precision, LoraSpec{.rank = 16, .alpha = 32});
    EXPECT_LE(step.plan.total_bytes(), gib * kGiB);
    EXPECT_GT(step.choices.activations.loss_workspace_share, 0);
  }
}

TEST(Fit, SaysWhatWouldFit) {
  EXPECT_THAT([] { fit_qwen3_8b(131072, 78 * kGiB); },
              fails_with("would fit with --seq-len 65536"));
  EXPECT_THAT([] { fit_qwen3_8b(4096, 23 * kGiB); },
              fails_with("would fit with --lora-rank 16 or with --ranks 4"));
  EXPECT_THAT([] { fit_qwen3_8b(4096, 15 * kGiB); }, fails_with("with --int8 --lora-rank 16 or"));
  EXPECT_THAT([] { fit_qwen3_8b(4096, 48 * kGiB); }, fails_with("with --optimizer-state int8 or"));
  EXPECT_THAT([] { fit_qwen3_8b(2, 2 * kGiB); }, fails_with("No flag helps"));
}

}  // namespace
}  // namespace trainer
