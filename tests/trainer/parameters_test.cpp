#include <map>
#include <numeric>
#include <utility>

#include "helpers.h"
#include "model/families/family.h"
#include "planner/planned_arena.h"
#include "step/fit.h"

namespace trainer {
namespace {

using Values = std::map<std::string, std::vector<float>>;

StepSettings small_model(const Precision& precision, std::optional<LoraSpec> lora) {
  constexpr int64_t kSide = 16;
  return {.model = {&kQwen3, /*vocab=*/4 * kSide, /*hidden=*/kSide, /*intermediate=*/kSide,
                    /*layers=*/3, /*heads=*/2, /*kv_heads=*/1, /*head_dim=*/kSide},
          .batch = {.seq_len = kSide, .batch_size = 1, .micro_batches = 2},
          .adamw = {},
          .precision = &precision,
          .lora = std::move(lora)};
}

FittedStep fitted(const StepSettings& settings, const MemoryLimits& limits) {
  return fit_step(settings, limits, Attention(settings.attention_request()), RandomWeights(0));
}

// Two steps, since A has no gradient while B is zero.
Values trained_weights(const StepSettings& settings, const MemoryLimits& limits, double rate) {
  const std::unique_ptr<Device> device = open_cpu();
  const std::unique_ptr<Stream> stream = device->make_stream();
  const Attention attention(settings.attention_request(), device.get());
  const auto [choices, plan] = fitted(settings, limits);
  PlannedArena arena(plan, *device, /*poison_stream=*/stream.get());
  Executor executor(settings.backend, arena, *device, *stream);
  TrainingStep step(executor, settings, choices, attention);
  step.initialize(RandomWeights(0));

  const int64_t count = settings.batch.step_tokens();
  std::vector<int64_t> tokens(count + 1);
  std::iota(tokens.begin(), tokens.end(), 0);
  const Batch batch{.inputs = std::span(tokens).first(count),
                    .targets = std::span(tokens).last(count),
                    .positions = {},
                    .kept_targets = count};
  const Requests requests;
  for (const int64_t number : {1, 2})
    step.run(number, batch, rate, &requests, [](const Tensor& /*summed*/) {});
  stream->synchronize();

  Values values;
  for (const StateShard& shard : step.state()) {
    if (shard.weights.dtype != kF32) continue;
    const auto* const flat = static_cast<const float*>(shard.weights.data);
    for (const Parameter& parameter : step.layout().units()[shard.unit].parameters)
      values[parameter.name] = {flat + parameter.range().begin, flat + parameter.range().end};
  }
  return values;
}

TEST(Layout, PutsParametersThatDecayFirstAndFrozenOnesApart) {
  Parameter frozen = matrix("frozen", 5, 2);
  frozen.trained = false;
  const ModelLayout layout({{bias("bias", 3), rms_norm("gain", 2, {}).gain.front(), frozen,
                             matrix("a", 3, 2), matrix("b", 1, 2)}});
  ASSERT_EQ(layout.units_of(0).size(), 2);
  EXPECT_FALSE(layout.units()[layout.place_of({frozen}).unit].trained);

  const Place joined = layout.place_of({matrix("a", 3, 2), matrix("b", 1, 2)});
  EXPECT_EQ(joined.offset, 0);
  EXPECT_EQ(joined.shape, Shape({4, 2}));
  EXPECT_EQ(layout.units()[joined.unit].decayed_size, 8);
  EXPECT_EQ(layout.place_of({rms_norm("gain", 2, {}).gain.front()}).offset, 8);
  EXPECT_EQ(layout.place_of({bias("bias", 3)}).offset, 10);
}

constexpr double kRate = 0.01;
const LoraSpec kEveryLayer{.rank = 2, .alpha = 4};
const LoraSpec kSomeLayers{.rank = 3, .alpha = 4, .targets = {"q_proj", "v_proj", "up_proj"}};

TEST(Lora, HoldsOptimizerStateAndGradientSumsOnlyForAdapters) {
  const StepSettings settings = small_model(kDense, kEveryLayer);
  const auto bytes = fitted(settings, {}).plan.resident_bytes_by_purpose;
  EXPECT_EQ(settings.spec().layout().parameter_count(), 3 * 2 * (2 * 48 + 5 * 32));
  EXPECT_EQ(bytes.at("gradient sums"), bytes.at("weights"));
  EXPECT_EQ(bytes.at("optimizer moments"), 2 * bytes.at("weights"));
}

TEST(Lora, StartsFromThePlainModelAndMovesOnlyAdapters) {
  const Values plain = trained_weights(small_model(kDense, {}), {}, /*rate=*/0);
  const Values before = trained_weights(small_model(kDense, kSomeLayers), {}, /*rate=*/0);
  const Values after = trained_weights(small_model(kDense, kSomeLayers), {}, kRate);
  ASSERT_EQ(after.size(), plain.size() + size_t{3} * 3 * 2);
  for (const auto& [name, values] : after) {
    if (plain.contains(name)) {
      EXPECT_EQ(values, plain.at(name)) << name;
    } else {
      EXPECT_NE(values, before.at(name)) << name;
    }
  }
}

TEST(Lora, StartsAnAdapterAlikeWhateverElseIsAdaptedOrQuantised) {
  const Values all = trained_weights(small_model(kDense, LoraSpec{.rank = 3}), {}, /*rate=*/0);
  for (const auto& [name, values] : trained_weights(small_model(kInt8, kSomeLayers), {}, 0))
    EXPECT_EQ(values, all.at(name)) << name;
}

TEST(Recompute, ChangesNoBitAtAnyLevel) {
  for (StepSettings settings : {small_model(kDense, {}), small_model(kFp8, {}),
                                small_model(kInt8, {}), small_model(kInt8Backward, {}),
                                small_model(kDense, kEveryLayer), small_model(kDense, kSomeLayers),
                                small_model(kInt8, kEveryLayer), small_model(kInt8, kSomeLayers)}) {
    for (const Family* family : {&kQwen3, &kGemma3}) {
      settings.model.family = family;
      const Values expected = trained_weights(settings, {.recompute = Recompute::kNothing}, kRate);
      for (const Recompute level :
           {Recompute::kNorms, Recompute::kMlp, Recompute::kAll, Recompute::kAttention}) {
        EXPECT_EQ(trained_weights(settings, {.recompute = level}, kRate), expected)
            << family->model_type;
      }
    }
  }
}

TEST(Lora, KeepsTransposedWeightsWhereThereIsRoomAndGetsTheSameBitsWithout) {
  const StepSettings settings = small_model(kInt8, kEveryLayer);
  const MemoryLimits roomy{.recompute = Recompute::kNorms};
  const FittedStep keeping = fitted(settings, roomy);
  MemoryLimits tight = roomy;
  tight.budget_bytes = keeping.plan.total_bytes() - 1;
  EXPECT_TRUE(keeping.choices.activations.keeps_transposed_weights);
  EXPECT_FALSE(fitted(settings, tight).choices.activations.keeps_transposed_weights);
  EXPECT_EQ(trained_weights(settings, tight, kRate), trained_weights(settings, roomy, kRate));
}

}  // namespace
}  // namespace trainer
