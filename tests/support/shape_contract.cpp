// Shared tests: an operator is right at any shape, in any layout.
#include "support/suite.h"

namespace stepfuse::test {
namespace {

// Up to here a sweep is cheap enough to run twice over, and under a sanitizer.
constexpr int64_t kNarrowRowBytes = (16 << 10) + 16;
// The CPU back end has one method for all widths, so it stops at the widest vocabularies.
constexpr int64_t kWidestCpuRow = 151936;

// Keeps every tensor's rows as aligned as the width lets them be, so the width picks the path.
Conditions Aligned(uint64_t seed, bool all_tensors) {
  Conditions conditions = DrawConditions(seed);
  conditions.all_tensors = all_tensors;
  if (conditions.placement == Placement::kScattered) conditions.placement = Placement::kPacked;
  return conditions;
}

// Two rows show a wrong row offset. The widest cases have one, to save time.
std::vector<Shape> WideShapes(Dtype dtype, bool on_gpu) {
  std::vector<Shape> shapes;
  for (const int64_t width : RowWidths(dtype)) {
    const int64_t bytes = width * SizeOf(dtype);
    if (bytes <= kNarrowRowBytes || (!on_gpu && width > kWidestCpuRow)) continue;
    shapes.push_back({bytes < 1 << 20 ? 2 : 1, width});
  }
  return shapes;
}

TEST_P(Contract, TakesEachDtypeAndRank) {
  uint64_t seed = 0;
  for (const Dtype dtype : kFloatDtypes) {
    for (const Shape& shape : {Shape{48}, {5, 48}, {2, 3, 48}, {2, 1, 3, 48}, {2, 2, 1, 3, 48}}) {
      Run({.seed = ++seed}, dtype, shape);
    }
  }
}

TEST_P(Contract, TakesEmptyInputs) {
  const int64_t width = std::min<int64_t>(GetParam().max_width, 4096);
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Run(Aligned(seed, seed < 8), kFloatDtypes[seed % 3], {0, width});
    Run(Aligned(seed, true), kFloatDtypes[seed % 3], {3, 0, 16});
  }
}

TEST_P(Contract, TakesEachPointerUnaligned) {
  const Shape shape = {4, std::min<int64_t>(GetParam().max_width, 4096)};
  for (int moved = 0, tensor_count = 1; moved < tensor_count; ++moved) {
    OpTester test = MakeTester({.moved_tensor = moved});
    GetParam().exercise(test, kBF16, shape);
    tensor_count = test.tensor_count();
  }
}

TEST_P(Contract, TakesAnyWorkspaceFromTheLeast) {
  uint64_t seed = 0;
  for (const double share : {0.0, 0.5, 1.0, 2.0}) {
    for (const int64_t misalignment : {0, 1, 255}) {
      Run({.seed = ++seed, .workspace_share = share, .workspace_misalignment = misalignment}, kBF16,
          {75, 64});
    }
  }
}

TEST_P(Contract, TakesRandomCases) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    Random random(seed);
    Run(DrawConditions(seed), kFloatDtypes[seed % 3], DrawShape(random, GetParam().max_width));
  }
}

TEST_P(Contract, TakesALargeNumberOfRandomCases) {
  for (uint64_t seed = 1000; seed < 1240; ++seed) {
    Random random(seed);
    Run(DrawConditions(seed), kFloatDtypes[seed % 3], DrawShape(random, GetParam().max_width));
  }
}

TEST_P(Contract, TakesALargeRangeOfWidths) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const int64_t width : RowWidths(dtype)) {
      if (width <= GetParam().max_width) Run(Aligned(width + dtype, false), dtype, {5, width});
    }
  }
}

// More rows than a grid has blocks in its second dimension.
TEST_P(Contract, TakesALargeNumberOfRows) {
  Run({.seed = 1}, kBF16, {70000, 16});
  Run({.seed = 2, .workspace_share = 0}, kF32, {70000, 6});
}

TEST_P(RowContract, TakesNarrowRows) {
  for (const Dtype dtype : {kF32, kBF16}) {
    for (const int64_t width : RowWidths(dtype)) {
      if (width * SizeOf(dtype) > kNarrowRowBytes) break;
      Run(Aligned(width + dtype, true), dtype, {width < 256 ? 37 : 3, width});
    }
  }
}

// A block, a small and a large cluster, and the streaming path, for the sanitizers. Racecheck is
// slow on these, so each is a test that can have a process of its own.
TEST_P(RowContract, TakesAWideRowInABlock) {
  for (const int64_t extra : {8, 1}) Run(Aligned(extra, true), kBF16, {2, 16384 + extra});
}

TEST_P(RowContract, TakesAWideRowInASmallCluster) {
  for (const int64_t extra : {8, 1}) Run(Aligned(extra + 1, true), kBF16, {2, 65536 + extra});
}

TEST_P(RowContract, TakesAWideRowInABigCluster) {
  for (const int64_t extra : {8, 1}) Run(Aligned(extra + 2, true), kF32, {1, 131072 + extra});
}

TEST_P(RowContract, TakesAWideRowThatIsStreamed) {
  for (const int64_t extra : {8, 1}) Run(Aligned(extra + 3, true), kF32, {1, 1048576 + extra});
}

TEST_P(RowContract, TakesLargeRowsOfF32) {
  for (const Shape& shape : WideShapes(kF32, OnGpu())) {
    Run(Aligned(shape[1], true), kF32, shape);
  }
}

TEST_P(RowContract, TakesLargeRowsOfBF16) {
  for (const Shape& shape : WideShapes(kBF16, OnGpu())) {
    Run(Aligned(shape[1], true), kBF16, shape);
  }
}

// With optional tensors drawn, since fewer tensors let a wider row stay on chip.
TEST_P(RowContract, TakesLargeRowsOfF16) {
  for (const Shape& shape : WideShapes(kF16, OnGpu())) {
    Run(Aligned(shape[1] + 1, false), kF16, shape);
  }
}

// The least workspace leaves a weight-gradient kernel few partial sums, so each block takes many
// rows in turn.
TEST_P(RowContract, TakesLargeBatchesWithTheLeastWorkspace) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{9001, 128}, {701, 1023}, {301, 4096}, {101, 32768}}) {
    Run({.seed = ++seed, .sharing = true, .workspace_share = 0}, kBF16, shape);
  }
  Run({.seed = ++seed, .workspace_share = 0}, kF32, {70, 20001});
}

// The same, small enough for the sanitizers.
TEST_P(RowContract, TakesSeveralRowsInEachBlock) {
  uint64_t seed = 0;
  for (const Shape& shape : {Shape{700, 64}, {400, 131}, {270, 1280}}) {
    Run({.seed = ++seed, .workspace_share = 0}, kBF16, shape);
  }
}

TEST_P(RowContract, TakesLargeBatchesWithThePreferredWorkspace) {
  Run({.seed = 1}, kBF16, {2500, 1024});
  Run({.seed = 2}, kF16, {30000, 64});
}

}  // namespace
}  // namespace stepfuse::test
