#include "support/suite.h"

#include <cstdlib>
#include <set>
#include <string_view>

namespace stepfuse::test {

void DeviceTest::Open(Backend backend) {
  OpTester::BeginTest();
  try {
    device_ = &Device::Shared(backend);
  } catch (const std::runtime_error& error) {
    if (backend == Backend::kCpu || std::getenv("STEPFUSE_REQUIRE_GPU") != nullptr) {
      FAIL() << error.what();
    }
    GTEST_SKIP() << "No GPU to test on: " << error.what();
  }
  // A kernel's fault is fatal to the whole process's use of the GPU. The test that met it says so.
  try {
    device_->stream().Wait();
  } catch (const std::runtime_error& error) {
    if (testing::UnitTest::GetInstance()->failed_test_count() == 0) FAIL() << error.what();
    GTEST_SKIP() << "an earlier test lost the GPU";
  }
}

bool DeviceTest::RunsHugeTensors() {
  return OnGpu() && device_->stream().FreeBytes() >= int64_t{24} << 30;
}

void PrintTo(const ContractParam& param, std::ostream* out) { PrintTo(param.backend, out); }

void Contract::Run(const Conditions& conditions, Dtype dtype, const Shape& shape) {
  OpTester test = MakeTester(conditions);
  GetParam().exercise(test, dtype, shape);
}

std::vector<Backend> Backends(bool with_portable) {
  if (with_portable) return {Backend::kCpu, Backend::kCuda, Backend::kCudaPortable};
  return {Backend::kCpu, Backend::kCuda};
}

std::vector<ContractParam> ContractParams(bool with_portable, Exercise exercise,
                                          int64_t max_width) {
  std::vector<ContractParam> params;
  for (const Backend backend : Backends(with_portable)) {
    params.push_back({backend, exercise, max_width});
  }
  return params;
}

std::vector<int64_t> RowWidths(Dtype dtype) {
  std::set<int64_t> widths = {1, 7, 896, 1023, 2560, 3584, 50257, 151936};
  const int64_t vector = 16 / SizeOf(dtype);
  for (int64_t width = vector; width * SizeOf(dtype) <= 4 << 20; width *= 2) {
    widths.insert({width, width + 1, width + vector});
  }
  return {widths.begin(), widths.end()};
}

Shape DrawShape(Random& random, int64_t max_width) {
  const int64_t leading_rank = random.OneOf({0, 1, 1, 1, 2, 2, 3, 4});
  Shape shape(leading_rank);
  for (int64_t& size : shape) size = random.Magnitude(std::pow(100, 1.0 / leading_rank));
  const int64_t multiple = random.OneOf({1, 1, 8, 16});
  return Appended(shape,
                  random.Magnitude(std::min<int64_t>(max_width, 2048) / multiple) * multiple);
}

void CheckEachSubset(OpTester& test, const Call& call, std::initializer_list<const char*> names) {
  std::vector<Field> fields;
  for (const Field& field : call.GivenFields()) {
    const std::string_view name = field.name;
    if (std::find(names.begin(), names.end(), name) != names.end()) fields.push_back(field);
  }
  ASSERT_EQ(fields.size(), names.size()) << "not all are given in " << Describe(call);
  for (size_t left_out = 0; left_out < size_t{1} << fields.size(); ++left_out) {
    Call subset = call;
    for (size_t i = 0; i < fields.size(); ++i) {
      if ((left_out >> i & 1) != 0) subset = subset.WithTensor(fields[i], kAbsent);
    }
    test.Check(subset);
    test.Rewind();
  }
}

}  // namespace stepfuse::test
