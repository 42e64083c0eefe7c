// How an operator joins the suite. Its test file has:
//
//   1. a verifier for each direction, which compares a call's outputs with a float64 reference;
//   2. an OPERATOR() for each direction, which lists the fields;
//   3. an Exercise, which draws options and optional tensors and checks each direction once;
//   4. TEST_OPERATOR or TEST_ROW_OPERATOR, which puts that exercise through the shared tests of
//      shapes, layouts, execution and the ABI (the *_contract.cpp files);
//   5. at least one TEST_P(), for what is special to the operator, such as its refusals.
//
// A test that is too slow to run under a sanitizer has "Large" in its name.
#pragma once

#include <gtest/gtest.h>

#include "support/op_tester.h"

namespace stepfuse::test {

// Skips a test whose back end cannot be used, or fails it if STEPFUSE_REQUIRE_GPU is set.
class DeviceTest : public testing::Test {
 protected:
  void Open(Backend backend);
  Device& device() { return *device_; }
  bool OnGpu() const { return device_->backend() != Backend::kCpu; }
  // Whether tensors of more than 2^31 elements are worth running here, and fit.
  bool RunsHugeTensors();
  OpTester MakeTester(const Conditions& conditions = {}) { return {*device_, conditions}; }

 private:
  Device* device_ = nullptr;
};

// The fixture of an operator's own tests.
class OperatorTest : public DeviceTest, public testing::WithParamInterface<Backend> {
 protected:
  void SetUp() override { Open(GetParam()); }
};

// Checks an operator once on a main input of `dtype` and `shape`, which is [..., width].
using Exercise = void (*)(OpTester& test, Dtype dtype, const Shape& shape);

struct ContractParam {
  Backend backend;
  Exercise exercise;
  int64_t max_width;
};

void PrintTo(const ContractParam& param, std::ostream* out);

// The fixture of the tests that every operator gets.
class Contract : public DeviceTest, public testing::WithParamInterface<ContractParam> {
 protected:
  void SetUp() override { Open(GetParam().backend); }
  void Run(const Conditions& conditions, Dtype dtype, const Shape& shape);
};

// The fixture of the further tests that an operator on whole rows gets.
class RowContract : public Contract {};

// The fixture of the further tests that an operator with modulations gets.
class ModulationContract : public Contract {};

std::vector<Backend> Backends(bool with_portable);
std::vector<ContractParam> ContractParams(bool with_portable, Exercise exercise, int64_t max_width);

// Widths on both sides of every size at which a kernel may change its method, and those of real
// models. Thresholds are at powers of two from 16 bytes to 4 MiB a row.
std::vector<int64_t> RowWidths(Dtype dtype);

// Small, and fit for every vector path.
inline Shape TypicalShape() { return {2, 3, 64}; }

// Of rank 1 to 5, with up to 100 rows.
Shape DrawShape(Random& random, int64_t max_width);

// Checks `call` with each subset of the tensors in `names` left out.
void CheckEachSubset(OpTester& test, const Call& call, std::initializer_list<const char*> names);

}  // namespace stepfuse::test

#define INSTANTIATE_ON(prefix, fixture, parameters)                        \
  INSTANTIATE_TEST_SUITE_P(prefix, fixture, testing::ValuesIn(parameters), \
                           testing::PrintToStringParamName())

#define DECLARE_FIXTURE(name, with_portable)                                    \
  class name : public OperatorTest {}; /* NOLINT(bugprone-macro-parentheses) */ \
  INSTANTIATE_ON(, name, Backends(with_portable))

// Declares the fixture `name` on cpu and cuda, and puts `exercise` through the shared tests at
// widths up to `max_width`.
#define TEST_OPERATOR(name, exercise, max_width) \
  DECLARE_FIXTURE(name, false);                  \
  INSTANTIATE_ON(name, Contract, ContractParams(false, exercise, max_width))

// For an operator whose kernel depends on the row width: any width, and cuda_portable too.
#define TEST_ROW_OPERATOR(name, exercise)                                \
  DECLARE_FIXTURE(name, true);                                           \
  INSTANTIATE_ON(name, Contract, ContractParams(false, exercise, 8192)); \
  INSTANTIATE_ON(name, RowContract, ContractParams(true, exercise, INT64_MAX))

// Goes beside either of those, for an operator that takes modulations.
#define TEST_MODULATIONS(name, exercise) \
  INSTANTIATE_ON(name, ModulationContract, ContractParams(true, exercise, INT64_MAX))

#define SKIP_WITHOUT_HUGE_TENSORS() \
  if (!RunsHugeTensors()) GTEST_SKIP() << "needs a GPU with 24 GiB free"
