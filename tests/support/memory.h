// One test case's device memory, between guards, with host copies from before and after a call.
#pragma once

#include <optional>

#include "support/device.h"
#include "support/view.h"

namespace stepfuse::test {

using Bytes = std::vector<std::byte>;
using Tensors = std::vector<Tensor>;

enum class Moment { kBefore, kAfter };

class Memory {
 public:
  explicit Memory(Device& device) : device_(device) {}

  // A buffer that holds, like its guards, a NaN that no arithmetic makes.
  std::byte* Allocate(int64_t bytes);
  void Release() { buffers_.clear(); }

  // These three work on the host copies. What is written is there for the next call.
  void Write(const Tensor& view, const Values& values);
  Values Read(const Tensor& view, Moment moment) const;
  Bytes ReadBits(const Tensor& view, Moment moment) const;
  // Whether the `index`th element still holds what Allocate put there.
  bool IsUnwritten(const Tensor& view, int64_t index) const;

  // Makes the present state the one from before the call.
  void BeginCall();
  // Goes back to the state from before the call.
  void Rewind();

  // Upload sends the state from before the call, and Download fetches the one after it. Given
  // views, they move only the buffers that hold them.
  void Upload(const std::optional<Tensors>& only = {});
  void Download(const std::optional<Tensors>& only = {});
  // Leaves only NaN on the device.
  void Poison();
  // Uploads so that the data arrives after a stall: work on any other stream finds NaN.
  void UploadLate();

  // The device address of a byte that the call changed outside the elements of `outputs`, or null.
  const std::byte* FindStrayWrite(const Tensors& outputs) const;
  bool InSameBuffer(const void* a, const void* b) const;

 private:
  struct Buffer {
    bool Holds(const void* address) const;
    bool HoldsAny(const Tensors& views) const;
    int64_t OffsetOf(const Tensor& view) const { return AddressOf(view) - block.get(); }

    Block block;
    Block staging;
    Bytes before;
    Bytes after;
  };

  size_t IndexOfBuffer(const void* address) const;
  const std::byte* HostAddress(const Tensor& view, Moment moment) const;

  Device& device_;
  std::vector<Buffer> buffers_;
};

// Scratch for a call: full of NaN, between guards, and never copied to the host.
class Workspace {
 public:
  Workspace(Device& device, int64_t bytes, int64_t misalignment);

  // The device's launch with this workspace.
  stepfuse_launch Launch() const;
  bool GuardsAreIntact() const;
  int64_t bytes() const { return bytes_; }

 private:
  Device* device_;
  int64_t bytes_;
  Block block_;
  std::byte* start_;
};

}  // namespace stepfuse::test
