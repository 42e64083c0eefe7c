#include "distributed/rendezvous.h"

#include <algorithm>
#include <deque>
#include <sstream>
#include <thread>

#include "common/error.h"
#include "distributed/stop_signal.h"

namespace trainer {
namespace {

constexpr const char* kProtocol = "stepfuse-ranks-2";
constexpr size_t kLongestGreeting = 256;
// Beyond one for each rank. Past that, the connection that has been silent longest is dropped.
constexpr size_t kMostStrangers = 64;
constexpr Seconds kRetryInterval{0.05};
constexpr Seconds kConnectPatience{1.5};
// A job that is asked to stop still meets if it can do so promptly, and then stops in good order.
constexpr Seconds kPatienceOnceStopped{2};

// Decides when to give up.
class Patience {
 public:
  explicit Patience(const Watchdog& watchdog) : watchdog_(watchdog) {}

  void check(const std::string& obstacle) const {
    if (watchdog_.overdue()) fail("{}: {}", watchdog_.timeout_text(), obstacle);
    if (stop_requested() && now() - started_ > kPatienceOnceStopped) {
      fail("{}: stopped by a signal: {}", watchdog_.activity(), obstacle);
    }
  }

 private:
  const Watchdog& watchdog_;
  Moment started_ = now();
};

class Lobby {
 public:
  Lobby(const std::vector<Descriptor>& listeners, int ranks, const JobId& job)
      : listeners_(listeners), ranks_(ranks), job_(job) {
    for (int rank = 1; rank < ranks; ++rank) missing_.push_back(rank);
  }

  std::vector<Peer> fill(const Watchdog& watchdog) {
    const Patience patience(watchdog);
    while (!missing_.empty()) {
      patience.check(missing_text());
      wait();
      for (Peer& peer : joined_) {
        peer.connection.receive(kLongestGreeting);
        if (peer.connection.open()) continue;
        fail("{}: rank {} left, and {}", watchdog.activity(), peer.rank, missing_text());
      }
      take_arrivals();
    }
    std::sort(joined_.begin(), joined_.end(),
              [](const Peer& a, const Peer& b) { return a.rank < b.rank; });
    for (Peer& peer : joined_) peer.connection.send(MessageKind::kWelcome);
    return std::move(joined_);
  }

 private:
  [[nodiscard]] std::string missing_text() const { return ranks_text(missing_) + " never joined"; }

  void wait() const {
    std::vector<pollfd> requests;
    requests.reserve(listeners_.size() + strangers_.size());
    for (const Descriptor& listener : listeners_)
      requests.push_back({listener.number(), POLLIN, 0});
    for (const Connection& stranger : strangers_) requests.push_back(stranger.readiness());
    wait_for_any(std::move(requests), kRetryInterval);
  }

  void take_arrivals() {
    for (const Descriptor& listener : listeners_) {
      while (strangers_.size() <= kMostStrangers + ranks_) {
        Descriptor socket = accept_from(listener);
        if (!socket.open()) break;
        strangers_.emplace_back(std::move(socket));
      }
    }
    const size_t joined_before = joined_.size();
    for (Connection& stranger : strangers_) {
      if (const std::optional<Message> message = stranger.receive(kLongestGreeting)) {
        consider(std::exchange(stranger, Connection()), *message);
      }
    }
    std::erase_if(strangers_, [](const Connection& stranger) { return !stranger.open(); });
    if (strangers_.size() > kMostStrangers + ranks_) strangers_.pop_front();
    if (joined_.size() == joined_before || missing_.empty()) return;
    for (Peer& peer : joined_) peer.connection.send(MessageKind::kWaiting, missing_text());
  }

  void consider(Connection connection, const Message& message) {
    std::istringstream words(message.text);
    std::string protocol;
    int rank = 0;
    int ranks = 0;
    JobId job;
    words >> protocol >> rank >> ranks >> job.launch >> job.allocation;
    if (message.kind != MessageKind::kHello || !words || protocol != kProtocol) return;
    if (!job.matches(job_)) {
      connection.send(MessageKind::kAbort,
                      formatted("it belongs to another job; choose another --rendezvous, or if the "
                                "two are one job, give all its ranks one {}",
                                kJobVariable));
    } else if (ranks != ranks_) {
      connection.send(MessageKind::kAbort,
                      formatted("its job has {} ranks, not {}", ranks_, ranks));
    } else if (std::erase(missing_, rank) == 0) {
      connection.send(MessageKind::kAbort, formatted("its job already has a rank {}", rank));
    } else {
      joined_.push_back({rank, std::move(connection)});
    }
  }

  const std::vector<Descriptor>& listeners_;
  int ranks_;
  JobId job_;
  std::vector<int> missing_;
  std::vector<Peer> joined_;
  std::deque<Connection> strangers_;
};

// Rank 0 may start later than this rank, and under some schedulers its name resolves later too.
Connection reach(const Address& address, const Patience& patience) {
  while (true) {
    try {
      return Connection(connect_to(address, kConnectPatience));
    } catch (const Error& cause) {
      patience.check(formatted("rank 0 never joined at {} ({})", address.text(), cause.what()));
    }
    std::this_thread::sleep_for(kRetryInterval);
  }
}

}  // namespace

std::vector<Peer> admit_ranks(const std::vector<Descriptor>& listeners, int ranks, const JobId& job,
                              const Watchdog& watchdog) {
  return Lobby(listeners, ranks, job).fill(watchdog);
}

Peer join_rank_zero(const Address& address, const Placement& placement, const JobId& job,
                    const Watchdog& watchdog) {
  const Patience patience(watchdog);
  Connection connection = reach(address, patience);
  connection.send(MessageKind::kHello, formatted("{} {} {} {} {}", kProtocol, placement.rank,
                                                 placement.ranks, job.launch, job.allocation));
  std::string obstacle = formatted("what listens at {} does not answer as rank 0", address.text());
  while (true) {
    while (const std::optional<Message> message = connection.receive(kLongestGreeting)) {
      if (message->kind == MessageKind::kWelcome) return {0, std::move(connection)};
      if (message->kind == MessageKind::kWaiting) obstacle = message->text;
      if (message->kind == MessageKind::kAbort) {
        fail("rank 0 at {} refused this rank: {}", address.text(), message->text);
      }
    }
    if (!connection.open()) fail("{}: the connection closed: {}", watchdog.activity(), obstacle);
    patience.check(obstacle);
    wait_for_any({connection.readiness()}, kRetryInterval);
  }
}

std::string ranks_text(const std::vector<int>& ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 8);
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (size_t i = 0; i < named; ++i) text += formatted("{} {}", i == 0 ? "" : ",", ranks[i]);
  return named == ranks.size() ? text : formatted("{} and {} more", text, ranks.size() - named);
}

}  // namespace trainer
