// The harness must itself be able to fail.
#include <gtest/gtest-spi.h>

#include <bit>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

TEST(Harness, ConvertsFp32AsTheHardwareDoes) {
  Random random(0);
  for (int i = 0; i < 10000; ++i) {
    const double value = std::ldexp(random.Uniform() - 0.5, random.Between(-155, 127));
    ASSERT_EQ(Encode(kF32, value), std::bit_cast<uint32_t>(static_cast<float>(value))) << value;
    ASSERT_EQ(Round(kF32, value), static_cast<float>(value));
  }
}

TEST(Harness, RoundsEach16BitTieToEven) {
  for (const Dtype dtype : {kBF16, kF16}) {
    for (uint64_t bits = 0; std::isfinite(Decode(dtype, bits)); ++bits) {
      const double value = Decode(dtype, bits);
      ASSERT_EQ(Encode(dtype, value), bits);
      ASSERT_EQ(Encode(dtype, value + Ulp(dtype, value) / 2), bits + bits % 2);
    }
  }
}

TEST(Harness, BoundsElementsAndPassesNoNan) {
  const Tensor view = DenseView(nullptr, kBF16, {1});
  EXPECT_EQ(CheckElements(view, {1}, {1 + 0x1p-8}, {}), "");
  EXPECT_NE(CheckElements(view, {1}, {1 + 0x1p-8 + 1e-4}, {}), "");
  EXPECT_NE(CheckElements(view, {0}, {1e-9}, {}), "");
  EXPECT_NE(CheckElements(view, {kInfinity}, {1}, {}), "");
  EXPECT_NE(CheckElements(view, {kNan}, {kNan}, {}), "");
  EXPECT_NE(CheckElements(view, {kNan}, {1}, {.nan_is_expected = true}), "");
  EXPECT_NE(CheckNorms(view, {kNan}, {1}, {1}, 1, {}), "");
}

TEST(Harness, FindsOneBadRowAmongMany) {
  const Tensor view = DenseView(nullptr, kF32, {100, 1});
  const Refs want(100, 1), rounded(100, 1.01);
  Values got(100, 1.01);
  EXPECT_EQ(CheckNorms(view, got, want, rounded, 1, {}), "");
  got[50] = 1.05;
  EXPECT_NE(CheckNorms(view, got, want, rounded, 1, {}), "");
}

void VerifyNothing(OpTester& /*test*/, const stepfuse_fill_args& /*args*/) {}

TEST(Harness, FindsAWriteToAnInput) {
  const auto mislabelled = OPERATOR(fill, VerifyNothing, INPUT(out));
  OpTester::BeginTest();
  OpTester test(Device::Shared(Backend::kCpu), {});
  stepfuse_fill_args args = mislabelled.Defaults();
  args.out = test.Normal(kF32, {4});
  EXPECT_NONFATAL_FAILURE(test.Check(mislabelled(args)), "stray write");
}

}  // namespace
}  // namespace stepfuse::test
