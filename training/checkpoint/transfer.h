#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "common/tensor.h"
#include "device/device.h"
#include "distributed/team.h"

namespace trainer {

// The most that is moved or checksummed between two renewals of a rank's deadline.
inline constexpr size_t kTransferChunkBytes = size_t{16} << 20U;

// Moves dense tensors between the device and the host through one small buffer. Each chunk renews
// the rank's deadline, so a slow disk is not taken for a stalled rank.
class Transfer {
 public:
  Transfer(Device& device, Stream& stream, Team& team, std::string activity);

  void download(const Tensor& source, const std::function<void(std::string_view)>& on_chunk);
  void upload(std::string_view bytes, const Tensor& destination);

 private:
  Stream& stream_;
  Team& team_;
  std::string activity_;
  Allocation staging_;
};

}  // namespace trainer
