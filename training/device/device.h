// What the trainer needs of a CPU or a GPU beside operators: memory, streams and events. On the CPU
// all work is done by the time a call returns.
#pragma once

#include <stepfuse.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "common/immovable.h"

namespace trainer {

// Every allocation, and every buffer in the arena, starts at a multiple of this.
constexpr size_t kAlignment = 256;

constexpr size_t aligned_size(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

using Allocation = std::unique_ptr<void, void (*)(void*)>;

using Context = std::shared_ptr<stepfuse_context>;

// A point in a stream's work.
class Event : Immovable {
 public:
  virtual ~Event() = default;
  // Blocks the host until the point is reached.
  virtual void synchronize() const = 0;
  // Both events must have been reached.
  [[nodiscard]] virtual double milliseconds_since(const Event& earlier) const = 0;
};

// An ordered queue of work.
class Stream : Immovable {
 public:
  virtual ~Stream() = default;
  // What stepfuse_launch takes as its stream.
  [[nodiscard]] virtual void* handle() const = 0;
  // Between the host and the device, either way. It leaves the host free only if the host's side
  // is from Device::allocate_pinned.
  virtual void copy(void* destination, const void* source, size_t bytes) = 0;
  // Destructors call this, so it reports nothing: a broken stream fails its next call too.
  virtual void set_bytes(void* destination, uint8_t value, size_t bytes) noexcept = 0;
  virtual void record(Event& event) = 0;
  // Holds this stream's later work, not the host, until the event is reached.
  virtual void wait(const Event& event) = 0;
  virtual void synchronize() = 0;
  // Queues a pause.
  virtual void stall(std::chrono::microseconds duration) = 0;
};

class Device : Immovable {
 public:
  virtual ~Device() = default;

  [[nodiscard]] stepfuse_context* context() const { return context_.get(); }
  // Another context of the same device.
  [[nodiscard]] Context make_context(bool portable_kernels) const;
  [[nodiscard]] virtual std::string name() const = 0;
  // 89 for compute capability 8.9. Only a GPU has one.
  [[nodiscard]] virtual int capability() const { return 0; }
  // What one more allocation can safely take.
  [[nodiscard]] virtual size_t available_bytes() const = 0;
  // By the driver's count on a GPU; the process's resident size on the CPU.
  [[nodiscard]] virtual size_t used_bytes() const = 0;

  virtual Allocation allocate(size_t bytes) = 0;
  virtual Allocation allocate_pinned(size_t bytes) = 0;
  virtual std::unique_ptr<Stream> make_stream() = 0;
  // Its work is scheduled ahead of what other streams have waiting.
  virtual std::unique_ptr<Stream> make_urgent_stream() = 0;
  virtual std::unique_ptr<Event> make_event() = 0;

 protected:
  Device(stepfuse_backend backend, int index);

 private:
  stepfuse_backend backend_;
  int index_;
  Context context_;
};

std::unique_ptr<Device> open_cpu();

// Why no GPU can be opened, or nothing if one can.
std::optional<std::string> why_no_gpu();
int gpu_count();
// Also makes the GPU this thread's current one.
std::unique_ptr<Device> open_gpu(int index);

}  // namespace trainer
