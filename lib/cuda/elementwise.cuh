// The engine of operators that map elements to elements over a Layout, in any dtypes.
//
// A kernel names its inputs, which are the layout's first operands, and supplies
//   State begin() const;                                    once a thread
//   template <class Chunk> void operator()(const State&, const Chunk&) const;
// and optionally  bool idle() const,  true when the device finds that there is nothing to do.
#pragma once

#include <algorithm>
#include <array>

#include "core/layout.h"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace stepfuse::cuda {

// kCount adjacent elements of every operand, with those of the inputs already loaded.
template <size_t kOperands, int kInputs, int kCount>
struct Chunk {
  using Access = AnyPacket<kCount>;
  static constexpr int kLanes = kCount;

  int64_t index;  // of the first element, in row-major order
  std::array<Values, kOperands> operands;
  std::array<Packet, kInputs == 0 ? 1 : kInputs> packets;

  __device__ Floats<kCount> input(int operand) const {
    return Access::to_floats(operands[operand].dtype, packets[operand]);
  }
  __device__ void store(int operand, const Floats<kCount>& values) const {
    if (operands[operand]) Access::store_floats(operands[operand], values);
  }
  __device__ void store_bits(int operand, Packet packet) const {
    Access::store(operands[operand], packet);
  }
};

inline constexpr int kElementwiseThreads = 256;
inline constexpr int kChunksPerThread = 2;
inline constexpr int kChunksPerBlock = kElementwiseThreads * kChunksPerThread;

template <class Kernel, size_t kOperands, int kCount, bool kFlat>
__global__ void __launch_bounds__(kElementwiseThreads)
    elementwise_kernel(const __grid_constant__ Kernel kernel,
                       const __grid_constant__ Layout<kOperands> layout, int64_t first,
                       int64_t end) {
  await_earlier_kernels();
  if constexpr (requires { kernel.idle(); }) {
    if (kernel.idle()) return;
  }
  std::array<Chunk<kOperands, Kernel::kInputs, kCount>, kChunksPerThread> chunks;
  unrolled<kChunksPerThread>([&](int i) {
    auto& chunk = chunks[i];
    const int64_t block = blockIdx.x;
    chunk.index =
        first + (block * kChunksPerBlock + i * kElementwiseThreads + threadIdx.x) * kCount;
    typename Layout<kOperands>::Offsets offsets;
    if constexpr (kFlat) {
      unrolled<kOperands>([&](int operand) { offsets[operand] = chunk.index; });
    } else {
      offsets = layout.offsets(chunk.index);
    }
    unrolled<kOperands>([&](int operand) {
      const Values values = chunk.operands[operand] = layout.operand(operand, offsets[operand]);
      if (operand >= Kernel::kInputs) return;
      const bool present = values && chunk.index < end;
      chunk.packets[operand] = present ? AnyPacket<kCount>::load(values) : Packet{};
    });
  });
  const auto state = kernel.begin();
  unrolled<kChunksPerThread>([&](int i) {
    if (chunks[i].index < end) kernel(state, chunks[i]);
  });
}

// The widest packet that every operand allows, but for a ragged end at rank 1.
template <size_t kOperands>
int packet_lanes(const Layout<kOperands>& layout) {
  int lanes = 8;
  for (size_t i = 0; i < kOperands; ++i) {
    const Values& operand = layout.operands[i];
    if (operand && operand.stride != 1) return 1;
    int64_t outer_strides = 0;
    for (int dim = 1; dim < layout.rank; ++dim) outer_strides |= layout.strides[dim][i];
    lanes = std::min(lanes, any_packet_lanes(layout.rank == 1 ? 0 : layout.sizes[0],
                                             {{operand.data, operand.dtype, outer_strides}}));
  }
  return lanes;
}

template <size_t kOperands, class Kernel>
void run_elementwise(const CudaCall& call, const Layout<kOperands>& layout, const Kernel& kernel) {
  const auto run_range = [&](int lanes, int64_t first, int64_t end) {
    const int64_t most = kMaxGridBlocks * kChunksPerBlock;
    for (; first < end; first += most * lanes) {
      const int64_t chunks = std::min((end - first) / lanes, most);
      const LaunchShape shape{static_cast<unsigned>(ceil_div(chunks, kChunksPerBlock)),
                              kElementwiseThreads};
      dispatch_lanes(lanes, [&]<int kCount>(std::integral_constant<int, kCount>) {
        constexpr bool kPacked = kCount != 1;
        auto* function = elementwise_kernel<Kernel, kOperands, kCount, false>;
        if (layout.rank == 1) function = elementwise_kernel<Kernel, kOperands, kCount, kPacked>;
        launch(call, function, shape, kernel, layout, first, end);
      });
    }
  };
  const int lanes = packet_lanes(layout);
  const int64_t in_packets = layout.count() / lanes * lanes;
  run_range(lanes, 0, in_packets);
  run_range(1, in_packets, layout.count());
}

// For kernels with nothing to prepare.
struct Stateless {
  struct State {};
  __device__ State begin() const { return {}; }
};

}  // namespace stepfuse::cuda
