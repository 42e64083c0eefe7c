#include "distributed/team.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <stdexcept>

#include "common/error.h"
#include "distributed/assignment.h"
#include "distributed/control.h"
#include "distributed/variables.h"
#include "distributed/variables_for_nccl.h"
#include "distributed/world.h"

namespace trainer {
namespace {

constexpr unsigned kSecondsToExitAfterAFault = 10;
constexpr size_t kAddressBytes = 320;

// One rank waits for nobody, so it has no deadline.
class LoneRank final : public Team {
 public:
  [[nodiscard]] const Placement& placement() const override { return placement_; }
  void begin(const std::string& /*activity*/) override {}
  void report_fault(const std::string& cause) override { exit_rank(0, cause); }
  std::vector<std::string> exchange(const std::string& value) override { return {value}; }
  World& world() override { throw std::logic_error("one rank has no world"); }
  void finish() override {}

 private:
  Placement placement_;
};

// For CPU ranks whose launcher, such as torchrun, MPI cannot join. All bytes pass through rank 0.
class RelayedWorld final : public World {
 public:
  explicit RelayedWorld(Team& team) : team_(team) {}

  void all_gather(const char* part, char* received, size_t part_bytes) override {
    for (const std::string& value : team_.exchange({part, part_bytes})) {
      received += value.copy(received, part_bytes);
    }
  }
  void all_to_all(const char* parts, char* received, size_t part_bytes) override {
    const Placement& placement = team_.placement();
    for (const std::string& value : team_.exchange({parts, placement.ranks * part_bytes})) {
      received += value.copy(received, part_bytes, placement.rank * part_bytes);
    }
  }
  void finish() override {}

 private:
  Team& team_;
};

class ConnectedTeam final : public Team {
 public:
  ConnectedTeam(const TeamOptions& options, const Assignment& assignment)
      : placement_(assignment.placement),
        watchdog_(placement_.rank, Seconds(options.timeout_seconds), "start-up") {
    const std::optional<Address> address = read_rendezvous(options);
    // Meeting first, where there is an address, can name a missing rank. MPI_Init cannot.
    if (address) meet(*address, assignment);
    if (assignment.may_have_mpi && (!options.on_gpu || !address)) {
      begin("starting MPI");
      world_ = join_mpi_world(placement_);
    }
    if (!address) meet_through_mpi(assignment);
    if (!world_) world_ = std::make_unique<RelayedWorld>(*this);
    find_local_ranks(assignment);
  }

  // The watchdog goes with the team, but libraries' exit handlers may still wait for other ranks.
  ~ConnectedTeam() override {
    if (!finished_) alarm(kSecondsToExitAfterAFault);
  }

  [[nodiscard]] const Placement& placement() const override { return placement_; }
  void begin(const std::string& activity) override { watchdog_.begin(activity); }
  void report_fault(const std::string& cause) override { control_->report_fault(cause); }
  std::vector<std::string> exchange(const std::string& value) override {
    return control_->exchange(value);
  }
  World& world() override { return *world_; }
  void finish() override {
    begin("shutting down");
    control_->finish();
    world_->finish();
    finished_ = true;
  }

 private:
  void meet(const Address& address, const Assignment& assignment) {
    std::vector<Descriptor> listeners;
    if (placement_.rank == 0) {
      if (const std::optional<int> inherited = integer_variable(kListenerVariable, 0, INT_MAX)) {
        listeners.emplace_back(*inherited);
      } else {
        listeners = listen_at(address, !assignment.on_one_machine());
      }
    }
    connect(listeners, address, assignment.job);
  }

  // Rank 0 takes any free port, and MPI tells the others which.
  void meet_through_mpi(const Assignment& assignment) {
    if (!world_) {
      if (assignment.may_have_mpi) require_mpi("meeting with no --rendezvous HOST:PORT");
      fail("{} ranks need --rendezvous HOST:PORT, or MASTER_ADDR and MASTER_PORT, to meet",
           placement_.ranks);
    }
    Address address{assignment.on_one_machine() ? "127.0.0.1" : host_name()};
    std::vector<Descriptor> listeners;
    if (placement_.rank == 0) {
      listeners = listen_at(address, !assignment.on_one_machine());
      address.port = port_of(listeners.front());
    }
    std::string own = address.text();
    own.resize(kAddressBytes);
    std::string all(placement_.ranks * kAddressBytes, '\0');
    world_->all_gather(own.data(), all.data(), kAddressBytes);
    begin("start-up");
    connect(listeners, parse_address(all.substr(0, all.find('\0'))).value(), assignment.job);
  }

  void connect(const std::vector<Descriptor>& listeners, const Address& address, const JobId& job) {
    std::vector<Peer> peers;
    if (placement_.rank == 0) {
      peers = admit_ranks(listeners, placement_.ranks, job, watchdog_);
    } else {
      peers.push_back(join_rank_zero(address, placement_, job, watchdog_));
    }
    begin("start-up");
    control_.emplace(placement_, std::move(peers), watchdog_);
  }

  void find_local_ranks(const Assignment& assignment) {
    begin("start-up");
    const std::vector<std::string> hosts = exchange(host_name());
    if (assignment.knows_local_ranks) return;
    const auto own = hosts.begin() + placement_.rank;
    placement_.local_rank = static_cast<int>(std::count(hosts.begin(), own, *own));
    placement_.local_ranks = static_cast<int>(std::count(hosts.begin(), hosts.end(), *own));
  }

  Placement placement_;
  Watchdog watchdog_;
  std::optional<Control> control_;
  std::unique_ptr<World> world_;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<Team> join_team(const TeamOptions& options) {
  const std::optional<Assignment> assignment = read_assignment(options);
  if (!assignment) return std::make_unique<LoneRank>();
  if (options.on_gpu) set_nccl_variables(options, *assignment);
  auto team = std::make_unique<ConnectedTeam>(options, *assignment);
  if (!variable("OMP_NUM_THREADS")) {
    omp_set_num_threads(threads_per_rank(team->placement().local_ranks));
  }
  return team;
}

}  // namespace trainer
