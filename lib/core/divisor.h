// Division by a number that the host knows, in three instructions where a GPU's own takes twenty.
#pragma once

#include <bit>
#include <cstdint>

namespace stepfuse {

class Divisor {
 public:
  // From 1 to 2^31. An empty tensor's 0 counts as 1.
  constexpr Divisor(int64_t value = 1)
      : value_(value > 0 ? static_cast<uint32_t>(value) : 1),
        shift_(std::bit_width(value_ - 1)),
        multiplier_((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1) {}

  constexpr operator int() const { return static_cast<int>(value_); }

  struct Result {
    int quotient;
    int remainder;
  };

  // Of a number from 0 to 2^31 - 1.
  constexpr int quotient_of(uint32_t number) const {
    const auto high = static_cast<uint32_t>(uint64_t{number} * multiplier_ >> 32);
    return static_cast<int>((high + number) >> shift_);
  }
  constexpr Result divide(uint32_t number) const {
    const int quotient = quotient_of(number);
    return {quotient, static_cast<int>(number - quotient * value_)};
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace stepfuse
