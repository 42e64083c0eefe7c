#include "distributed/team.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <asio/ip/host_name.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <asio/use_future.hpp>
#include <deque>
#include <future>
#include <set>
#include <thread>

#include "common/error.h"
#include "distributed/connection.h"
#include "distributed/rendezvous.h"

namespace trainer {
namespace {

constexpr Seconds kLongestHeartbeatInterval{0.25};
constexpr int kMissedHeartbeatsOfASilentRank = 4;
// A rank that dies fails its peers' health checks too. The delay lets that rank be named instead.
constexpr Seconds kHealthCheckDelay{1};
constexpr unsigned kSecondsToExitAfterAFault = 10;

using Values = std::vector<std::string>;

// One rank waits for nobody, so it has no deadline.
class SingleRank final : public Team {
 public:
  [[nodiscard]] const Placement& placement() const override { return placement_; }
  void begin(const std::string& /*activity*/) override {}
  Values exchange(const std::string& value) override { return {value}; }
  Values all_to_all(const std::string& parts) override { return {parts}; }
  void set_health_check(HealthCheck /*check*/) override {}
  void finish() override {}

 private:
  Placement placement_;
};

// Every rank is connected to rank 0, which relays values, finds the cause of a fault and tells the
// rest. The event loop has a thread of its own, so a lost rank ends this process at once, even
// while it waits inside NCCL. The private functions below submit() run on that thread.
class ProcessGroup final : public Team {
 public:
  ProcessGroup(const TeamOptions& options, const Assignment& assignment)
      : placement_(assignment.placement),
        watchdog_(placement_.rank, Seconds(options.timeout_seconds), "start-up"),
        heartbeat_interval_(std::min(kLongestHeartbeatInterval, watchdog_.timeout() / 10)) {
    for (const auto& [rank, connection] : rendezvous(loop_, options, assignment, watchdog_)) {
      Peer& peer = peers_.emplace_back(Peer{rank, connection});
      connection->longest_text = Connection::kLongestText;
      connection->on_message = [this, &peer](Message message) { handle(peer, std::move(message)); };
      connection->on_close = [this, &peer] { handle_close(peer); };
    }
    watchdog_.begin("start-up");
    asio::post(loop_, [this] { heartbeat(); });
    thread_ = std::jthread([this] { loop_.run(); });

    const Values hosts = exchange(asio::ip::host_name());
    if (assignment.knows_local_ranks) return;
    const auto own = hosts.begin() + placement_.rank;
    placement_.local_rank = static_cast<int>(std::count(hosts.begin(), own, *own));
    placement_.local_ranks = static_cast<int>(std::count(hosts.begin(), hosts.end(), *own));
  }

  ~ProcessGroup() override {
    loop_.stop();
    thread_.join();
    // The watchdog ends with the group, but libraries' exit handlers may wait for other ranks.
    if (!finished_) alarm(kSecondsToExitAfterAFault);
  }

  [[nodiscard]] const Placement& placement() const override { return placement_; }
  void begin(const std::string& activity) override { watchdog_.begin(activity); }
  Values exchange(const std::string& value) override { return submit(value, false); }
  Values all_to_all(const std::string& parts) override { return submit(parts, true); }

  void set_health_check(HealthCheck check) override {
    const auto replace = [&] {
      health_check_ = std::move(check);
      fault_.reset();
    };
    asio::post(loop_, asio::use_future(replace)).get();
  }

  void finish() override {
    begin("shutting down");
    exchange("");
    asio::post(loop_, [this] { finished_ = true; });
    // No rank may leave until every rank knows that the job is finished.
    exchange("");
  }

 private:
  struct Peer {
    int rank;
    std::shared_ptr<Connection> connection;
    std::deque<std::string> values{};
    std::string activity{};
    Moment last_heard = now();
  };

  struct Exchange {
    std::string own_value;
    bool in_parts;
    std::promise<Values> result{};
  };

  Values submit(const std::string& value, bool in_parts) {
    if (value.size() > Connection::kLongestText) {
      fail("a message of {} is too long to pass between ranks", byte_size_text(value.size()));
    }
    Exchange request{value, in_parts};
    std::future<Values> result = request.result.get_future();
    asio::post(loop_, [this, request = std::move(request)]() mutable {
      exchange_ = std::move(request);
      if (placement_.rank != 0) send_to_peers(MessageKind::kValue, exchange_->own_value);
      complete_exchange();
    });
    return result.get();
  }

  // Rank 0 needs one value from each peer. The others need all but their own from rank 0.
  void complete_exchange() {
    const bool is_root = placement_.rank == 0;
    const size_t expected = is_root ? 1 : placement_.ranks - 1;
    const auto is_awaited = [&](const Peer& peer) {
      return peer.values.size() < expected && peer.connection->open();
    };
    if (!exchange_ || std::any_of(peers_.begin(), peers_.end(), is_awaited)) return;

    Values values(placement_.ranks);
    values[placement_.rank] = std::move(exchange_->own_value);
    for (int rank = 0; rank < placement_.ranks; ++rank) {
      if (rank == placement_.rank) continue;
      std::deque<std::string>& received = peers_[is_root ? rank - 1 : 0].values;
      if (received.empty()) continue;  // The peer has left a finished job.
      values[rank] = std::move(received.front());
      received.pop_front();
    }
    if (is_root) relay(values);
    for (int rank = 0; exchange_->in_parts && rank < placement_.ranks; ++rank) {
      // What rank 0 has relayed is already cut to size.
      if (is_root || rank == placement_.rank)
        values[rank] = part_for(placement_.rank, values[rank]);
    }
    exchange_->result.set_value(std::move(values));
    exchange_.reset();
  }

  void relay(const Values& values) {
    for (const Peer& peer : peers_) {
      for (int rank = 0; rank < placement_.ranks; ++rank) {
        if (rank == peer.rank) continue;
        peer.connection->send(MessageKind::kValue, part_for(peer.rank, values[rank]));
      }
    }
  }

  [[nodiscard]] std::string_view part_for(int rank, std::string_view value) const {
    const size_t bytes = value.size() / placement_.ranks;
    return exchange_->in_parts ? value.substr(rank * bytes, bytes) : value;
  }

  void send_to_peers(MessageKind kind, const std::string& text) {
    for (const Peer& peer : peers_) peer.connection->send(kind, text);
  }

  void handle(Peer& peer, Message message) {
    peer.last_heard = now();
    switch (message.kind) {
      case MessageKind::kValue:
        peer.values.push_back(std::move(message.text));
        return complete_exchange();
      case MessageKind::kHeartbeat:
        peer.activity = message.text;
        return;
      case MessageKind::kProgress:
        if (placement_.rank != 0) return renew_if_waiting_on(message.text);
        progress_.insert(message.text);
        return;
      case MessageKind::kOverdue:
        abort_job(message.text + diagnosis(peer.activity));
      case MessageKind::kAbort:
        exit_rank(placement_.rank, message.text);
      default:
        return;
    }
  }

  void handle_close(const Peer& peer) {
    if (finished_) return complete_exchange();
    abort_job(formatted("{}: rank {} has exited or lost its connection", watchdog_.activity(),
                        peer.rank));
  }

  void heartbeat() {
    if (finished_) return;
    check_health();
    if (placement_.rank == 0) {
      coordinate();
    } else {
      report_to_rank_zero();
    }
    timer_.expires_after(std::chrono::ceil<std::chrono::milliseconds>(heartbeat_interval_));
    timer_.async_wait([this](std::error_code /*cancelled*/) { heartbeat(); });
  }

  void check_health() {
    if (health_check_ && !fault_) {
      fault_ = health_check_();
      fault_found_ = now();
    }
    if (fault_ && now() - fault_found_ >= kHealthCheckDelay) {
      abort_job(formatted("{}: {}", watchdog_.activity(), *fault_));
    }
  }

  void report_to_rank_zero() {
    send_to_peers(MessageKind::kHeartbeat, watchdog_.activity());
    if (const auto own = watchdog_.take_progress()) send_to_peers(MessageKind::kProgress, *own);
    if (!reported_overdue_ && watchdog_.overdue()) {
      send_to_peers(MessageKind::kOverdue, watchdog_.timeout_text());
      reported_overdue_ = now();
    }
    if (reported_overdue_ && now() - *reported_overdue_ > Watchdog::kGrace / 2) {
      abort_job(watchdog_.timeout_text() + ": no answer from rank 0");
    }
  }

  void coordinate() {
    if (const auto own = watchdog_.take_progress()) progress_.insert(*own);
    // One rank's progress must not hide that another has stopped.
    if (silent_ranks().empty()) {
      for (const std::string& activity : std::exchange(progress_, {})) {
        renew_if_waiting_on(activity);
        send_to_peers(MessageKind::kProgress, activity);
      }
    }
    if (watchdog_.overdue()) abort_job(watchdog_.timeout_text() + diagnosis(watchdog_.activity()));
  }

  // A rank that is still at its own share of the same activity must make its own progress.
  void renew_if_waiting_on(const std::string& activity) {
    if (exchange_ || activity != watchdog_.activity()) watchdog_.renew();
  }

  [[nodiscard]] std::vector<int> silent_ranks() const {
    const Moment cutoff = now() - kMissedHeartbeatsOfASilentRank * heartbeat_interval_;
    std::vector<int> silent;
    for (const Peer& peer : peers_) {
      if (peer.last_heard < cutoff) silent.push_back(peer.rank);
    }
    return silent;
  }

  // A paused or cut-off rank is silent. A stuck one has a heartbeat, but may be at another
  // activity.
  [[nodiscard]] std::string diagnosis(const std::string& overdue_activity) const {
    const std::vector<int> silent = silent_ranks();
    if (!silent.empty()) return ": no answer from " + ranks_text(silent);
    Values activities{watchdog_.activity()};
    for (const Peer& peer : peers_) activities.push_back(peer.activity);
    for (size_t rank = 0; rank < activities.size(); ++rank) {
      if (activities[rank] == overdue_activity) continue;
      return formatted(": rank {} is at \"{}\"", rank, activities[rank]);
    }
    return ": every rank is alive and has got this far";
  }

  [[noreturn]] void abort_job(const std::string& reason) {
    if (placement_.rank == 0) send_to_peers(MessageKind::kAbort, reason);
    exit_rank(placement_.rank, reason);
  }

  Placement placement_;
  Watchdog watchdog_;
  Seconds heartbeat_interval_;
  EventLoop loop_;
  asio::steady_timer timer_{loop_};
  std::deque<Peer> peers_;            // in order of rank; only rank 0 has more than one
  std::optional<Exchange> exchange_;  // the one that this rank is waiting for
  std::set<std::string> progress_;    // activities that rank 0 has yet to pass on
  std::optional<Moment> reported_overdue_;
  HealthCheck health_check_;
  std::optional<std::string> fault_;
  Moment fault_found_;
  bool finished_ = false;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Team> join_team(const TeamOptions& options, const Assignment& assignment) {
  return std::make_unique<ProcessGroup>(options, assignment);
}

std::unique_ptr<Team> join_team(const TeamOptions& options) {
  const std::optional<Assignment> assignment = read_assignment(options);
  if (!assignment) return std::make_unique<SingleRank>();
  if (options.on_gpu) set_nccl_variables(options, *assignment);
  std::unique_ptr<Team> team = join_team(options, *assignment);
  if (!variable("OMP_NUM_THREADS")) {
    omp_set_num_threads(threads_per_rank(team->placement().local_ranks));
  }
  return team;
}

}  // namespace trainer
