#include "device/arena.h"

#include <utility>

namespace trainer {

Buffer::Buffer(const Tensor& view, std::function<void()> on_release)
    : Tensor(view), on_release_(std::move(on_release)) {}

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  if (this == &other) return *this;
  release();
  std::swap<Tensor>(*this, other);
  on_release_.swap(other.on_release_);
  return *this;
}

Buffer Buffer::viewed_as(const Tensor& view) && {
  Tensor::operator=(view);
  return std::move(*this);
}

void Buffer::release() noexcept {
  if (on_release_) on_release_();
  on_release_ = nullptr;
  Tensor::operator=(Tensor());
}

}  // namespace trainer
