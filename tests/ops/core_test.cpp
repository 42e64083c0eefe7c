// What core.h declares: versions, views, contexts, launches and the error message.
#include <thread>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

stepfuse_context_options DefaultOptions() {
  stepfuse_context_options options;
  EXPECT_EQ(stepfuse_context_options_init(&options, sizeof options), STEPFUSE_OK);
  return options;
}

// The status of making a context, which is destroyed again.
stepfuse_status TryContext(const stepfuse_context_options* options) {
  stepfuse_context* context = nullptr;
  const stepfuse_status status = stepfuse_context_create(options, &context);
  EXPECT_EQ(context != nullptr, status == STEPFUSE_OK);
  stepfuse_context_destroy(context);
  return status;
}

void ExpectLastError(const char* field, stepfuse_error_kind kind) {
  EXPECT_STREQ(stepfuse_last_error_field(), field) << stepfuse_last_error();
  EXPECT_EQ(stepfuse_last_error_kind(), kind) << stepfuse_last_error();
}

TEST(Core, ReportsTheVersionOfItsHeader) {
  EXPECT_EQ(stepfuse_version(),
            STEPFUSE_VERSION_MAJOR * 10000 + STEPFUSE_VERSION_MINOR * 100 + STEPFUSE_VERSION_PATCH);
  EXPECT_EQ(stepfuse_abi_major(), STEPFUSE_ABI_MAJOR);
}

TEST(Core, NamesEveryStatus) {
  EXPECT_STREQ(stepfuse_status_name(STEPFUSE_OK), "STEPFUSE_OK");
  EXPECT_STREQ(stepfuse_status_name(STEPFUSE_INVALID_ARGUMENT), "STEPFUSE_INVALID_ARGUMENT");
  EXPECT_STREQ(stepfuse_status_name(STEPFUSE_UNSUPPORTED), "STEPFUSE_UNSUPPORTED");
  EXPECT_STREQ(stepfuse_status_name(STEPFUSE_WORKSPACE_TOO_SMALL), "STEPFUSE_WORKSPACE_TOO_SMALL");
  EXPECT_STREQ(stepfuse_status_name(STEPFUSE_BACKEND_FAILURE), "STEPFUSE_BACKEND_FAILURE");
  EXPECT_NE(stepfuse_status_name(-1), nullptr);
}

TEST(Core, SizesEveryDtype) {
  for (Dtype dtype = -1; dtype <= kI8 + 1; ++dtype) {
    EXPECT_EQ(stepfuse_dtype_size(dtype), SizeOf(dtype)) << dtype;
  }
}

TEST(Core, RefusesRowsThatRunIntoAnInputAndTensorsInTheWorkspace) {
  const stepfuse_context_options options = DefaultOptions();
  stepfuse_launch launch;
  stepfuse_copy_args args;
  ASSERT_EQ(stepfuse_launch_init(&launch, sizeof launch), STEPFUSE_OK);
  ASSERT_EQ(stepfuse_copy_init(&args, sizeof args), STEPFUSE_OK);
  ASSERT_EQ(stepfuse_context_create(&options, &launch.context), STEPFUSE_OK);
  std::vector<float> memory(64);
  args.x = args.out = {memory.data(), STEPFUSE_DTYPE_F32, 2, {4, 4}, {8, 1}, {}};

  args.out.data = &memory[4];
  EXPECT_EQ(stepfuse_copy(&launch, &args), STEPFUSE_OK);
  args.out.data = &memory[6];
  EXPECT_EQ(stepfuse_copy(&launch, &args), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_STREQ(stepfuse_last_error(), "stepfuse_copy: out overlaps x without being the same view");
  ExpectLastError("out", STEPFUSE_ERROR_OVERLAP);

  args.out.data = &memory[32];
  launch.workspace = &memory[30];
  launch.workspace_bytes = 16;
  EXPECT_EQ(stepfuse_copy(&launch, &args), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_STREQ(stepfuse_last_error(), "stepfuse_copy: out overlaps the workspace");
  ExpectLastError("out", STEPFUSE_ERROR_OVERLAP);
  stepfuse_context_destroy(launch.context);
}

// A dense copy mends a layout but not a shape, so callers need to tell the two apart.
TEST(Core, TellsWhatKindOfFaultAFieldHas) {
  stepfuse_rms_norm_forward_args sound;
  ASSERT_EQ(stepfuse_rms_norm_forward_init(&sound, sizeof sound), STEPFUSE_OK);
  sound.x = sound.y = DenseView(nullptr, kF32, {4, 8});
  const auto expect = [&](const char* field, stepfuse_error_kind kind, auto change) {
    auto args = sound;
    change(args);
    stepfuse_workspace_size size;
    ASSERT_NE(stepfuse_rms_norm_forward_workspace(STEPFUSE_BACKEND_CPU, &args, &size), STEPFUSE_OK);
    ExpectLastError(field, kind);
  };
  constexpr int64_t kHuge = int64_t{1} << 31;
  expect("y", STEPFUSE_ERROR_MISSING, [](auto& args) { args.y = kAbsent; });
  expect("sum", STEPFUSE_ERROR_COMBINATION, [](auto& args) { args.sum = args.x; });
  expect("y", STEPFUSE_ERROR_DTYPE, [](auto& args) { args.y.dtype = kF16; });
  expect("x", STEPFUSE_ERROR_SHAPE, [](auto& args) { args.x.shape[0] = args.y.shape[0] = kHuge; });
  expect("x", STEPFUSE_ERROR_LAYOUT, [](auto& args) { args.x.strides[0] = kHuge; });
  expect("x", STEPFUSE_ERROR_LAYOUT, [](auto& args) { args.x.strides[1] = 2; });
  expect("eps", STEPFUSE_ERROR_VALUE, [](auto& args) { args.eps = -1; });
  expect("struct_size", STEPFUSE_ERROR_VALUE, [](auto& args) { args.struct_size = 0; });
}

TEST(Core, MakesDenseViews) {
  float data[24];
  const Shape shape = {2, 3, 4};
  const Tensor want = DenseView(data, kF32, shape);
  Tensor view;
  std::memset(&view, 0x5a, sizeof view);
  ASSERT_EQ(stepfuse_tensor_init(&view, data, kF32, 3, shape.data()), STEPFUSE_OK);
  EXPECT_EQ(std::memcmp(&view, &want, sizeof view), 0) << Describe(view);
  EXPECT_EQ(stepfuse_tensor_init(&view, data, kF32, 0, nullptr), STEPFUSE_OK);
}

TEST(Core, RefusesViewsThatMakeNoSense) {
  float data = 0;
  Tensor view;
  const auto make = [&](Dtype dtype, const Shape& shape) {
    return stepfuse_tensor_init(&view, &data, dtype, shape.size(), shape.data());
  };
  EXPECT_EQ(make(99, {1}), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_EQ(make(kF32, {-1}), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_EQ(make(kF32, Shape(STEPFUSE_MAX_RANK + 1, 1)), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_NE(make(kF32, Shape(4, int64_t{1} << 30)), STEPFUSE_OK);
  EXPECT_EQ(stepfuse_tensor_init(&view, &data, kF32, 1, nullptr), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_EQ(stepfuse_tensor_init(nullptr, &data, kF32, 0, nullptr), STEPFUSE_INVALID_ARGUMENT);
}

TEST(Core, MakesACpuContextByDefault) {
  const stepfuse_context_options options = DefaultOptions();
  EXPECT_EQ(options.struct_size, sizeof options);
  EXPECT_EQ(options.backend, STEPFUSE_BACKEND_CPU);
  EXPECT_EQ(options.device, 0);
  EXPECT_EQ(options.portable_kernels, 0);
  EXPECT_EQ(TryContext(&options), STEPFUSE_OK);
  EXPECT_EQ(stepfuse_has_backend(STEPFUSE_BACKEND_CPU), 1);
}

TEST(Core, RefusesContextsThatItCannotMake) {
  stepfuse_context_options options = DefaultOptions();
  EXPECT_EQ(stepfuse_context_create(&options, nullptr), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_EQ(TryContext(nullptr), STEPFUSE_INVALID_ARGUMENT);

  options.backend = 99;
  EXPECT_EQ(stepfuse_has_backend(options.backend), 0);
  EXPECT_EQ(TryContext(&options), STEPFUSE_INVALID_ARGUMENT);
  EXPECT_TRUE(Names(stepfuse_last_error(), "backend")) << stepfuse_last_error();

  options.backend = STEPFUSE_BACKEND_CUDA;
  options.device = 1000;
  EXPECT_NE(TryContext(&options), STEPFUSE_OK);
}

TEST(Core, TakesOlderAndNewerContextOptions) {
  struct {
    stepfuse_context_options known;
    int64_t unknown;
  } options{DefaultOptions(), 0};
  options.known.struct_size = sizeof options;
  EXPECT_EQ(TryContext(&options.known), STEPFUSE_OK);
  options.unknown = 1;
  EXPECT_NE(TryContext(&options.known), STEPFUSE_OK);

  options.known.struct_size = offsetof(stepfuse_context_options, backend);
  options.known.backend = 99;
  EXPECT_EQ(TryContext(&options.known), STEPFUSE_OK);
}

TEST(Core, TakesOlderAndNewerLaunches) {
  float value = 0;
  stepfuse_fill_args fill;
  stepfuse_fill_init(&fill, sizeof fill);
  fill.out = DenseView(&value, kF32, {});
  struct {
    stepfuse_launch known;
    int64_t unknown;
  } launch{Device::Shared(Backend::kCpu).Launch(), 0};
  EXPECT_EQ(launch.known.struct_size, sizeof(stepfuse_launch));

  launch.known.struct_size = sizeof launch;
  EXPECT_EQ(stepfuse_fill(&launch.known, &fill), STEPFUSE_OK);
  launch.unknown = 1;
  EXPECT_NE(stepfuse_fill(&launch.known, &fill), STEPFUSE_OK);
  launch.known.struct_size = offsetof(stepfuse_launch, stream);
  EXPECT_EQ(stepfuse_fill(&launch.known, &fill), STEPFUSE_OK);
}

TEST(Core, KeepsAnErrorUntilTheSameThreadFailsAgain) {
  stepfuse_context_options options = DefaultOptions();
  options.backend = 99;
  ASSERT_NE(TryContext(&options), STEPFUSE_OK);
  const char* const message = stepfuse_last_error();
  const std::string text = message;

  std::thread([&] {
    ASSERT_NE(stepfuse_last_error(), nullptr);
    EXPECT_NE(stepfuse_last_error(), text);
    ExpectLastError("", STEPFUSE_ERROR_OTHER);
    EXPECT_NE(stepfuse_fill(nullptr, nullptr), STEPFUSE_OK);
    EXPECT_NE(stepfuse_last_error(), text);
  }).join();
  options = DefaultOptions();
  EXPECT_EQ(TryContext(&options), STEPFUSE_OK);
  EXPECT_EQ(stepfuse_last_error(), text);
  EXPECT_EQ(message, text);
  ExpectLastError("backend", STEPFUSE_ERROR_VALUE);

  EXPECT_NE(stepfuse_fill(nullptr, nullptr), STEPFUSE_OK);
  ExpectLastError("", STEPFUSE_ERROR_OTHER);
}

}  // namespace
}  // namespace stepfuse::test
