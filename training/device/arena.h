// All device memory comes from one arena, laid out before the first step.
//
// Resident tensors last for the whole run. Every other buffer belongs to a pass: a named stretch of
// code that makes the same allocations in the same order whenever it runs, and releases them all.
// The code runs once against a RecordingArena, which notes each buffer's lifetime, and from then on
// against a PlannedArena, which hands out the places that packing those lifetimes gave.
#pragma once

#include <functional>
#include <string>

#include "common/immovable.h"
#include "common/tensor.h"

namespace trainer {

// A tensor that owns its place in the arena. The place is free to the compute stream's next
// operator once the Buffer is released. A buffer that another stream uses must therefore be held,
// by moving it to a longer-lived owner, until the compute stream has waited for that stream.
class Buffer : public Tensor {
 public:
  Buffer() = default;
  Buffer(const Tensor& view, std::function<void()> on_release);
  Buffer(const Buffer&) = delete;
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(const Buffer&) = delete;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer() { release(); }

  [[nodiscard]] bool owns_memory() const { return static_cast<bool>(on_release_); }
  // The same memory, under another view.
  [[nodiscard]] Buffer viewed_as(const Tensor& view) &&;
  // Leaves the tensor "not given".
  void release() noexcept;

 private:
  std::function<void()> on_release_;
};

// A Buffer that owns nothing.
inline Buffer borrowed(const Tensor& view) { return {view, nullptr}; }

class Arena : Immovable {
 public:
  virtual ~Arena() = default;

  // `purpose` is the heading under which the memory report counts it.
  virtual Tensor resident(const std::string& purpose, DType dtype, const Shape& shape) = 0;
  virtual void run_pass(const std::string& name, const std::function<void()>& body) = 0;
  // Only inside a pass.
  virtual Buffer allocate(DType dtype, const Shape& shape) = 0;

  Buffer allocate_like(const Tensor& tensor) { return allocate(tensor.dtype, tensor.sizes()); }
};

}  // namespace trainer
