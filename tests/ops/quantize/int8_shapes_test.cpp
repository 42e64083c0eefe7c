// The four quantising operators, at shapes that reach each path of the row and column kernels.
#include "ops/quantize/int8_suite.h"

namespace stepfuse::test {
namespace {

DECLARE_FIXTURE(Int8Shapes, true);

#define SKIP_ON_CPU() \
  if (!OnGpu()) GTEST_SKIP() << "the CPU back end has one method for all sizes"

void CheckEachQuantizer(Device& device, Dtype dtype, int64_t rows, int64_t width, Wanted wanted,
                        Conditions conditions = {}) {
  conditions.seed = rows + width + dtype;
  for (const Quantizer draw : kQuantizers) {
    OpTester test(device, conditions);
    test.Check(draw(test, dtype, rows, width, wanted));
  }
}

constexpr Wanted kBalancedRows{true, true, false, false};
constexpr Wanted kOnlyBalance{false, true, false, false};

// A block takes several narrow rows. Widths that are multiples of 8 are read in packets, but
// SwiGLU's gradients only at multiples of 256.
TEST_P(Int8Shapes, TakesRowsThatShareABlock) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const int64_t width : {1, 8, 250, 256, 264, 1280, 2056}) {
      CheckEachQuantizer(device(), dtype, 5, width, kOnlyRows, {.placement = Placement::kPadded});
    }
  }
}

TEST_P(Int8Shapes, TakesRowsThatFillABlock) {
  SKIP_ON_CPU();
  for (const int64_t width : {4096, 6144, 8200, 12288, 12289, 32768, 65536}) {
    CheckEachQuantizer(device(), kBF16, 2, width, kOnlyRows);
  }
}

// A block holds 65,536 columns of one 16-bit input, and at most half as many of anything more.
TEST_P(Int8Shapes, TakesRowsThatAreReadTwice) {
  SKIP_ON_CPU();
  for (const int64_t width : {33024, 65544, 65537, 131328}) {
    CheckEachQuantizer(device(), kBF16, 2, width, kOnlyRows);
  }
  CheckEachQuantizer(device(), kF32, 2, 32776, kOnlyRows);
}

TEST_P(Int8Shapes, BalancesRowsWithAndWithoutPackets) {
  for (const int64_t width : {256, 264, 77}) {
    CheckEachQuantizer(device(), kBF16, 9, width, kBalancedRows);
  }
}

TEST_P(Int8Shapes, TakesLargeRowsInEachDtypeAndPlacement) {
  SKIP_ON_CPU();
  for (const Dtype dtype : kFloatDtypes) {
    for (const auto placement : {Placement::kPadded, Placement::kScattered}) {
      for (const int64_t width : {4096, 24576, 32776, 65792}) {
        CheckEachQuantizer(device(), dtype, 3, width, kOnlyRows, {.placement = placement});
      }
    }
  }
  CheckEachQuantizer(device(), kBF16, 3, 65792, kBalancedRows);
}

// The scale comes from whichever run holds the largest value, however the row or column is shared.
TEST_P(Int8Shapes, FindsTheHighestValueInAnyRunOfALargeMatrix) {
  SKIP_ON_CPU();
  for (const int64_t runs : {3, 17, 48, 264}) {
    const int64_t lines = std::min<int64_t>(runs, 48);
    OpTester test = MakeTester();
    const Tensor by_row = test.Normal(kBF16, {lines, runs * kRun});
    const Tensor by_column = test.Normal(kBF16, {runs * kRun, lines});
    for (int64_t line = 0; line < lines; ++line) {
      const int64_t at = line * (runs - 1) / (lines - 1) * kRun + line;
      test.Write(Slice(Slice(by_row, 0, line, 1), 1, at, 1), {200});
      test.Write(Slice(Slice(by_column, 1, line, 1), 0, at, 1), {200});
    }
    test.Check(kInt8Quantize(QuantizeArgsFor(test, by_row, kOnlyRows)));
    test.Check(kInt8Quantize(QuantizeArgsFor(test, by_column, kOnlyColumns)));
  }
}

// 72 columns are whole tiles and a part of one, and 21 are read an element at a time.
TEST_P(Int8Shapes, TakesColumnsInABlock) {
  for (const Dtype dtype : kFloatDtypes) {
    for (const int64_t width : {72, 21}) {
      CheckEachQuantizer(device(), dtype, dtype == kF32 ? 1 : 256, width, kOnlyColumns);
    }
  }
}

// On Hopper, with one, two and three tiles for each team, some of them empty. Rows that are no
// multiple of 8 are read twice.
TEST_P(Int8Shapes, TakesColumnsInACluster) {
  SKIP_ON_CPU();
  for (const int64_t rows : {257, 264, 1304, 4096, 4200}) {
    CheckEachQuantizer(device(), kBF16, rows, rows < 4096 ? 72 : 24, kOnlyColumns);
  }
  CheckEachQuantizer(device(), kF32, 700, 21, kOnlyColumns);
}

TEST_P(Int8Shapes, TakesColumnsInTheLargestClusters) {
  SKIP_ON_CPU();
  for (const int64_t rows : {13000, 49152}) {
    OpTester test = MakeTester();
    test.Check(DrawQuantize(test, kBF16, rows, 24, kOnlyColumns));
  }
}

// The copy engine takes no rows that overlap.
TEST_P(Int8Shapes, TakesColumnsOfARepeatedRow) {
  OpTester test = MakeTester();
  auto args = kInt8SwiGluBackward.From(DrawSwiGluBackward(test, kBF16, 512, 8, kOnlyColumns));
  args.dy.strides[0] = 0;
  test.Check(kInt8SwiGluBackward(args));
}

TEST_P(Int8Shapes, TakesColumnsThatAreReadTwice) {
  SKIP_ON_CPU();
  OpTester test = MakeTester();
  test.Check(DrawQuantize(test, kBF16, 120000, 8, kOnlyColumns));
  test.Check(DrawSwiGluBackward(test, kBF16, 40000, 8, kOnlyColumns));
}

// A cluster goes on to further strips, with a third result and then a third tile parked.
TEST_P(Int8Shapes, TakesSeveralStripsInEachCluster) {
  SKIP_ON_CPU();
  OpTester test = MakeTester();
  test.Check(DrawSwiGluBackward(test, kBF16, 264, 4400, kOnlyColumns));
  test.Check(DrawQuantize(test, kBF16, 4104, 2200, kOnlyColumns));
}

// Clusters grow with the rows, until no strip stays on chip.
TEST_P(Int8Shapes, TakesALargeRangeOfColumnLengths) {
  SKIP_ON_CPU();
  for (const int64_t rows : {2048, 3000, 8192, 8200, 12500, 25000, 30000, 60000, 120000}) {
    CheckEachQuantizer(device(), kBF16, rows, rows > 30000 ? 40 : 72, kOnlyColumns,
                       {.placement = Placement::kPadded, .execution = Execution::kRepeated});
    CheckEachQuantizer(device(), rows % 3 == 0 ? kF32 : kF16, rows, rows % 16 == 0 ? 8 : 9,
                       kOnlyColumns);
  }
}

void CheckLoneOutputs(Device& device, int64_t rows, int64_t width) {
  CheckEachQuantizer(device, kBF16, rows, width, kOnlyBalance);
  for (const bool y_columns : {true, false}) {
    OpTester test(device, {});
    test.Check(DrawSwiGluBackward(test, kBF16, rows, width, {false, false, !y_columns, y_columns}));
  }
}

TEST_P(Int8Shapes, MakesEachColumnOutputAlone) {
  for (const int64_t width : {24, 21}) CheckLoneOutputs(device(), 600, width);
}

TEST_P(Int8Shapes, MakesEachColumnOutputAloneFromALargeBatch) {
  SKIP_ON_CPU();
  for (const int64_t width : {8, 5}) CheckLoneOutputs(device(), 120000, width);
}

TEST_P(Int8Shapes, ShowsANanOrInfinityInALargeRowOrColumn) {
  SKIP_ON_CPU();
  for (const Shape& shape : {Shape{2, 65792}, {4200, 8}, {120000, 8}}) {
    OpTester test = MakeTester();
    const Wanted wanted = shape[0] == 2 ? kOnlyRows : kOnlyColumns;
    CheckSpecialValuesAreShown(test, DrawQuantize(test, kBF16, shape[0], shape[1], wanted));
  }
}

// More blocks than a GPU runs at once, in both kernels.
TEST_P(Int8Shapes, TakesALargeMatrixAlikeEveryTime) {
  SKIP_ON_CPU();
  CheckEachQuantizer(device(), kBF16, 4000, 1280, {}, {.execution = Execution::kRepeated});
}

TEST_P(Int8Shapes, ReachesTheLastRowsOfALargeTensor) {
  SKIP_WITHOUT_HUGE_TENSORS();
  CheckEachQuantizer(device(), kBF16, kTailRows, 7168, kOnlyRows, {.batch_rows = 299600});
}

}  // namespace
}  // namespace stepfuse::test
