// Three ranks as threads of one process, which any of them ends if it sees a fault.
#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>

#include "distributed/rendezvous.h"
#include "helpers.h"

namespace trainer {
namespace {

constexpr int kRanks = 3;
constexpr Seconds kTimeout{1};
constexpr Seconds kChunk{0.02};

using Script = std::function<void(Team&)>;

[[noreturn]] void run_job(const std::array<Script, kRanks>& scripts, Seconds timeout = kTimeout) {
  const Listener listener = listen_on_loopback();
  TeamOptions options;
  options.rendezvous = listener.address.text();
  options.timeout_seconds = timeout.count();
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank] {
      const std::unique_ptr<Team> team =
          join_team(options, {.placement = {rank, kRanks}, .listener = listener.descriptor});
      team->begin("saving");
      scripts[rank](*team);
      team->finish();
    });
  }
  threads.clear();
  std::_Exit(0);
}

void save_for(Team& team, Seconds duration) {
  for (int chunk = 0; chunk < duration / kChunk; ++chunk) {
    std::this_thread::sleep_for(kChunk);
    team.begin("saving");
  }
}

void waits(Team& team) { team.exchange(""); }

void saves_slowly(Team& team) {
  save_for(team, 2.5 * kTimeout);
  team.exchange("");
}

// Ends the job with a status of its own if nothing else has.
void saves_without_end(Team& team) {
  save_for(team, 30 * kTimeout);
  std::_Exit(2);
}

void stalls(Team& /*team*/) { std::this_thread::sleep_for(30 * kTimeout); }

// A health check that blocks stops the rank's heartbeat, as a paused process's stops.
void falls_silent(Team& team) {
  team.set_health_check([&] {
    stalls(team);
    return std::nullopt;
  });
  saves_without_end(team);
}

class ControlDeathTest : public testing::Test {
  // The other tests leave OpenMP's threads behind.
  void SetUp() override { testing::GTEST_FLAG(death_test_style) = "threadsafe"; }
};

using testing::ExitedWithCode;

TEST_F(ControlDeathTest, ValuesLargerThanASocketsBufferArriveWhole) {
  const Script sends_parts = [](Team& team) {
    const auto part = [](int from, int to) { return std::string(4 << 20, 'a' + 3 * from + to); };
    const int own = team.placement().rank;
    const std::vector<std::string> expected{part(0, own), part(1, own), part(2, own)};
    if (team.all_to_all(part(own, 0) + part(own, 1) + part(own, 2)) != expected) std::_Exit(2);
  };
  EXPECT_EXIT(run_job({sends_parts, sends_parts, sends_parts}, 60 * kTimeout), ExitedWithCode(0),
              "");
}

TEST_F(ControlDeathTest, RanksWaitForOneThatMakesProgress) {
  EXPECT_EXIT(run_job({saves_slowly, waits, waits}), ExitedWithCode(0), "");
  EXPECT_EXIT(run_job({waits, waits, saves_slowly}), ExitedWithCode(0), "");
}

TEST_F(ControlDeathTest, SoDoRanksInTheFirstCollective) {
  std::atomic<bool> arrived = false;
  const Script in_a_collective = [&](Team& team) {
    team.begin("step 1");
    arrived.wait(false);
  };
  const Script late = [&](Team& team) {
    save_for(team, 2.5 * kTimeout);
    arrived = true;
    arrived.notify_all();
  };
  EXPECT_EXIT(run_job({in_a_collective, late, in_a_collective}), ExitedWithCode(0), "");
}

TEST_F(ControlDeathTest, ARankThatStopsMakingProgressIsNamed) {
  const Script ahead = [](Team& team) {
    team.begin("step 1");
    team.exchange("");
  };
  const Script gets_stuck = [](Team& team) {
    save_for(team, 1.5 * kTimeout);
    stalls(team);
  };
  EXPECT_EXIT(run_job({ahead, ahead, gets_stuck}), ExitedWithCode(1),
              "timed out after 1 s .*: rank . is at \"");
}

TEST_F(ControlDeathTest, OneRanksProgressHidesNoOthersStall) {
  EXPECT_EXIT(run_job({waits, saves_without_end, stalls}), ExitedWithCode(1),
              "saving: timed out after 1 s");
  EXPECT_EXIT(run_job({waits, saves_without_end, falls_silent}), ExitedWithCode(1),
              "saving: timed out after 1 s .*: no answer from rank 2");
}

TEST_F(ControlDeathTest, AFailedHealthCheckEndsTheJobWithItsCause) {
  const Script meets_a_fault = [](Team& team) {
    int polls = 0;
    team.set_health_check([&]() -> std::optional<std::string> {
      if (++polls < 3) return std::nullopt;
      return "the link is down";
    });
    saves_without_end(team);
  };
  EXPECT_EXIT(run_job({waits, meets_a_fault, waits}), ExitedWithCode(1),
              "rank 1: saving: the link is down");
}

TEST_F(ControlDeathTest, AFaultAfterTheEndIsIgnored) {
  const Script ends = [](Team& team) {
    team.finish();
    team.set_health_check([] { return "a rank has closed its links"; });
    std::this_thread::sleep_for(1.5 * kTimeout);
  };
  EXPECT_EXIT(run_job({ends, ends, ends}), ExitedWithCode(0), "");
}

}  // namespace
}  // namespace trainer
