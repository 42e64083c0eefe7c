// Recomputation. Whatever the forward pass makes and the backward pass needs is held in a Saved,
// which keeps it in between, or drops it and builds it again when it is next asked for.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "common/immovable.h"
#include "device/arena.h"

namespace trainer {

// What a block drops after its forward pass. Each level also drops all that the ones before it do.
enum class Recompute : uint8_t {
  kNothing,
  kNorms,       // what needs no GEMM: the results of norms and RoPE, and quantised operands
  kMlp,         // gate_up
  kAll,         // all the results of GEMMs. Only the block's input and attention's result stay
  kAttention,   // attention's result too
  kNoBackward,  // the input too, in a pass that makes no gradients
};

// As the level at which a value is dropped: a backward pass always finds it.
inline constexpr Recompute kAlwaysKept = Recompute::kNoBackward;

template <class T>
class Saved : Immovable {
 public:
  // `level` is read whenever the value is set aside, so it must outlive this.
  Saved(const Recompute& level, Recompute dropped_from, std::function<T()> build)
      : level_(level), dropped_from_(dropped_from), build_(std::move(build)) {}
  explicit Saved(const Recompute& level) : Saved(level, kAlwaysKept, nullptr) {}

  [[nodiscard]] bool is_kept() const { return level_ < dropped_from_; }

  Saved& hold(T value) {
    value_ = std::move(value);
    return *this;
  }
  // Builds the value if it is not held.
  const T& get() {
    if (!value_) value_ = build_();
    return *value_;
  }
  // The forward pass has no more use for the value.
  void set_aside() {
    if (!is_kept()) discard();
  }
  // The backward pass's last use.
  T take() {
    T value = value_ ? std::move(*value_) : build_();
    discard();
    return value;
  }
  void discard() { value_.reset(); }

 private:
  const Recompute& level_;
  Recompute dropped_from_;
  std::function<T()> build_;
  std::optional<T> value_;
};

// A [tokens, width] matrix that one layer hands to the next.
using Activation = Saved<Buffer>;

}  // namespace trainer
