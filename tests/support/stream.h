// The few things that the tests need of a back end's own runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace stepfuse::test {

// Work is done in the order in which it is given. Failures are thrown as std::runtime_error.
class Stream {
 public:
  using Work = std::function<void()>;

  virtual ~Stream() = default;

  // What goes in stepfuse_launch::stream.
  virtual void* Handle() = 0;

  virtual std::byte* Allocate(int64_t bytes) = 0;
  virtual void Free(std::byte* address) = 0;
  virtual int64_t FreeBytes() = 0;

  // Either side may be host memory, which holds the result after Wait().
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;
  // Sets every bit, which is NaN in each float dtype.
  virtual void Poison(void* address, int64_t bytes) = 0;
  virtual void Wait() = 0;

  // Holds up the stream, but not the host, for long enough that work on another stream runs first.
  virtual void Stall() = 0;
  // Captures what `enqueue` puts on the stream without running it. The result replays it.
  virtual Work Capture(const Work& enqueue) = 0;
  // Runs `work` with another GPU current, where there is one, and throws if that has changed.
  virtual void FromAnotherDevice(const Work& work) = 0;
};

std::unique_ptr<Stream> MakeHostStream();
// A non-blocking stream on GPU 0. Defined only in a build with CUDA.
std::unique_ptr<Stream> MakeCudaStream();

}  // namespace stepfuse::test
