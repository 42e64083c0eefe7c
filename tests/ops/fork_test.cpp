// The CPU back end in the child of a fork().
#include <gtest/gtest.h>
#include <omp.h>
#include <stepfuse.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <thread>
#include <vector>

namespace stepfuse::test {
namespace {

class Fork : public testing::Test {
 protected:
  void SetUp() override {
    omp_set_num_threads(2);
    stepfuse_context_options options;
    ASSERT_EQ(stepfuse_context_options_init(&options, sizeof options), STEPFUSE_OK);
    ASSERT_EQ(stepfuse_launch_init(&launch_, sizeof launch_), STEPFUSE_OK);
    ASSERT_EQ(stepfuse_context_create(&options, &launch_.context), STEPFUSE_OK);
  }

  void TearDown() override {
    stepfuse_context_destroy(launch_.context);
    omp_set_num_threads(threads_);
  }

  // Whether the square of a matrix of ones comes out right.
  bool Multiplies(int64_t size) const {
    std::vector<float> ones(size * size, 1), product(size * size);
    const std::array shape{size, size};
    stepfuse_matmul_args args;
    stepfuse_matmul_init(&args, sizeof args);
    stepfuse_tensor_init(&args.a, ones.data(), STEPFUSE_DTYPE_F32, 2, shape.data());
    stepfuse_tensor_init(&args.out, product.data(), STEPFUSE_DTYPE_F32, 2, shape.data());
    args.b = args.a;
    return stepfuse_matmul(&launch_, &args) == STEPFUSE_OK &&
           std::ranges::count(product, static_cast<float>(size)) == size * size;
  }

 private:
  int threads_ = omp_get_max_threads();
  stepfuse_launch launch_{};
};

bool HoldsInAChild(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // ends a child that hangs
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

// OpenBLAS's threads share a single tile, and the library's own share several.
TEST_F(Fork, LeavesParentChildAndGrandchildWorking) {
  for (const int64_t size : {128, 512}) {
    const auto multiplies = [&] { return Multiplies(size) && omp_get_max_threads() == 2; };
    ASSERT_TRUE(multiplies());
    EXPECT_TRUE(HoldsInAChild([&] { return multiplies() && HoldsInAChild(multiplies); }));
    EXPECT_TRUE(multiplies());
  }
}

TEST_F(Fork, MayComeWhileAnotherThreadIsInACall) {
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_TRUE(Multiplies(128));
  });
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(HoldsInAChild([&] { return Multiplies(128); }));
}

}  // namespace
}  // namespace stepfuse::test
