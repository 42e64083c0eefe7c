// Messages between rank 0 and another rank. No call blocks, so a paused peer holds up no other.
// Asio is slow to compile: only rendezvous.cpp and team.cpp include this file.
#pragma once

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/read.hpp>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "common/files.h"

namespace trainer {

// It keeps running while it has nothing to do.
struct EventLoop : asio::io_context {
  asio::executor_work_guard<executor_type> work{get_executor()};
};

enum class MessageKind : uint8_t {
  kHello,      // to rank 0: the protocol's name, and the sender's rank, world size and job id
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
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  static constexpr size_t kLongestGreeting = 256;
  static constexpr size_t kLongestText = size_t{64} << 20U;

  // The event loop calls these. on_close is for a peer that leaves, or announces too long a text.
  std::function<void(Message)> on_message = [](const Message& /*message*/) {};
  std::function<void()> on_close = [] {};
  size_t longest_text = kLongestGreeting;

  explicit Connection(asio::ip::tcp::socket socket) : socket_(std::move(socket)) {
    std::error_code ignored;
    std::ignore = socket_.set_option(asio::ip::tcp::no_delay(true), ignored);
    socket_.non_blocking(true);
  }

  void start_receiving() {
    read(header_, [this] {
      const size_t length = little_endian(std::string_view(header_).substr(1));
      if (length > longest_text) return drop();
      text_.resize(length);
      read(text_, [this] {
        on_message({static_cast<MessageKind>(header_[0]), std::move(text_)});
        if (open()) start_receiving();
      });
    });
  }

  // Writes what the socket takes before it returns, so that a rank can send its last message and
  // exit. The event loop writes the rest.
  void send(MessageKind kind, std::string_view text = {}) {
    outbox_ += static_cast<char>(kind) + little_endian_bytes(text.size(), kLengthBytes);
    outbox_ += text;
    if (!socket_is_full_) flush();
  }

  [[nodiscard]] bool open() const { return socket_.is_open(); }

  // No handler is called after this.
  void close() {
    std::error_code ignored;
    std::ignore = socket_.close(ignored);
  }

 private:
  static constexpr size_t kLengthBytes = 4;

  void read(std::string& bytes, std::function<void()> then) {
    asio::async_read(socket_, asio::buffer(bytes),
                     [self = shared_from_this(), then = std::move(then)](std::error_code error,
                                                                         size_t /*count*/) {
                       if (self->open()) error ? self->drop() : then();
                     });
  }

  // A failure is left for read() to find, after the peer's last message.
  void flush() {
    std::error_code error;
    outbox_.erase(0, socket_.write_some(asio::buffer(outbox_), error));
    socket_is_full_ = !outbox_.empty() && (!error || error == asio::error::would_block);
    if (!socket_is_full_) return;
    socket_.async_wait(asio::socket_base::wait_write,
                       [self = shared_from_this()](std::error_code /*closed*/) { self->flush(); });
  }

  void drop() {
    close();
    on_close();
  }

  asio::ip::tcp::socket socket_;
  std::string header_ = std::string(1 + kLengthBytes, '\0');
  std::string text_;
  std::string outbox_;
  bool socket_is_full_ = false;
};

}  // namespace trainer
