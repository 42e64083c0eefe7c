#include "distributed/control.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "common/error.h"

namespace trainer {
namespace {

constexpr Seconds kLongestHeartbeatInterval{0.25};
constexpr int kMissedHeartbeatsOfASilentRank = 4;

}  // namespace

Control::Control(const Placement& placement, std::vector<Peer> peers, Watchdog& watchdog)
    : rank_(placement.rank),
      ranks_(placement.ranks),
      watchdog_(watchdog),
      heartbeat_interval_(std::min(kLongestHeartbeatInterval, watchdog.timeout() / 10)),
      wakeup_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!wakeup_.open()) fail("cannot create an event descriptor: {}", std::strerror(errno));
  for (Peer& peer : peers) links_.push_back({std::move(peer)});
  thread_ = std::thread([this] { serve(); });
}

Control::~Control() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake();
  thread_.join();
}

std::vector<std::string> Control::exchange(const std::string& value) {
  std::unique_lock lock(mutex_);
  std::vector<std::string> values;
  if (rank_ == 0) {
    values.push_back(value);
    for (Link& link : links_) values.push_back(next_value(link, lock));
    for (Link& link : links_) {
      for (const std::string& each : values) link.peer.connection.send(MessageKind::kValue, each);
    }
    wake();
  } else {
    links_[0].peer.connection.send(MessageKind::kValue, value);
    wake();
    for (int rank = 0; rank < ranks_; ++rank) values.push_back(next_value(links_[0], lock));
  }
  return values;
}

void Control::report_fault(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (!finished_) abort_job(formatted("{}: {}", watchdog_.activity(), cause));
}

void Control::finish() {
  exchange("");
  {
    const std::lock_guard lock(mutex_);
    finished_ = true;
  }
  // No rank leaves until all have stopped minding.
  exchange("");
}

std::string Control::next_value(Link& link, std::unique_lock<std::mutex>& lock) {
  waiting_ = true;
  news_.wait(lock,
             [&] { return !link.values.empty() || (finished_ && !link.peer.connection.open()); });
  waiting_ = false;
  if (link.values.empty()) return {};
  std::string value = std::move(link.values.front());
  link.values.pop_front();
  return value;
}

// The thread sends whatever a socket did not take at once.
void Control::wake() const { eventfd_write(wakeup_.number(), 1); }

void Control::serve() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    std::vector<pollfd> requests{{wakeup_.number(), POLLIN, 0}};
    for (Link& link : links_) {
      read_from(link);
      requests.push_back(link.peer.connection.readiness());
    }
    if (!finished_) keep_time();
    lock.unlock();
    news_.notify_one();
    wait_for_any(std::move(requests), heartbeat_interval_);
    eventfd_t wakeups = 0;
    eventfd_read(wakeup_.number(), &wakeups);
    lock.lock();
  }
}

void Control::read_from(Link& link) {
  while (std::optional<Message> message = link.peer.connection.receive()) {
    link.last_heard = now();
    if (message->kind == MessageKind::kValue) {
      link.values.push_back(std::move(message->text));
    } else if (message->kind == MessageKind::kHeartbeat) {
      link.activity = message->text;
    } else if (message->kind == MessageKind::kProgress) {
      if (rank_ == 0) {
        progress_.insert(message->text);
      } else {
        hear_of_progress(message->text);
      }
    } else if (message->kind == MessageKind::kOverdue) {
      abort_job(message->text + suspects(link.activity));
    } else if (message->kind == MessageKind::kAbort) {
      exit_rank(rank_, message->text);
    }
  }
  if (!link.peer.connection.open() && !finished_) {
    abort_job(formatted("{}: rank {} has exited or lost its connection", watchdog_.activity(),
                        link.peer.rank));
  }
}

void Control::keep_time() {
  if (now() - last_heartbeat_ >= heartbeat_interval_) {
    if (rank_ != 0) links_[0].peer.connection.send(MessageKind::kHeartbeat, watchdog_.activity());
    share_progress();
    last_heartbeat_ = now();
  }
  if (rank_ == 0) {
    if (watchdog_.overdue()) abort_job(watchdog_.timeout_text() + suspects(watchdog_.activity()));
    return;
  }
  Connection& rank_zero = links_[0].peer.connection;
  if (!reported_overdue_ && watchdog_.overdue()) {
    rank_zero.send(MessageKind::kOverdue, watchdog_.timeout_text());
    reported_overdue_ = now();
  }
  if (reported_overdue_ && now() - *reported_overdue_ > Watchdog::kGrace / 2) {
    abort_job(watchdog_.timeout_text() + ": no answer from rank 0");
  }
}

void Control::share_progress() {
  const std::optional<std::string> own = watchdog_.take_progress();
  if (rank_ != 0) {
    if (own) links_[0].peer.connection.send(MessageKind::kProgress, *own);
    return;
  }
  if (own) progress_.insert(*own);
  // One rank's progress must not hide that another has stopped.
  if (!silent_ranks().empty()) return;
  for (const std::string& activity : progress_) {
    hear_of_progress(activity);
    for (Link& link : links_) link.peer.connection.send(MessageKind::kProgress, activity);
  }
  progress_.clear();
}

// A rank that is still at its own share of the same work must make its own progress.
void Control::hear_of_progress(const std::string& activity) {
  if (waiting_ || activity != watchdog_.activity()) watchdog_.renew();
}

std::vector<int> Control::silent_ranks() const {
  std::vector<int> silent;
  for (const Link& link : links_) {
    if (now() - link.last_heard > kMissedHeartbeatsOfASilentRank * heartbeat_interval_) {
      silent.push_back(link.peer.rank);
    }
  }
  return silent;
}

// A paused or cut-off rank is silent. One that is stuck still has a heartbeat, but may be
// elsewhere.
std::string Control::suspects(const std::string& overdue_activity) const {
  const std::vector<int> silent = silent_ranks();
  std::string elsewhere;
  const auto compare = [&](int rank, const std::string& activity) {
    if (elsewhere.empty() && activity != overdue_activity) {
      elsewhere = formatted(": rank {} is at \"{}\"", rank, activity);
    }
  };
  compare(0, watchdog_.activity());
  for (const Link& link : links_) compare(link.peer.rank, link.activity);
  if (!silent.empty()) return ": no answer from " + ranks_text(silent);
  return elsewhere.empty() ? ": every rank is alive and has got this far" : elsewhere;
}

void Control::abort_job(const std::string& reason) {
  if (rank_ == 0) {
    for (Link& link : links_) link.peer.connection.send(MessageKind::kAbort, reason);
  }
  exit_rank(rank_, reason);
}

}  // namespace trainer
