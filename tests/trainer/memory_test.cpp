#include <cmath>
#include <random>

#include "helpers.h"
#include "planner/packing.h"
#include "planner/planned_arena.h"
#include "planner/recording_arena.h"

namespace trainer {
namespace {

TEST(Packing, BuffersThatAreAliveTogetherNeverOverlap) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<Lifetime> lifetimes(60);
    for (Lifetime& lifetime : lifetimes) {
      lifetime.bytes = 1 + random() % 50;
      lifetime.begin = static_cast<int64_t>(random() % 40);
      lifetime.end = lifetime.begin + 1 + static_cast<int64_t>(random() % 20);
    }
    const Packing packing = pack(lifetimes);

    for (int64_t time = 0; time < 60; ++time) {
      std::vector<int> owners(packing.bytes);
      for (size_t i = 0; i < lifetimes.size(); ++i) {
        if (time < lifetimes[i].begin || time >= lifetimes[i].end) continue;
        for (size_t byte = 0; byte < lifetimes[i].bytes; ++byte) {
          ASSERT_EQ(++owners.at(packing.offsets[i] + byte), 1) << "trial " << trial;
        }
      }
    }
  }
}

TEST(Packing, GradientsTakeThePlaceOfActivations) {
  constexpr int64_t kLayers = 10;
  std::vector<Lifetime> lifetimes;
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    const int64_t backward_time = 2 * kLayers - layer;
    lifetimes.push_back({.bytes = 90, .begin = layer, .end = backward_time + 1});
    lifetimes.push_back({.bytes = 100, .begin = backward_time, .end = 3 * kLayers});
  }
  EXPECT_EQ(pack(lifetimes).bytes, kLayers * 100 + 90);
}

class ArenaTest : public testing::Test {
 protected:
  static constexpr int64_t kFloats = kAlignment / sizeof(float);

  // Records `body`, then runs it on real memory.
  void record_and_run(const std::function<void(Arena&)>& body) {
    recorder_.run_pass("pass", [&] { body(recorder_); });
    run(body);
  }

  void run(const std::function<void(Arena&)>& body) {
    PlannedArena arena(recorder_.plan(), *device_, stream_.get());
    arena.run_pass("pass", [&] { body(arena); });
  }

  std::unique_ptr<Device> device_ = open_cpu();
  std::unique_ptr<Stream> stream_ = device_->make_stream();
  RecordingArena recorder_;
};

TEST_F(ArenaTest, ReleasedMemoryIsPoisonedAndReused) {
  float second_value = 0;
  record_and_run([&](Arena& arena) {
    Buffer first = arena.allocate(kF32, {kFloats});
    if (first.data != nullptr) *static_cast<float*>(first.data) = 1;
    first.release();
    const Buffer second = arena.allocate(kF32, {kFloats});
    if (second.data != nullptr) second_value = *static_cast<float*>(second.data);
  });
  EXPECT_EQ(recorder_.plan().total_bytes(), kAlignment);
  EXPECT_TRUE(std::isnan(second_value));
}

TEST_F(ArenaTest, AMovedBufferLivesAsLongAsItsNewOwner) {
  record_and_run([](Arena& arena) {
    Buffer held;
    {
      Buffer first = arena.allocate(kF32, {kFloats});
      held = std::move(first);
    }
    const Buffer second = arena.allocate(kF32, {kFloats});
  });
  EXPECT_EQ(recorder_.plan().total_bytes(), 2 * kAlignment);
}

TEST_F(ArenaTest, StrayingFromThePlanIsCaught) {
  record_and_run([](Arena& arena) {
    arena.allocate(kF32, {kFloats});
    arena.allocate(kF32, {kFloats});
  });
  const auto larger = [](Arena& arena) { arena.allocate(kF32, {kFloats + 1}); };
  const auto fewer = [](Arena& arena) { arena.allocate(kF32, {kFloats}); };
  const auto held_longer = [](Arena& arena) {
    const Buffer first = arena.allocate(kF32, {kFloats});
    arena.allocate(kF32, {kFloats});
  };
  EXPECT_THROW(run(larger), std::logic_error);
  EXPECT_THROW(run(fewer), std::logic_error);
  EXPECT_THROW(run(held_longer), std::logic_error);
}

TEST_F(ArenaTest, ABufferMustNotOutliveItsPass) {
  Buffer escaped;
  EXPECT_THROW(recorder_.run_pass("pass", [&] { escaped = recorder_.allocate(kF32, {1}); }),
               std::logic_error);
}

TEST(ByteSizes, AreReadWithTheirUnits) {
  EXPECT_EQ(parse_byte_size("1.5GiB"), size_t{3} << 29U);
  EXPECT_EQ(parse_byte_size("80 GB"), 80'000'000'000);
  for (const char* text : {"80", "GiB", "-1GiB", "nanGiB", "1e30GB", "8 cups"}) {
    EXPECT_THAT([&] { parse_byte_size(text); }, fails_with("is not a size")) << text;
  }
}

}  // namespace
}  // namespace trainer
