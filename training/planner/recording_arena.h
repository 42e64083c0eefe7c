#pragma once

#include "device/arena.h"
#include "planner/plan.h"

namespace trainer {

// Hands out tensors with no memory behind them, and makes a plan from their lifetimes.
class RecordingArena final : public Arena {
 public:
  Tensor resident(const std::string& purpose, DType dtype, const Shape& shape) override;
  // A pass that is already recorded is not run again.
  void run_pass(const std::string& name, const std::function<void()>& body) override;
  Buffer allocate(DType dtype, const Shape& shape) override;

  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }

 private:
  MemoryPlan plan_;
  PassPlan* pass_ = nullptr;
  int64_t clock_ = 0;  // allocations and releases so far in this pass
  size_t live_bytes_ = 0;
};

}  // namespace trainer
