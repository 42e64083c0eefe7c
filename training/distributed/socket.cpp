#include "distributed/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <set>

#include "common/error.h"
#include "distributed/variables.h"

namespace trainer {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using Candidates = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Candidates resolve(const Address& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  const int status =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &first);
  if (status != 0) fail("cannot resolve {}: {}", address.host, gai_strerror(status));
  return {first, freeaddrinfo};
}

void enable(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.number(), level, option, &on, sizeof on);
}

// Without repeats, which /etc/hosts can give.
std::vector<std::string> numeric_hosts(const Address& address) {
  const Candidates candidates = resolve(address);
  std::set<std::string> hosts;
  for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(at->ai_addr, at->ai_addrlen, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    hosts.insert(host.data());
  }
  return {hosts.begin(), hosts.end()};
}

bool is_loopback(const std::string& host) { return host.starts_with("127.") || host == "::1"; }

// The outcome as an errno value.
int await_connection(const Descriptor& socket, Seconds patience) {
  pollfd request{socket.number(), POLLOUT, 0};
  if (poll(&request, 1, static_cast<int>(patience.count() * 1000)) <= 0) return ETIMEDOUT;
  int outcome = 0;
  socklen_t size = sizeof outcome;
  getsockopt(socket.number(), SOL_SOCKET, SO_ERROR, &outcome, &size);
  return outcome;
}

}  // namespace

std::string Address::text() const {
  if (host.find(':') != std::string::npos) return formatted("[{}]:{}", host, port);
  return formatted("{}:{}", host, port);
}

std::optional<Address> parse_address(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string::npos) return std::nullopt;
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::optional<int> port = parse_integer(text.substr(colon + 1), 1, Address::kLastPort);
  if (host.empty() || !port) return std::nullopt;
  return Address{host, *port};
}

Descriptor::~Descriptor() {
  if (open()) close(number_);
}

bool needs_every_interface(const std::string& host, const std::vector<std::string>& its_addresses,
                           bool for_other_machines) {
  const bool asks_for_loopback = is_loopback(host) || host.find("localhost") != std::string::npos;
  return for_other_machines && !asks_for_loopback &&
         std::all_of(its_addresses.begin(), its_addresses.end(), is_loopback);
}

std::vector<Descriptor> listen_at(const Address& address, bool for_other_machines) {
  std::vector<std::string> hosts = numeric_hosts(address);
  if (needs_every_interface(address.host, hosts, for_other_machines)) hosts = {"0.0.0.0", "::"};
  std::vector<Descriptor> listeners;
  int cause = 0;
  for (const std::string& host : hosts) {
    const Candidates at = resolve({host, listeners.empty() ? address.port : port_of(listeners[0])});
    Descriptor listener(socket(at->ai_family, SOCK_STREAM | kSocketFlags, 0));
    if (listener.open()) {
      enable(listener, SOL_SOCKET, SO_REUSEADDR);
      // Or "::" would claim the IPv4 port too.
      if (hosts.size() > 1 && host == "::") enable(listener, IPPROTO_IPV6, IPV6_V6ONLY);
    }
    if (listener.open() && bind(listener.number(), at->ai_addr, at->ai_addrlen) == 0 &&
        listen(listener.number(), SOMAXCONN) == 0) {
      listeners.push_back(std::move(listener));
    } else if (cause != EADDRINUSE) {
      cause = errno;
    }
  }
  // Going on without a port in use would leave some ranks talking to its owner.
  if (!listeners.empty() && cause != EADDRINUSE) return listeners;
  if (cause == EADDRNOTAVAIL) {
    fail(
        "rank 0 cannot listen at {}, which is not an address of {}; if it leads there through NAT, "
        "give rank 0 --rendezvous 0.0.0.0:{}",
        address.text(), host_name(), address.port);
  }
  fail("rank 0 cannot listen at {}: {}; choose another --rendezvous", address.text(),
       std::strerror(cause));
}

int port_of(const Descriptor& listener) {
  // The port lies at the same offset in both families' addresses.
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  if (getsockname(listener.number(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    fail("cannot read the rendezvous port: {}", std::strerror(errno));
  }
  return ntohs(address.sin6_port);
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor socket(accept4(listener.number(), nullptr, nullptr, kSocketFlags));
  if (socket.open()) {
    enable(socket, IPPROTO_TCP, TCP_NODELAY);
  } else if (errno == EMFILE) {
    fail("rank 0 needs a socket for each rank, and has run out; raise `ulimit -n`");
  }
  return socket;
}

Descriptor connect_to(const Address& address, Seconds patience) {
  const Candidates candidates = resolve(address);
  int cause = 0;
  for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
    Descriptor link(socket(at->ai_family, SOCK_STREAM | kSocketFlags, 0));
    cause = link.open() && connect(link.number(), at->ai_addr, at->ai_addrlen) == 0 ? 0 : errno;
    if (cause == EINPROGRESS) cause = await_connection(link, patience);
    if (cause != 0) continue;
    enable(link, IPPROTO_TCP, TCP_NODELAY);
    return link;
  }
  fail("{}", std::strerror(cause));
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace trainer
