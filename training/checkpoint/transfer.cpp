#include "checkpoint/transfer.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace trainer {

Transfer::Transfer(Device& device, Stream& stream, Team& team, std::string activity)
    : stream_(stream),
      team_(team),
      activity_(std::move(activity)),
      staging_(device.allocate_pinned(kTransferChunkBytes)) {
  team_.begin(activity_);
}

void Transfer::download(const Tensor& source,
                        const std::function<void(std::string_view)>& on_chunk) {
  for (size_t done = 0; done < source.bytes(); done += kTransferChunkBytes) {
    const size_t count = std::min(kTransferChunkBytes, source.bytes() - done);
    stream_.copy(staging_.get(), static_cast<const char*>(source.data) + done, count);
    stream_.synchronize();
    on_chunk({static_cast<const char*>(staging_.get()), count});
    team_.begin(activity_);
  }
}

void Transfer::upload(std::string_view bytes, const Tensor& destination) {
  if (bytes.size() != destination.bytes()) throw std::logic_error("an upload has the wrong size");
  for (size_t done = 0; done < bytes.size(); done += kTransferChunkBytes) {
    const std::string_view chunk = bytes.substr(done, kTransferChunkBytes);
    std::memcpy(staging_.get(), chunk.data(), chunk.size());
    stream_.copy(static_cast<char*>(destination.data) + done, staging_.get(), chunk.size());
    stream_.synchronize();
    team_.begin(activity_);
  }
}

}  // namespace trainer
