#include "planner/planned_arena.h"

#include <stdexcept>

namespace trainer {
namespace {

// All ones is a NaN in every float dtype.
constexpr uint8_t kPoisonByte = 0xff;

void require_plan_followed(bool followed) {
  if (!followed) throw std::logic_error("the step does not follow its memory plan");
}

}  // namespace

PlannedArena::PlannedArena(const MemoryPlan& plan, Device& device, Stream* poison_stream)
    : plan_(plan), memory_(device.allocate(plan.total_bytes())), poison_stream_(poison_stream) {
  poison(memory_.get(), plan.total_bytes());
}

Tensor PlannedArena::resident(const std::string& /*purpose*/, DType dtype, const Shape& shape) {
  const size_t offset = resident_bytes_;
  resident_bytes_ += aligned_size(byte_count(dtype, shape));
  require_plan_followed(resident_bytes_ <= plan_.resident_bytes);
  return {at(offset), dtype, shape};
}

void PlannedArena::run_pass(const std::string& name, const std::function<void()>& body) {
  require_plan_followed(plan_.passes.contains(name));
  pass_ = &plan_.passes.at(name);
  next_index_ = 0;
  clock_ = 0;
  body();
  require_plan_followed(!strayed_ && static_cast<size_t>(clock_) == 2 * pass_->lifetimes.size());
  pass_ = nullptr;
}

Buffer PlannedArena::allocate(DType dtype, const Shape& shape) {
  require_plan_followed(!strayed_ && pass_ != nullptr && next_index_ < pass_->lifetimes.size());
  const size_t index = next_index_++;
  const Lifetime& recorded = pass_->lifetimes[index];
  require_plan_followed(recorded.begin == clock_++ &&
                        recorded.bytes == aligned_size(byte_count(dtype, shape)));
  return {Tensor(place_of(index), dtype, shape), [this, index] { release(index); }};
}

std::byte* PlannedArena::at(size_t offset) const {
  return static_cast<std::byte*>(memory_.get()) + offset;
}

std::byte* PlannedArena::place_of(size_t index) const {
  return at(plan_.resident_bytes + pass_->packing.offsets[index]);
}

void PlannedArena::release(size_t index) noexcept {
  const Lifetime& recorded = pass_->lifetimes[index];
  if (recorded.end != clock_++) strayed_ = true;
  poison(place_of(index), recorded.bytes);
}

void PlannedArena::poison(void* memory, size_t bytes) const noexcept {
  if (poison_stream_ != nullptr) poison_stream_->set_bytes(memory, kPoisonByte, bytes);
}

}  // namespace trainer
