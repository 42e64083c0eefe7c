#include "distributed/communicator.h"

#include <utility>

namespace trainer {
namespace {

// Far longer than a small model takes over a block.
constexpr std::chrono::milliseconds kDelay{5};

}  // namespace

Communicator::Communicator(Executor& executor, const Interconnect* interconnect, bool delayed)
    : executor_(executor), interconnect_(interconnect), delayed_(delayed) {}

Communicator::Ticket Communicator::all_gather(const Tensor& shard, const Tensor& whole) {
  return start([&](Collectives& all, Stream& stream) { all.all_gather(shard, whole, stream); });
}

Communicator::Ticket Communicator::reduce_scatter(const Tensor& whole, const Tensor& shard) {
  return start([&](Collectives& all, Stream& stream) { all.reduce_scatter(whole, shard, stream); });
}

Communicator::Ticket Communicator::all_reduce(const Tensor& values) {
  return start([&](Collectives& all, Stream& stream) { all.all_reduce(values, stream); });
}

void Communicator::await(Ticket ticket) {
  if (!ticket) return;
  executor_.stream().wait(*ticket);
  spare_events_.push_back(std::move(ticket));
}

// A wait binds to an event's latest recording, so the event is free again once the wait is queued.
Communicator::Ticket Communicator::start(
    const std::function<void(Collectives&, Stream&)>& collective) {
  if (interconnect_ == nullptr) return nullptr;
  if (spare_events_.empty()) spare_events_.push_back(interconnect_->device.make_event());
  Ticket event = std::move(spare_events_.back());
  spare_events_.pop_back();

  Stream& stream = interconnect_->stream;
  executor_.stream().record(*event);
  stream.wait(*event);
  if (delayed_) stream.stall(kDelay);
  collective(interconnect_->collectives, stream);
  stream.record(*event);
  return event;
}

}  // namespace trainer
