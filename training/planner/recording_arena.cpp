#include "planner/recording_arena.h"

#include <algorithm>
#include <stdexcept>

#include "device/device.h"

namespace trainer {

Tensor RecordingArena::resident(const std::string& purpose, DType dtype, const Shape& shape) {
  const size_t bytes = aligned_size(byte_count(dtype, shape));
  plan_.resident_bytes_by_purpose[purpose] += bytes;
  plan_.resident_bytes += bytes;
  return {nullptr, dtype, shape};
}

void RecordingArena::run_pass(const std::string& name, const std::function<void()>& body) {
  if (plan_.passes.contains(name)) return;
  pass_ = &plan_.passes[name];
  clock_ = 0;
  body();
  if (live_bytes_ != 0) throw std::logic_error("a buffer outlives the pass '" + name + "'");
  pass_->packing = pack(pass_->lifetimes);
  plan_.pass_bytes = std::max(plan_.pass_bytes, pass_->packing.bytes);
  pass_ = nullptr;
}

Buffer RecordingArena::allocate(DType dtype, const Shape& shape) {
  if (pass_ == nullptr) throw std::logic_error("a buffer is allocated outside any pass");
  const size_t bytes = aligned_size(byte_count(dtype, shape));
  const size_t index = pass_->lifetimes.size();
  pass_->lifetimes.push_back({.bytes = bytes, .begin = clock_++});
  live_bytes_ += bytes;
  plan_.live_pass_bytes = std::max(plan_.live_pass_bytes, live_bytes_);
  return {Tensor(nullptr, dtype, shape), [this, index] {
            Lifetime& lifetime = pass_->lifetimes[index];
            lifetime.end = clock_++;
            live_bytes_ -= lifetime.bytes;
          }};
}

}  // namespace trainer
