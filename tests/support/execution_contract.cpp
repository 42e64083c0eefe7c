// Shared tests: an operator keeps to its stream, never waits on the host, and repeats its bits.
#include <future>

#include "support/suite.h"

namespace stepfuse::test {
namespace {

// Enough rows that reductions take their second stage.
const Shape kManyRows = {5000, 16};

TEST_P(Contract, ReplaysFromAGraph) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    Run({.seed = seed, .workspace_share = seed % 2 * 1.0, .execution = Execution::kGraph},
        kFloatDtypes[seed % 3], TypicalShape());
  }
}

TEST_P(Contract, StaysOnItsStream) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    Run({.seed = seed, .workspace_share = seed % 2 * 1.0, .execution = Execution::kStalled},
        kFloatDtypes[seed % 3], TypicalShape());
  }
}

TEST_P(Contract, RunsALargeBatchAlikeEveryTime) {
  uint64_t seed = 0;
  for (const Execution execution : {Execution::kRepeated, Execution::kGraph, Execution::kStalled}) {
    ++seed;
    Run({.seed = seed, .execution = execution}, kFloatDtypes[seed % 3], kManyRows);
  }
}

TEST_P(Contract, ServesTwoThreadsOnOneContext) {
  const auto work = [this](uint64_t first_seed) {
    Device own = device().Sibling();
    for (uint64_t seed = first_seed; seed < first_seed + 4; ++seed) {
      OpTester test(own, {.seed = seed, .execution = Execution::kRepeated});
      GetParam().exercise(test, kFloatDtypes[seed % 3], {33, 64});
    }
  };
  std::future<void> first = std::async(std::launch::async, work, 0);
  std::future<void> second = std::async(std::launch::async, work, 100);
  first.get();
  second.get();
}

}  // namespace
}  // namespace stepfuse::test
