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

// Frozen weights after a norm, after SwiGLU and after attention, and two kinds of frozen gain.
BlockSpec partly_frozen_block(const ModelConfig& config, int64_t layer) {
  BlockSpec spec = kQwen3.block(config, layer);
  for (ParameterStack* stack : {&spec.attention.qkv.weight, &spec.attention.out.weight,
                                &spec.attention.q_norm, &spec.mlp_norm.gain, &spec.mlp.down}) {
    for (Parameter& parameter : *stack) parameter.trained = layer != 1;
  }
  return spec;
}

const Family kPartlyFrozen{"frozen", "Frozen", nullptr, partly_frozen_block};

// Gives a parameter the same values wherever it lies. It serves one rank.
class WeightsByName final : public InitialWeights {
 public:
  void write(Executor& executor, const Unit& unit, const Range& /*range*/,
             const Tensor& flat) const override {
    for (Parameter parameter : unit.parameters) {
      const Tensor own =
          flat.slice(0, std::exchange(parameter.offset, 0), parameter.range().size());
      RandomWeights(std::hash<std::string>()(parameter.name))
          .write(executor, {.parameters = {parameter}}, parameter.range(), own);
    }
  }
};

StepSettings small_model(const Family& family, const Precision& precision = kDense) {
  constexpr int64_t kSide = 16;
  return {.model = {&family, /*vocab=*/4 * kSide, /*hidden=*/kSide, /*intermediate=*/kSide,
                    /*layers=*/3, /*heads=*/2, /*kv_heads=*/1, /*head_dim=*/kSide},
          .batch = {.seq_len = kSide, .batch_size = 1, .micro_batches = 2},
          .adamw = {.max_grad_norm = 0},
          .precision = &precision};
}

FittedStep fitted(const StepSettings& settings, std::optional<Recompute> recompute) {
  return fit_step(settings, {.recompute = recompute},
                  *make_dry_attention(settings.attention_request()), WeightsByName());
}

Values weights_after_a_step(const StepSettings& settings, Recompute recompute, double rate) {
  const std::unique_ptr<Device> device = open_cpu();
  const std::unique_ptr<Stream> stream = device->make_stream();
  const auto attention = make_attention(settings.attention_request(), *device);
  const auto [choices, plan] = fitted(settings, recompute);
  PlannedArena arena(plan, *device, /*poison_stream=*/stream.get());
  Executor executor(settings.backend, arena, *device, *stream);
  TrainingStep step(executor, settings, choices, *attention);
  step.initialize(WeightsByName());

  const int64_t count = settings.batch.step_tokens();
  std::vector<int64_t> tokens(count + 1);
  std::iota(tokens.begin(), tokens.end(), 0);
  const Batch batch{.inputs = std::span(tokens).first(count),
                    .targets = std::span(tokens).last(count),
                    .positions = {},
                    .kept_targets = count};
  const Requests requests;
  step.run(1, batch, rate, &requests, [](const Tensor& /*summed*/) {});
  stream->synchronize();

  Values values;
  for (const StateShard& shard : step.state()) {
    const auto* const flat = static_cast<const float*>(shard.weights.data);
    for (const Parameter& parameter : step.layout().units()[shard.unit].parameters)
      values[parameter.name] = {flat + parameter.range().begin, flat + parameter.range().end};
  }
  return values;
}

TEST(Layout, PutsParametersThatDecayFirstAndFrozenOnesApart) {
  Parameter frozen = matrix("frozen", 5, 2);
  frozen.trained = false;
  const ModelLayout layout(
      {{bias("bias", 3), norm_gain("gain", 2), frozen, matrix("a", 3, 2), matrix("b", 1, 2)}});
  ASSERT_EQ(layout.units_of(0).size(), 2);
  EXPECT_FALSE(layout.units()[layout.place_of({frozen}).unit].trained);

  const Place joined = layout.place_of({matrix("a", 3, 2), matrix("b", 1, 2)});
  EXPECT_EQ(joined.offset, 0);
  EXPECT_EQ(joined.shape, Shape({4, 2}));
  EXPECT_EQ(layout.units()[joined.unit].decayed_size, 8);
  EXPECT_EQ(layout.place_of({norm_gain("gain", 2)}).offset, 8);
  EXPECT_EQ(layout.place_of({bias("bias", 3)}).offset, 10);
}

TEST(FrozenParameters, HaveNoOptimizerStateOrGradientSums) {
  const auto bytes = [](const Family& family, const char* purpose) {
    return fitted(small_model(family), Recompute::kNorms)
        .plan.resident_bytes_by_purpose.at(purpose);
  };
  for (const char* purpose : {"optimizer moments", "gradient sums"})
    EXPECT_LT(bytes(kPartlyFrozen, purpose), bytes(kQwen3, purpose));
}

TEST(FrozenParameters, StayAsTheyAreAndChangeNoOtherGradient) {
  constexpr double kRate = 0.01;
  for (const Precision* precision : {&kDense, &kFp8, &kInt8, &kInt8Backward}) {
    const StepSettings all_trained = small_model(kQwen3, *precision);
    const Values before = weights_after_a_step(all_trained, Recompute::kNothing, /*rate=*/0);
    Values expected = weights_after_a_step(all_trained, Recompute::kNothing, kRate);

    const StepSettings settings = small_model(kPartlyFrozen, *precision);
    const ModelLayout layout = ModelSpec(settings.model).layout();
    for (const Unit& unit : layout.units()) {
      for (const Parameter& parameter : unit.parameters) {
        ASSERT_NE(expected.at(parameter.name), before.at(parameter.name));
        if (!parameter.trained) expected[parameter.name] = before.at(parameter.name);
      }
    }
    for (const Recompute level :
         {Recompute::kNothing, Recompute::kNorms, Recompute::kMlp, Recompute::kAll}) {
      EXPECT_EQ(weights_after_a_step(settings, level, kRate), expected);
    }
  }
}

}  // namespace
}  // namespace trainer
