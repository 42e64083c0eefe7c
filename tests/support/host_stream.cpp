#include <unistd.h>

#include <cstring>
#include <new>

#include "support/stream.h"

namespace stepfuse::test {
namespace {

class HostStream final : public Stream {
 public:
  void* Handle() override { return nullptr; }

  std::byte* Allocate(int64_t bytes) override {
    return static_cast<std::byte*>(operator new(bytes, kAlignment));
  }
  void Free(std::byte* address) override { operator delete(address, kAlignment); }
  int64_t FreeBytes() override { return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE); }

  void Copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }
  void Poison(void* address, int64_t bytes) override { std::memset(address, 0xff, bytes); }
  void Wait() override {}

  void Stall() override {}
  Work Capture(const Work& enqueue) override { return enqueue; }
  void FromAnotherDevice(const Work& work) override { work(); }

 private:
  static constexpr std::align_val_t kAlignment{256};  // as cudaMalloc's
};

}  // namespace

std::unique_ptr<Stream> MakeHostStream() { return std::make_unique<HostStream>(); }

}  // namespace stepfuse::test
