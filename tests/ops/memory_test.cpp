// What memory.h declares: memory, copies and streams.
#include <numeric>
#include <thread>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

DECLARE_FIXTURE(DeviceMemory, false);

#define ASSERT_OK(call) ASSERT_EQ(call, STEPFUSE_OK) << stepfuse_last_error()

TEST_P(DeviceMemory, IsAlignedAndZeroEvenWhenItIsReused) {
  const stepfuse_context* context = device().Launch().context;
  for (const size_t bytes : {1, 1, 1000, 1000, 3 << 20, 3 << 20}) {
    void* data = nullptr;
    ASSERT_OK(stepfuse_memory_allocate(context, bytes, &data));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % 256, 0);
    const std::vector<char> ones(bytes, 1);
    std::vector<char> read = ones;
    ASSERT_OK(stepfuse_memory_download(context, nullptr, read.data(), data, bytes));
    EXPECT_TRUE(read == std::vector<char>(bytes, 0)) << bytes;
    ASSERT_OK(stepfuse_memory_upload(context, nullptr, data, ones.data(), bytes));
    ASSERT_OK(stepfuse_memory_free(context, data));
  }
}

TEST_P(DeviceMemory, CopiesAreOrderedWithOperatorsOnANewStream) {
  stepfuse_launch launch = device().Launch();
  const stepfuse_context* context = launch.context;
  ASSERT_OK(stepfuse_stream_create(context, &launch.stream));
  EXPECT_EQ(launch.stream != nullptr, OnGpu());

  constexpr int64_t kCount = 1 << 18;
  constexpr uint64_t kBytes = kCount * sizeof(float);
  std::vector<float> values(kCount);
  std::iota(values.begin(), values.end(), 0.0F);
  void* data = nullptr;
  ASSERT_OK(stepfuse_memory_allocate(context, kBytes, &data));
  ASSERT_OK(stepfuse_memory_upload(context, launch.stream, data, values.data(), kBytes));

  stepfuse_scale_add_args twice;
  ASSERT_OK(stepfuse_scale_add_init(&twice, sizeof twice));
  ASSERT_OK(stepfuse_tensor_init(&twice.x, data, STEPFUSE_DTYPE_F32, 1, &kCount));
  twice.out = twice.x;
  twice.alpha.value = 2;
  for (int i = 0; i < 20; ++i) ASSERT_OK(stepfuse_scale_add(&launch, &twice));

  // A new thread has no current device.
  std::thread([&] {
    ASSERT_OK(stepfuse_memory_download(context, launch.stream, values.data(), data, kBytes));
  }).join();
  for (int64_t i = 0; i < kCount; ++i) ASSERT_EQ(values[i], static_cast<float>(i << 20));

  ASSERT_OK(stepfuse_stream_synchronize(context, launch.stream));
  ASSERT_OK(stepfuse_scale_add(&launch, &twice));
  ASSERT_OK(stepfuse_stream_destroy(context, launch.stream));
  ASSERT_OK(stepfuse_memory_free(context, data));
  ASSERT_OK(stepfuse_device_synchronize(context));
}

TEST_P(DeviceMemory, TakesNothing) {
  const stepfuse_context* context = device().Launch().context;
  char byte = 0;
  void* data = &byte;
  ASSERT_OK(stepfuse_memory_allocate(context, 0, &data));
  EXPECT_EQ(data, nullptr);
  ASSERT_OK(stepfuse_memory_upload(context, nullptr, nullptr, nullptr, 0));
  ASSERT_OK(stepfuse_memory_download(context, nullptr, nullptr, nullptr, 0));
  ASSERT_OK(stepfuse_memory_free(context, nullptr));
  ASSERT_OK(stepfuse_stream_destroy(context, nullptr));
}

// "Large" keeps it from the sanitizers, which report a failed allocation.
TEST_P(DeviceMemory, SaysThatALargeAllocationFailedAndCarriesOn) {
  const stepfuse_context* context = device().Launch().context;
  char byte = 0;
  void* data = &byte;
  EXPECT_EQ(stepfuse_memory_allocate(context, uint64_t{1} << 60, &data), STEPFUSE_BACKEND_FAILURE);
  EXPECT_NE(std::string(stepfuse_last_error()).find("1152921504606846976 bytes"), std::string::npos)
      << stepfuse_last_error();
  EXPECT_EQ(data, nullptr);
  ASSERT_OK(stepfuse_memory_allocate(context, 1, &data));
  ASSERT_OK(stepfuse_memory_free(context, data));
}

TEST_P(DeviceMemory, RefusesNullPointersAndNegativeSizes) {
  const stepfuse_context* context = device().Launch().context;
  const auto expect_refusal = [](stepfuse_status status, const char* message) {
    EXPECT_EQ(status, STEPFUSE_INVALID_ARGUMENT);
    EXPECT_STREQ(stepfuse_last_error(), message);
  };
  char byte = 0;
  void* data = nullptr;
  expect_refusal(stepfuse_device_synchronize(nullptr),
                 "stepfuse_device_synchronize: context is null");
  expect_refusal(stepfuse_memory_allocate(context, 1, nullptr),
                 "stepfuse_memory_allocate: data is null");
  expect_refusal(
      stepfuse_memory_allocate(context, UINT64_MAX, &data),
      "stepfuse_memory_allocate: bytes is 18446744073709551615, expected less than 2^63");
  expect_refusal(stepfuse_memory_upload(context, nullptr, nullptr, &byte, 1),
                 "stepfuse_memory_upload: to is null");
  expect_refusal(stepfuse_memory_download(context, nullptr, &byte, nullptr, 1),
                 "stepfuse_memory_download: from is null");
  expect_refusal(stepfuse_stream_create(context, nullptr),
                 "stepfuse_stream_create: stream is null");
}

}  // namespace
}  // namespace stepfuse::test
