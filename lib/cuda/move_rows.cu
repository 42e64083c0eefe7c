#include "core/move_rows.h"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace stepfuse {
namespace {

template <int kCount>
struct MovePacket {
  MoveRows move;
  int64_t row_packets;

  __device__ void operator()(int64_t packet) const {
    using Access = cuda::AnyPacket<kCount>;
    const int64_t row = packet / row_packets;
    const int64_t column = (packet - row * row_packets) * kCount;
    const MoveRows::Origin origin = move.origin(row);
    if (origin.invalid && column == 0) raise_counter(move.invalid_count);
    auto values = origin.values ? Access::load_floats(origin.values.from(column))
                                : cuda::generate<kCount>([&](int) { return origin.constant; });
    cuda::unrolled<kCount>([&](int i) { values[i] *= move.scale; });
    const Values out = move.out[row].from(column);
    if (move.accumulate) {
      const auto old = Access::load_floats(out);
      cuda::unrolled<kCount>([&](int i) { values[i] += old[i]; });
    }
    Access::store_floats(out, values);
  }
};

}  // namespace

void run(CudaCall call, const MoveRows& move) {
  const int lanes = cuda::any_packet_lanes(move.width, {move.source, move.out});
  const int64_t row_packets = move.width / lanes;
  cuda::dispatch_lanes(lanes, [&]<int kCount>(std::integral_constant<int, kCount>) {
    cuda::for_each_index(call, move.rows * row_packets, MovePacket<kCount>{move, row_packets});
  });
}

}  // namespace stepfuse
