#include "support/memory.h"

#include <bit>
#include <cstring>
#include <stdexcept>

namespace stepfuse::test {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kGuardBytes = 1024;

// A NaN in every float dtype, and as an index neither valid nor -1.
constexpr uint64_t kUnwritten = 0xffa5ffa5ffa5ffa5;

// The sizes are spelled out so that each copy compiles to one move.
void CopyElement(void* to, const void* from, int64_t size) {
  if (size == 2) {
    std::memcpy(to, from, 2);
  } else if (size == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, size);
  }
}

}  // namespace

bool Memory::Buffer::Holds(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(block.get()) <
         after.size();
}

bool Memory::Buffer::HoldsAny(const Tensors& views) const {
  return std::any_of(views.begin(), views.end(),
                     [this](const Tensor& view) { return Holds(view.data); });
}

size_t Memory::IndexOfBuffer(const void* address) const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].Holds(address)) return i;
  }
  throw std::logic_error("the tensor belongs to another test case");
}

const std::byte* Memory::HostAddress(const Tensor& view, Moment moment) const {
  const Buffer& buffer = buffers_[IndexOfBuffer(view.data)];
  const Bytes& bytes = moment == Moment::kBefore ? buffer.before : buffer.after;
  if (bytes.empty()) throw std::logic_error("the tensor was made after the last call");
  return bytes.data() + buffer.OffsetOf(view);
}

std::byte* Memory::Allocate(int64_t bytes) {
  Buffer& buffer = buffers_.emplace_back();
  buffer.after.resize((bytes + 2 * kGuardBytes + 7) / 8 * 8);
  for (size_t i = 0; i < buffer.after.size(); i += 8) std::memcpy(&buffer.after[i], &kUnwritten, 8);
  buffer.block = device_.Allocate(buffer.after.size());
  return buffer.block.get() + kGuardBytes;
}

void Memory::Write(const Tensor& view, const Values& values) {
  if (std::ssize(values) != Count(view)) throw std::logic_error("values do not fit the tensor");
  if (values.empty()) return;
  Buffer& buffer = buffers_[IndexOfBuffer(view.data)];
  std::byte* const start = buffer.after.data() + buffer.OffsetOf(view);
  const int64_t size = SizeOf(view.dtype);
  const double* next = values.data();
  ForEachRun(view, [&](int64_t offset, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t bits = Encode(view.dtype, *next++);
      CopyElement(start + offset + i * size, &bits, size);
    }
  });
}

Values Memory::Read(const Tensor& view, Moment moment) const {
  Values values(Count(view));
  if (values.empty()) return values;
  const std::byte* const start = HostAddress(view, moment);
  const int64_t size = SizeOf(view.dtype);
  double* next = values.data();
  ForEachRun(view, [&](int64_t offset, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      // Loading a whole word is safe because a guard follows every buffer.
      uint64_t bits = 0;
      std::memcpy(&bits, start + offset + i * size, sizeof bits);
      *next++ = Decode(view.dtype, bits);
    }
  });
  return values;
}

Bytes Memory::ReadBits(const Tensor& view, Moment moment) const {
  Bytes bits;
  if (Count(view) == 0) return bits;
  const std::byte* const start = HostAddress(view, moment);
  ForEachRun(view, [&](int64_t offset, int64_t count) {
    bits.insert(bits.end(), start + offset, start + offset + count * SizeOf(view.dtype));
  });
  return bits;
}

bool Memory::IsUnwritten(const Tensor& view, int64_t index) const {
  const std::byte* address = HostAddress(view, Moment::kAfter);
  const int64_t size = SizeOf(view.dtype);
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    address += index % view.shape[dim] * view.strides[dim] * size;
    index /= view.shape[dim];
  }
  return size > 1 && std::memcmp(address, &kUnwritten, size) == 0;
}

void Memory::BeginCall() {
  for (Buffer& buffer : buffers_) buffer.before = buffer.after;
}

void Memory::Rewind() {
  for (Buffer& buffer : buffers_) {
    if (!buffer.before.empty()) buffer.after = buffer.before;
  }
}

void Memory::Upload(const std::optional<Tensors>& only) {
  for (Buffer& buffer : buffers_) {
    if (only && !buffer.HoldsAny(*only)) continue;
    device_.stream().Copy(buffer.block.get(), buffer.before.data(), buffer.before.size());
  }
}

void Memory::Download(const std::optional<Tensors>& only) {
  for (Buffer& buffer : buffers_) {
    if (only && !buffer.HoldsAny(*only)) continue;
    device_.stream().Copy(buffer.after.data(), buffer.block.get(), buffer.after.size());
  }
  device_.stream().Wait();
}

void Memory::Poison() {
  for (Buffer& buffer : buffers_) device_.stream().Poison(buffer.block.get(), buffer.after.size());
  device_.stream().Wait();
}

// A copy from pageable memory may wait for the stream, so the data is staged on the device first.
void Memory::UploadLate() {
  Stream& stream = device_.stream();
  for (Buffer& buffer : buffers_) {
    buffer.staging = device_.Allocate(buffer.before.size());
    stream.Copy(buffer.staging.get(), buffer.before.data(), buffer.before.size());
  }
  Poison();
  stream.Stall();
  for (Buffer& buffer : buffers_) {
    stream.Copy(buffer.block.get(), buffer.staging.get(), buffer.before.size());
  }
}

const std::byte* Memory::FindStrayWrite(const Tensors& outputs) const {
  for (const Buffer& buffer : buffers_) {
    Bytes allowed;
    for (const Tensor& view : outputs) {
      if (!buffer.Holds(view.data)) continue;
      if (allowed.empty()) allowed = buffer.before;
      ForEachRun(view, [&](int64_t offset, int64_t count) {
        offset += buffer.OffsetOf(view);
        std::memcpy(&allowed[offset], &buffer.after[offset], count * SizeOf(view.dtype));
      });
    }
    const Bytes& want = allowed.empty() ? buffer.before : allowed;
    if (std::memcmp(want.data(), buffer.after.data(), want.size()) == 0) continue;
    const auto first = std::mismatch(want.begin(), want.end(), buffer.after.begin()).first;
    return buffer.block.get() + (first - want.begin());
  }
  return nullptr;
}

bool Memory::InSameBuffer(const void* a, const void* b) const {
  return buffers_[IndexOfBuffer(a)].Holds(b);
}

Workspace::Workspace(Device& device, int64_t bytes, int64_t misalignment)
    : device_(&device), bytes_(bytes) {
  const int64_t total_bytes = misalignment + bytes + 2 * kGuardBytes;
  block_ = device.Allocate(total_bytes);
  start_ = block_.get() + kGuardBytes + misalignment;
  device.stream().Poison(block_.get(), total_bytes);
}

stepfuse_launch Workspace::Launch() const {
  stepfuse_launch launch = device_->Launch();
  launch.workspace = bytes_ > 0 ? start_ : nullptr;
  launch.workspace_bytes = bytes_;
  return launch;
}

bool Workspace::GuardsAreIntact() const {
  Bytes guards(2 * kGuardBytes);
  device_->stream().Copy(guards.data(), start_ - kGuardBytes, kGuardBytes);
  device_->stream().Copy(guards.data() + kGuardBytes, start_ + bytes_, kGuardBytes);
  device_->stream().Wait();
  return guards == Bytes(guards.size(), std::byte{0xff});
}

}  // namespace stepfuse::test
