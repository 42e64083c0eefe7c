#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace trainer {

// The CRC-32 of zlib, gzip and PNG.
class Checksum {
 public:
  explicit Checksum(uint32_t value = 0) : value_(value) {}

  Checksum& add(std::string_view bytes);
  // The same result, from all of this rank's threads.
  Checksum& add_in_parallel(std::string_view bytes);
  // Adds `size` bytes of which only the checksum is at hand.
  Checksum& add(const Checksum& part, size_t size);

  // Eight hexadecimal digits.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] uint32_t value() const { return value_; }

 private:
  uint32_t value_;
};

// The `data` key of a checkpoint's manifest: a file's size, and a checksum of 64 samples of it.
std::string fingerprint(std::string_view bytes);

}  // namespace trainer
