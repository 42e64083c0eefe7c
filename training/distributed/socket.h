// Non-blocking TCP sockets.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "distributed/watchdog.h"

namespace trainer {

struct Address {
  static constexpr int kLastPort = 65535;

  std::string host;
  int port = 0;

  // As parse_address reads it.
  [[nodiscard]] std::string text() const;
};

// "node1:29501", "10.0.0.1:29501" or "[::1]:29501".
std::optional<Address> parse_address(const std::string& text);

// Owns a file descriptor, or none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] bool open() const { return number_ >= 0; }

 private:
  int number_;
};

// Debian has a machine resolve its own name to loopback, which leaves unknown the address that
// other machines have for it. Only that calls for listening on every interface.
bool needs_every_interface(const std::string& host, const std::vector<std::string>& its_addresses,
                           bool for_other_machines);

// One for each of the host's addresses that this machine has. Port 0 takes a free one.
std::vector<Descriptor> listen_at(const Address& address, bool for_other_machines);
int port_of(const Descriptor& listener);
// Not open if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);
// One attempt, which throws an Error that holds only the cause.
Descriptor connect_to(const Address& address, Seconds patience);

std::string host_name();

}  // namespace trainer
