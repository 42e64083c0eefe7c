#include "run/divergence.h"

#include <limits>

#include "helpers.h"

namespace trainer {
namespace {

constexpr int64_t kVocab = 256;
constexpr double kUniformLoss = 5.545;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

TEST(DivergenceWatch, GivesUpOnlyAfterFiveBadStepsInARow) {
  DivergenceWatch watch(kVocab);
  watch.add(3, /*skipped=*/false);
  for (int spike = 0; spike < 2; ++spike) {
    for (int step = 0; step < 4; ++step) watch.add(step % 2 == 0 ? kNan : 100, step % 2 == 0);
    EXPECT_FALSE(watch.diverged());
    watch.add(spike == 0 ? 3 : 100, /*skipped=*/false);
  }
  EXPECT_TRUE(watch.diverged());
}

TEST(DivergenceWatch, TakesAHardBatchNeitherAsAFaultNorAsATest) {
  DivergenceWatch watch(kVocab);
  EXPECT_TRUE(watch.add(7, /*skipped=*/false));
  EXPECT_FALSE(watch.add(10, /*skipped=*/false));
  EXPECT_FALSE(watch.last_step_was_bad());
}

TEST(DivergenceWatch, JudgesWeightsByTheirLossAndTheirNorm) {
  DivergenceWatch watch(kVocab);
  watch.start(40);
  watch.add(3, /*skipped=*/false);
  EXPECT_EQ(watch.judge(6, 400), Health::kSound);
  EXPECT_EQ(watch.judge(16, 400), Health::kDiverged);
  EXPECT_FALSE(watch.diverged());
  EXPECT_EQ(watch.judge(kUniformLoss, 1e8), Health::kDiverged);
  EXPECT_TRUE(watch.diverged());
  EXPECT_EQ(watch.judge(kNan, 40), Health::kNotFinite);
  EXPECT_EQ(watch.judge(3, kNan), Health::kNotFinite);
}

}  // namespace
}  // namespace trainer
