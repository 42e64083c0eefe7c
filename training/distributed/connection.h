// Messages between rank 0 and another rank. No call blocks, so a paused peer holds up no other.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "distributed/socket.h"

namespace trainer {

enum class MessageKind : uint8_t {
  kHello,      // to rank 0: the protocol's name, the sender's rank, count of ranks and job
  kWaiting,    // from rank 0: the ranks that have yet to join
  kWelcome,    // from rank 0: all have joined
  kHeartbeat,  // to rank 0: the sender's activity
  kValue,      // one rank's part of an exchange
  kOverdue,    // to rank 0: the sender's deadline has passed
  kAbort,      // from rank 0: why the receiver must exit
  kProgress,   // either way: an activity in which some rank has got further
};

struct Message {
  MessageKind kind;
  std::string text;
};

// On the wire, a message is its kind, its text's length in four little-endian bytes, and the text.
class Connection {
 public:
  static constexpr size_t kLongestText = size_t{64} << 20U;

  Connection() = default;
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  // False once the peer has left or has announced too long a text. Messages may still be waiting.
  [[nodiscard]] bool open() const { return socket_.open(); }

  // Sends what the socket takes now, and leaves the rest to later calls of either function.
  void send(MessageKind kind, std::string_view text = {});
  std::optional<Message> receive(size_t longest_text = kLongestText);

  // What to wait for before calling receive() again.
  [[nodiscard]] pollfd readiness() const;

 private:
  void flush();
  bool read_some();

  Descriptor socket_;
  std::string inbox_;
  std::string outbox_;
};

// Returns when any is ready, at a signal, or after `longest`.
void wait_for_any(std::vector<pollfd> requests, Seconds longest);

}  // namespace trainer
