// What a rank decides from its surroundings, for clusters that the tests do not have.
#include <cstdlib>
#include <map>

#include "distributed/gpu_choice.h"
#include "distributed/rendezvous.h"
#include "helpers.h"

namespace trainer {
namespace {

using Variables = std::map<std::string, std::string>;

// The whole environment, for its lifetime.
class Environment : Immovable {
 public:
  explicit Environment(const Variables& variables) {
    for (char** entry = environ; *entry != nullptr; ++entry) saved_.emplace_back(*entry);
    clearenv();
    for (const auto& [name, value] : variables) set_variable(name.c_str(), value);
  }
  ~Environment() {
    clearenv();
    for (const std::string& entry : saved_) {
      const size_t equals = entry.find('=');
      set_variable(entry.substr(0, equals).c_str(), entry.substr(equals + 1));
    }
  }

 private:
  std::vector<std::string> saved_;
};

TEST(Listening, IsWidenedOnlyForANameThatHidesTheMachinesAddress) {
  EXPECT_TRUE(needs_every_interface("node0", {"127.0.1.1"}, true));
  EXPECT_TRUE(needs_every_interface("node0", {"127.0.1.1", "::1"}, true));
  EXPECT_FALSE(needs_every_interface("node0", {"127.0.1.1"}, false));
  EXPECT_FALSE(needs_every_interface("node0", {"10.0.0.5"}, true));
  EXPECT_FALSE(needs_every_interface("node0", {"10.0.0.5", "127.0.1.1"}, true));
  EXPECT_FALSE(needs_every_interface("10.0.0.5", {"10.0.0.5"}, true));
  EXPECT_FALSE(needs_every_interface("127.0.0.2", {"127.0.0.2"}, true));
  EXPECT_FALSE(needs_every_interface("localhost", {"127.0.0.1", "::1"}, true));
  EXPECT_FALSE(needs_every_interface("ip6-localhost", {"::1"}, true));
}

Assignment assignment_of(int local_ranks) {
  return {.placement = {.ranks = 8, .local_ranks = local_ranks}, .knows_local_ranks = true};
}

TEST(NcclSettings, DeterministicKeepsSumsOutOfSwitches) {
  const Environment environment(Variables{{"NCCL_NVLS_ENABLE", "1"}});
  TeamOptions options;
  set_nccl_variables(options, assignment_of(8));
  EXPECT_EQ(variable("NCCL_NVLS_ENABLE"), "1");
  options.deterministic = true;
  set_nccl_variables(options, assignment_of(8));
  EXPECT_EQ(variable("NCCL_NVLS_ENABLE"), "0");
  EXPECT_EQ(variable("NCCL_COLLNET_ENABLE"), "0");
}

TEST(NcclSettings, OneMachineListensOnLoopback) {
  const auto interface = [](const Variables& variables, int local_ranks) {
    const Environment environment(variables);
    set_nccl_variables({}, assignment_of(local_ranks));
    return variable("NCCL_SOCKET_IFNAME");
  };
  EXPECT_EQ(interface({}, 8), "lo");
  EXPECT_EQ(interface({}, 4), std::nullopt);
  EXPECT_EQ(interface({{"NCCL_SOCKET_IFNAME", "ib0"}}, 8), "ib0");
}

TEST(NcclSettings, AStepOnOneNodeIsOneMachine) {
  for (const std::string nodes : {"1", "2"}) {
    const Environment environment(
        {{"SLURM_PROCID", "3"}, {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_STEP_NUM_NODES", nodes}});
    EXPECT_EQ(read_assignment({}).value().on_one_machine(), nodes == "1");
  }
}

int gpu_of_local_rank(int local_rank, const GpuView& view, const Variables& variables) {
  const Environment environment(variables);
  return choose_gpu({}, {local_rank, 8, local_rank, 4}, view);
}

TEST(GpuChoice, SlurmsFenceIsRefusedWithTheFlagsToUse) {
  Variables variables{{"SLURM_JOB_ID", "7"}, {"CUDA_VISIBLE_DEVICES", "0"}};
  for (const int rank : {0, 3}) {
    EXPECT_THAT([&] { gpu_of_local_rank(rank, {.visible = 1, .allowed = 1}, variables); },
                fails_with("use --gpus-per-node 4 in place of --gpus-per-task"));
  }
  // As with --gres-flags=allow-task-sharing.
  EXPECT_EQ(gpu_of_local_rank(3, {.visible = 1, .allowed = 4}, variables), 0);
  variables["NCCL_P2P_DISABLE"] = "1";
  EXPECT_EQ(gpu_of_local_rank(3, {.visible = 1, .allowed = 1}, variables), 0);
}

TEST(GpuChoice, FollowsTheLocalRank) {
  EXPECT_EQ(gpu_of_local_rank(3, {.visible = 4, .allowed = 4}, {{"SLURM_JOB_ID", "7"}}), 3);
  EXPECT_EQ(gpu_of_local_rank(3, {.visible = 4, .allowed = 0}, {{"SLURM_JOB_ID", "7"}}), 3);
  EXPECT_THAT([] { gpu_of_local_rank(3, {.visible = 2, .allowed = 2}, {}); },
              fails_with("no GPU of its own"));
}

}  // namespace
}  // namespace trainer
