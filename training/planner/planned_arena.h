#pragma once

#include "device/arena.h"
#include "device/device.h"
#include "planner/plan.h"

namespace trainer {

// Makes the run's one device allocation and follows a plan within it. Code that strays from what
// was recorded gets a std::logic_error, never another buffer's memory.
class PlannedArena final : public Arena {
 public:
  // Given a `poison_stream`, the arena fills all unused memory with NaN on that stream, so that a
  // read of released or unwritten memory shows in the loss.
  PlannedArena(const MemoryPlan& plan, Device& device, Stream* poison_stream);

  Tensor resident(const std::string& purpose, DType dtype, const Shape& shape) override;
  void run_pass(const std::string& name, const std::function<void()>& body) override;
  Buffer allocate(DType dtype, const Shape& shape) override;

 private:
  [[nodiscard]] std::byte* at(size_t offset) const;
  [[nodiscard]] std::byte* place_of(size_t index) const;
  void release(size_t index) noexcept;
  void poison(void* memory, size_t bytes) const noexcept;

  const MemoryPlan& plan_;
  Allocation memory_;
  Stream* poison_stream_;
  size_t resident_bytes_ = 0;
  const PassPlan* pass_ = nullptr;
  size_t next_index_ = 0;
  int64_t clock_ = 0;
  bool strayed_ = false;  // a release cannot throw, so the next allocation does
};

}  // namespace trainer
