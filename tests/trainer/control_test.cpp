// Three ranks as threads of one process, which any of them ends if it sees a fault.
#include "distributed/control.h"

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>

#include "distributed/fault_poller.h"
#include "helpers.h"

namespace trainer {
namespace {

constexpr int kRanks = 3;
constexpr Seconds kTimeout{1};
constexpr Seconds kChunk{0.02};

class Rank final : public Team {
 public:
  Rank(int rank, std::vector<Peer> peers)
      : placement_{.rank = rank, .ranks = kRanks},
        watchdog_(rank, kTimeout, "saving"),
        control_(placement_, std::move(peers), watchdog_) {}

  [[nodiscard]] const Placement& placement() const override { return placement_; }
  void begin(const std::string& activity) override { watchdog_.begin(activity); }
  void report_fault(const std::string& cause) override { control_.report_fault(cause); }
  std::vector<std::string> exchange(const std::string& value) override {
    return control_.exchange(value);
  }
  World& world() override { throw std::logic_error("no world"); }
  void finish() override { control_.finish(); }

 private:
  Placement placement_;
  Watchdog watchdog_;
  Control control_;
};

using Script = std::function<void(Team&)>;

// A rank with no script is paused: connected, but silent.
[[noreturn]] void run_job(const std::array<Script, kRanks>& scripts) {
  std::array<std::vector<Peer>, kRanks> peers;
  for (int rank = 1; rank < kRanks; ++rank) {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data());
    peers[0].push_back({rank, Connection(Descriptor(ends[0]))});
    peers[rank].push_back({0, Connection(Descriptor(ends[1]))});
  }
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < kRanks; ++rank) {
    if (!scripts[rank]) continue;
    threads.emplace_back([&, rank] {
      Rank team(rank, std::move(peers[rank]));
      scripts[rank](team);
      team.finish();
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

class ControlDeathTest : public testing::Test {
  // The other tests leave OpenMP's threads behind.
  void SetUp() override { testing::GTEST_FLAG(death_test_style) = "threadsafe"; }
};

using testing::ExitedWithCode;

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
  EXPECT_EXIT(run_job({waits, saves_without_end, nullptr}), ExitedWithCode(1),
              "saving: timed out after 1 s .*: no answer from rank 2");
}

TEST_F(ControlDeathTest, APolledFaultEndsTheJobWithItsCause) {
  const Script meets_a_fault = [](Team& team) {
    int polls = 0;
    const FaultPoller poller(team, [&]() -> std::optional<std::string> {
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
    team.report_fault("a rank has closed its links");
  };
  EXPECT_EXIT(run_job({ends, ends, ends}), ExitedWithCode(0), "");
}

}  // namespace
}  // namespace trainer
