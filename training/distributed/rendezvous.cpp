#include "distributed/rendezvous.h"

#include <algorithm>
#include <asio/ip/host_name.hpp>
#include <asio/ip/v6_only.hpp>
#include <deque>
#include <sstream>
#include <thread>

#include "common/error.h"
#include "distributed/connection.h"
#include "distributed/stop_signal.h"

namespace trainer {
namespace {

using asio::ip::tcp;
using Acceptors = std::vector<tcp::acceptor>;

constexpr const char* kProtocol = "stepfuse-ranks-3";
constexpr const char* kLoopback = "127.0.0.1";
// Connections that have not greeted, beyond one for each rank. Past that, the oldest is dropped.
constexpr size_t kMostPending = 64;
constexpr std::chrono::milliseconds kRetryInterval{50};
constexpr std::chrono::milliseconds kConnectTimeout{1500};
// A job that is asked to stop still joins if it can do so promptly, and then stops in good order.
constexpr Seconds kTimeoutOnceStopped{2};

struct Deadline {
  const Watchdog& watchdog;
  Moment start = now();

  // Fails if it has passed, and gives `obstacle` as the cause.
  void check(const std::string& obstacle) const {
    if (watchdog.overdue()) fail("{}: {}", watchdog.timeout_text(), obstacle);
    if (stop_requested() && now() - start > kTimeoutOnceStopped) {
      fail("{}: stopped by a signal: {}", watchdog.activity(), obstacle);
    }
  }
};

// The host's IP addresses, without the repeats that /etc/hosts can give.
std::vector<std::string> resolve(EventLoop& loop, const std::string& host) {
  std::error_code error;
  std::vector<std::string> addresses;
  for (const auto& entry : tcp::resolver(loop).resolve(host, "0", error)) {
    const std::string address = entry.endpoint().address().to_string();
    if (std::count(addresses.begin(), addresses.end(), address) == 0) addresses.push_back(address);
  }
  if (error) fail("cannot resolve {}: {}", host, error.message());
  return addresses;
}

bool is_loopback(const std::string& host) { return host.starts_with("127.") || host == "::1"; }

// Listens at each of the host's addresses that this machine has. Port 0 becomes a free port.
Acceptors listen_at(EventLoop& loop, Address& address, bool for_other_machines) {
  std::vector<std::string> hosts = resolve(loop, address.host);
  if (needs_every_interface(address.host, hosts, for_other_machines)) hosts = {"0.0.0.0", "::"};
  Acceptors acceptors;
  std::error_code cause;
  for (const std::string& host : hosts) {
    try {
      const tcp::endpoint endpoint(asio::ip::make_address(host), address.port);
      tcp::acceptor acceptor(loop, endpoint.protocol());
      acceptor.set_option(tcp::acceptor::reuse_address(true));
      // Otherwise "::" would claim the IPv4 port too.
      if (hosts.size() > 1 && host == "::") acceptor.set_option(asio::ip::v6_only(true));
      acceptor.bind(endpoint);
      acceptor.listen();
      address.port = acceptor.local_endpoint().port();
      acceptors.push_back(std::move(acceptor));
    } catch (const std::system_error& error) {
      if (cause != asio::error::address_in_use) cause = error.code();
    }
  }
  // If the port is in use at any address, some ranks would talk to its owner.
  if (!acceptors.empty() && cause != asio::error::address_in_use) return acceptors;
  if (cause.value() == EADDRNOTAVAIL) {
    fail(
        "rank 0 cannot listen at {}, which is not an address of {}; if it leads there through NAT, "
        "give rank 0 --rendezvous 0.0.0.0:{}",
        address.text(), asio::ip::host_name(), address.port);
  }
  fail("rank 0 cannot listen at {}: {}; choose another --rendezvous", address.text(),
       cause.message());
}

// Rank 0's side of the rendezvous.
class Server : Immovable {
 public:
  Server(Acceptors acceptors, const Assignment& assignment, const Watchdog& watchdog)
      : acceptors_(std::move(acceptors)),
        ranks_(assignment.placement.ranks),
        job_(assignment.job),
        deadline_{watchdog} {
    for (int rank = 1; rank < ranks_; ++rank) missing_.push_back(rank);
  }

  Connections run(EventLoop& loop) {
    for (tcp::acceptor& acceptor : acceptors_) accept(acceptor);
    for (size_t announced = 0; !missing_.empty();) {
      deadline_.check(missing_text());
      if (std::exchange(announced, joined_.size()) != joined_.size()) {
        for (auto& [rank, peer] : joined_) peer->send(MessageKind::kWaiting, missing_text());
      }
      loop.run_one_for(kRetryInterval);
      loop.poll();
    }
    for (tcp::acceptor& acceptor : acceptors_) acceptor.close();
    for (const auto& connection : pending_) connection->close();
    // The cancelled handlers refer to this object, so they must run now.
    loop.poll();
    for (auto& [rank, peer] : joined_) peer->send(MessageKind::kWelcome);
    return joined_;
  }

 private:
  [[nodiscard]] std::string missing_text() const { return ranks_text(missing_) + " never joined"; }

  void accept(tcp::acceptor& acceptor) {
    acceptor.async_accept([this, &acceptor](std::error_code error, tcp::socket socket) {
      if (!acceptor.is_open()) return;
      if (error == asio::error::no_descriptors) {
        fail("rank 0 needs a socket for each rank, and has run out; raise `ulimit -n`");
      }
      if (!error) await_greeting(std::make_shared<Connection>(std::move(socket)));
      accept(acceptor);
    });
  }

  void await_greeting(const std::shared_ptr<Connection>& connection) {
    connection->on_message = [this, sender = connection.get()](const Message& message) {
      // Only the first message counts: later ones come from a rank that has joined.
      if (std::erase(pending_, sender->shared_from_this()) == 0) return;
      if (!admit(*sender, message)) sender->close();
    };
    connection->start_receiving();
    std::erase_if(pending_, [](const auto& other) { return !other->open(); });
    pending_.push_back(connection);
    if (pending_.size() > kMostPending + ranks_) pending_.front()->close();
  }

  // A rank that cannot join is told why. Whatever is not a rank gets no answer.
  bool admit(Connection& connection, const Message& greeting) {
    std::istringstream words(greeting.text);
    std::string protocol;
    int rank = 0;
    int ranks = 0;
    JobId job;
    words >> protocol >> rank >> ranks >> job.launch >> job.allocation;
    if (greeting.kind != MessageKind::kHello || !words || protocol != kProtocol) return false;
    const auto refuse = [&](const std::string& reason) {
      connection.send(MessageKind::kAbort, reason);
      return false;
    };
    if (!job.matches(job_)) {
      return refuse(
          formatted("it belongs to another job; choose another --rendezvous, or if the "
                    "two are one job, give all its ranks one {}",
                    kJobVariable));
    }
    if (ranks != ranks_) return refuse(formatted("its job has {} ranks, not {}", ranks_, ranks));
    if (std::erase(missing_, rank) == 0) {
      return refuse(formatted("its job already has a rank {}", rank));
    }
    joined_[rank] = connection.shared_from_this();
    connection.on_close = [this, rank] {
      fail("{}: rank {} left{}", deadline_.watchdog.activity(), rank,
           missing_.empty() ? "" : ", and " + missing_text());
    };
    return true;
  }

  Acceptors acceptors_;
  int ranks_;
  JobId job_;
  Deadline deadline_;
  std::vector<int> missing_;
  std::deque<std::shared_ptr<Connection>> pending_;
  Connections joined_;
};

// One attempt at each of the host's addresses. The Error holds only the cause.
std::shared_ptr<Connection> try_to_connect(EventLoop& loop, const Address& address) {
  std::error_code cause;
  for (const std::string& host : resolve(loop, address.host)) {
    tcp::socket socket(loop);
    socket.async_connect(tcp::endpoint(asio::ip::make_address(host), address.port),
                         [&](std::error_code error) { cause = error; });
    if (loop.run_one_for(kConnectTimeout) == 0) {
      socket.close();
      loop.run_one();
      cause = asio::error::timed_out;
    }
    if (!cause) return std::make_shared<Connection>(std::move(socket));
  }
  throw Error(cause.message());
}

// Every other rank's side.
Connections join(EventLoop& loop, const Address& address, const Assignment& assignment,
                 const Watchdog& watchdog) {
  const Deadline deadline{watchdog};
  std::shared_ptr<Connection> connection;
  // Rank 0 may start later than this rank, and under some schedulers its name resolves later too.
  while (!connection) {
    try {
      connection = try_to_connect(loop, address);
    } catch (const Error& cause) {
      deadline.check(formatted("rank 0 never joined at {} ({})", address.text(), cause.what()));
      std::this_thread::sleep_for(kRetryInterval);
    }
  }

  bool welcomed = false;
  std::string obstacle = formatted("what listens at {} does not answer as rank 0", address.text());
  connection->on_message = [&](const Message& message) {
    if (message.kind == MessageKind::kWelcome) welcomed = true;
    if (message.kind == MessageKind::kWaiting) obstacle = message.text;
    if (message.kind == MessageKind::kAbort) {
      fail("rank 0 at {} refused this rank: {}", address.text(), message.text);
    }
  };
  connection->on_close = [&] {
    fail("{}: the connection closed: {}", watchdog.activity(), obstacle);
  };
  connection->start_receiving();
  connection->send(
      MessageKind::kHello,
      formatted("{} {} {} {} {}", kProtocol, assignment.placement.rank, assignment.placement.ranks,
                assignment.job.launch, assignment.job.allocation));
  // One handler at a time, so that what follows the welcome goes to the caller's handlers.
  while (!welcomed) {
    deadline.check(obstacle);
    loop.run_one_for(kRetryInterval);
  }
  return {{0, connection}};
}

}  // namespace

Connections rendezvous(EventLoop& loop, const TeamOptions& options, const Assignment& assignment,
                       Watchdog& watchdog) {
  const Placement& placement = assignment.placement;
  const std::optional<Address> given = read_rendezvous(options);
  if (!given && assignment.mpi == Mpi::kNone) {
    fail("{} ranks need --rendezvous HOST:PORT, or MASTER_ADDR and MASTER_PORT, to meet",
         placement.ranks);
  }
  // With no address given, rank 0 takes a free port, and the launcher's MPI tells the others.
  const bool local = assignment.on_one_machine();
  Address address = given.value_or(Address{local ? kLoopback : asio::ip::host_name()});
  Acceptors acceptors;
  if (placement.rank == 0 && assignment.listener) {
    acceptors.emplace_back(loop, tcp::v4(), *assignment.listener);
  } else if (placement.rank == 0) {
    acceptors = listen_at(loop, address, !local);
  }
  if (!given) {
    watchdog.begin("starting MPI");
    address = parse_address(mpi_broadcast(assignment, address.text())).value();
    watchdog.begin("start-up");
  }
  if (placement.rank != 0) return join(loop, address, assignment, watchdog);
  return Server(std::move(acceptors), assignment, watchdog).run(loop);
}

Listener listen_on_loopback() {
  EventLoop loop;
  Address address{kLoopback};
  const int descriptor = listen_at(loop, address, false).front().release();
  return {descriptor, address};
}

bool needs_every_interface(const std::string& host, const std::vector<std::string>& its_addresses,
                           bool for_other_machines) {
  const bool asks_for_loopback = is_loopback(host) || host.find("localhost") != std::string::npos;
  return for_other_machines && !asks_for_loopback &&
         std::all_of(its_addresses.begin(), its_addresses.end(), is_loopback);
}

std::string ranks_text(const std::vector<int>& ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 8);
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (size_t i = 0; i < named; ++i) text += formatted("{} {}", i == 0 ? "" : ",", ranks[i]);
  return named == ranks.size() ? text : formatted("{} and {} more", text, ranks.size() - named);
}

}  // namespace trainer
