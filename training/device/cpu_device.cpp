#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>
#include <thread>

#include "common/error.h"
#include "device/device.h"

namespace trainer {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

// Reads a line such as "MemAvailable: 123 kB".
std::optional<size_t> proc_bytes(const char* path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (size_t kibibytes = 0; word == key && file >> kibibytes) return kibibytes * 1024;
  }
  return std::nullopt;
}

// A container's limit, which /proc/meminfo does not show.
size_t control_group_limit() {
  std::ifstream file("/sys/fs/cgroup/memory.max");
  size_t bytes = 0;
  return file >> bytes ? bytes : kUnlimited;
}

class CpuEvent final : public Event {
 public:
  void reach() { time_ = Clock::now(); }
  void synchronize() const override {}
  [[nodiscard]] double milliseconds_since(const Event& earlier) const override {
    const auto elapsed = time_ - dynamic_cast<const CpuEvent&>(earlier).time_;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  Clock::time_point time_;
};

class CpuStream final : public Stream {
 public:
  [[nodiscard]] void* handle() const override { return nullptr; }
  void copy(void* destination, const void* source, size_t bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void set_bytes(void* destination, uint8_t value, size_t bytes) noexcept override {
    std::memset(destination, value, bytes);
  }
  void record(Event& event) override { dynamic_cast<CpuEvent&>(event).reach(); }
  void wait(const Event& /*event*/) override {}
  void synchronize() override {}
  void stall(std::chrono::microseconds duration) override { std::this_thread::sleep_for(duration); }
};

class CpuDevice final : public Device {
 public:
  CpuDevice() : Device(STEPFUSE_BACKEND_CPU, 0) {}

  [[nodiscard]] std::string name() const override { return "CPU"; }
  [[nodiscard]] size_t available_bytes() const override {
    return std::min(proc_bytes("/proc/meminfo", "MemAvailable:").value_or(kUnlimited),
                    control_group_limit());
  }
  [[nodiscard]] size_t used_bytes() const override {
    return proc_bytes("/proc/self/status", "VmRSS:").value_or(0);
  }

  Allocation allocate(size_t bytes) override {
    Allocation memory(std::aligned_alloc(kAlignment, aligned_size(bytes)), std::free);
    if (!memory) fail("cannot allocate {} of host memory", byte_size_text(bytes));
    return memory;
  }
  Allocation allocate_pinned(size_t bytes) override { return allocate(bytes); }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CpuStream>(); }
  std::unique_ptr<Stream> make_urgent_stream() override { return make_stream(); }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CpuEvent>(); }
};

}  // namespace

std::unique_ptr<Device> open_cpu() { return std::make_unique<CpuDevice>(); }

}  // namespace trainer
