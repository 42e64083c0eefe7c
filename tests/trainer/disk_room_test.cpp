#include "checkpoint/disk_room.h"

#include "helpers.h"

namespace trainer {
namespace {

constexpr size_t kModel = 1;
constexpr size_t kCheckpoint = 10;

size_t growth(int64_t saves, int64_t kept, size_t stored = 0, bool replaces_all = false) {
  return WritePlan{kModel, kCheckpoint, 1, saves, kept, stored, replaces_all}.peak_growth(kModel);
}

TEST(WritePlan, NeedsRoomForOneMoreCheckpointThanItKeeps) {
  EXPECT_EQ(growth(0, 1), kModel);
  EXPECT_EQ(growth(1, 2), kCheckpoint + kModel);
  EXPECT_EQ(growth(2, 2), 2 * kCheckpoint + kModel);
  EXPECT_EQ(growth(99, 2), 3 * kCheckpoint);
}

TEST(WritePlan, CountsOnTheRoomOfCheckpointsOnlyOnceTheyAreReplaced) {
  EXPECT_EQ(growth(99, 2, 2 * kCheckpoint), kCheckpoint);
  EXPECT_EQ(growth(99, 2, kCheckpoint), 2 * kCheckpoint);
  EXPECT_EQ(growth(99, 2, 50 * kCheckpoint, /*replaces_all=*/true), kCheckpoint);
  EXPECT_EQ(growth(99, 2, 5, /*replaces_all=*/true), 3 * kCheckpoint - 5);
}

TEST(WritePlan, IsRefusedIfAnExportAloneHasNoRoom) {
  const Path folder = Path(testing::TempDir()) / "not/yet/there";
  const auto check = [&](const WritePlan& plan) { check_disk_room(plan, folder, folder, folder); };
  constexpr size_t kHuge = size_t{1} << 62U;
  check({.model_bytes = 1, .adapter_bytes = 1});
  EXPECT_THAT([&] { check({.model_bytes = kHuge}); }, fails_with("no room on the disk for"));
  EXPECT_THAT([&] { check({.adapter_bytes = kHuge}); }, fails_with("The adapter takes"));
}

}  // namespace
}  // namespace trainer
