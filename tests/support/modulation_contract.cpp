// Shared tests: an operator with modulations is right however its rows fall into samples.
#include "support/suite.h"

namespace stepfuse::test {
namespace {

// For a main input of [batch, tokens, width].
Conditions PerSample(uint64_t seed, double workspace_share) {
  return {.seed = seed, .workspace_share = workspace_share, .sample_rank = 1};
}

std::vector<Field> GivenModulations(const Call& call) {
  std::vector<Field> fields = call.GivenFields();
  std::erase_if(fields, [](const Field& field) {
    return !Names("scale shift gate dscale dshift dgate", field.name);
  });
  return fields;
}

// `call` is on bf16 [2, 3, 64], with modulations of [2, 64].
void ProbeBadModulations(OpTester& test, const Call& call) {
  const std::vector<Field> fields = GivenModulations(call);
  ASSERT_FALSE(fields.empty()) << Describe(call);
  for (const Field& field : fields) {
    const auto expect_refused = [&](const Tensor& view, stepfuse_status status) {
      test.ExpectRefused(call.WithTensor(field, view), status, field.name);
    };
    for (const Shape& shape : {Shape{}, {1, 64}, {3, 64}, {6, 64}, {2, 1, 64}, {2, 3, 1, 64}}) {
      expect_refused(test.Normal(kBF16, shape), STEPFUSE_INVALID_ARGUMENT);
    }
    expect_refused(test.Normal(kF16, {2, 64}), STEPFUSE_INVALID_ARGUMENT);
    expect_refused(Transposed(test.Normal(kBF16, {64, 2})), STEPFUSE_UNSUPPORTED);
    // A shape that would do, if the others had it too.
    if (&field != &fields.front())
      expect_refused(test.Normal(kBF16, {64}), STEPFUSE_INVALID_ARGUMENT);
    if (Names(field.name, "scale") && fields.back().kind == Field::Kind::kOutput) {
      expect_refused(kAbsent, STEPFUSE_INVALID_ARGUMENT);
    }
  }
}

TEST_P(ModulationContract, TakesModulationsOfEachRankWholeOrSliced) {
  uint64_t seed = 0;
  for (int rank = 0; rank <= 3; ++rank) {
    for (const bool sliced : {false, true}) {
      for (const int64_t width : {37, 64}) {
        for (const Dtype dtype : kFloatDtypes) {
          Run({.seed = ++seed, .sample_rank = rank, .sliced_modulations = sliced}, dtype,
              {2, 3, 5, width});
        }
      }
    }
  }
}

TEST_P(ModulationContract, ZeroesTheGradientsOfSamplesWithNoRows) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{3, 0, 64}, {0, 5, 64}, {2, 0, 3, 37}, {150, 0, 1024}}) {
    for (int rank = 0; rank <= 2; ++rank) {
      for (const bool sliced : {false, true}) {
        ++seed;
        Run({.seed = seed, .sample_rank = rank, .sliced_modulations = sliced},
            kFloatDtypes[seed % 3], shape);
      }
    }
  }
}

// Where a block takes several rows at once, these samples end at many places among them.
TEST_P(ModulationContract, TakesAnyNumberOfRowsInASample) {
  uint64_t seed = 0;
  for (const int64_t rows : {1, 2, 3, 7, 33, 131}) {
    for (const int64_t width : {1, 8, 131, 1280}) {
      for (const double share : {0.0, 1.0}) {
        if (rows * width > 50000) continue;
        ++seed;
        Run(PerSample(seed, share), kFloatDtypes[seed % 3], {3, rows, width});
      }
    }
  }
}

TEST_P(ModulationContract, TakesMoreSamplesThanAGpuHasMultiprocessors) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{301, 1, 64}, {301, 3, 35}, {150, 2, 520}}) {
    for (const double share : {0.0, 1.0}) Run(PerSample(++seed, share), kBF16, shape);
  }
}

TEST_P(ModulationContract, TakesSamplesOfWideRows) {
  Run(PerSample(1, 0), kBF16, {2, 3, 16392});
  Run(PerSample(2, 1), kF16, {2, 3, 16385});
  Run(PerSample(3, 1), kF32, {2, 2, 40000});
}

TEST_P(ModulationContract, TakesSamplesOfLargeRows) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes";
  Run(PerSample(1, 1), kBF16, {3, 3, 131072});
  Run(PerSample(2, 0), kF16, {2, 3, 262152});
  Run(PerSample(3, 1), kF32, {2, 2, 1048577});
}

TEST_P(ModulationContract, TakesALargeNumberOfSamples) {
  Run(PerSample(1, 0), kBF16, {70000, 2, 8});
  Run(PerSample(2, 1), kF32, {70000, 1, 3});
  if (OnGpu()) Run(PerSample(3, 1), kBF16, {271, 3, 3072});
}

// Many blocks share each sample's sums.
TEST_P(ModulationContract, SumsLargeSamplesAlikeEveryTime) {
  uint64_t seed = 0;
  for (const double share : {0.0, 0.3, 1.0}) {
    Conditions conditions = PerSample(++seed, share);
    conditions.execution = Execution::kRepeated;
    Run(conditions, kFloatDtypes[seed % 3], {3, 4099, 24});
    if (OnGpu()) Run(conditions, kBF16, {2, 333, 3072});
  }
}

TEST_P(ModulationContract, ReachesTheLastSamplesOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  Run({.batch_rows = 8200, .sample_rank = 1}, kBF16, {kTailRows, 64, 4096});
}

TEST_P(ModulationContract, RefusesBadModulations) {
  OpTester test = MakeTester(PerSample(0, 1));
  test.SetProbe(ProbeBadModulations);
  GetParam().exercise(test, kBF16, {2, 3, 64});
}

}  // namespace
}  // namespace stepfuse::test
