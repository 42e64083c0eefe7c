#include "distributed/connection.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "common/error.h"
#include "common/files.h"

namespace trainer {
namespace {

constexpr size_t kLengthBytes = 4;
constexpr size_t kHeaderBytes = 1 + kLengthBytes;

}  // namespace

void Connection::send(MessageKind kind, std::string_view text) {
  if (text.size() > kLongestText) {
    fail("a message of {} is too long to pass between ranks", byte_size_text(text.size()));
  }
  if (!open()) return;
  outbox_ += static_cast<char>(kind);
  for (size_t i = 0; i < kLengthBytes; ++i) outbox_ += static_cast<char>(text.size() >> (8 * i));
  outbox_ += text;
  flush();
}

std::optional<Message> Connection::receive(size_t longest_text) {
  flush();
  do {
    if (inbox_.size() < kHeaderBytes) continue;
    const size_t length = little_endian(std::string_view(inbox_).substr(1, kLengthBytes));
    if (length > longest_text) {
      *this = Connection();
    } else if (inbox_.size() >= kHeaderBytes + length) {
      Message message{static_cast<MessageKind>(inbox_[0]), inbox_.substr(kHeaderBytes, length)};
      inbox_.erase(0, kHeaderBytes + length);
      return message;
    }
  } while (read_some());
  return std::nullopt;
}

pollfd Connection::readiness() const {
  return {socket_.number(), static_cast<short>(outbox_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

// A failure is left for read_some to find, after the peer's last words.
void Connection::flush() {
  if (!open() || outbox_.empty()) return;
  const ssize_t sent = ::send(socket_.number(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (sent > 0) outbox_.erase(0, sent);
}

bool Connection::read_some() {
  if (!open()) return false;
  std::array<char, 1 << 16> bytes;
  const ssize_t count = recv(socket_.number(), bytes.data(), bytes.size(), 0);
  if (count > 0) {
    inbox_.append(bytes.data(), count);
  } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
    socket_ = Descriptor();
  }
  return count > 0;
}

void wait_for_any(std::vector<pollfd> requests, Seconds longest) {
  poll(requests.data(), requests.size(), static_cast<int>(longest.count() * 1000));
}

}  // namespace trainer
