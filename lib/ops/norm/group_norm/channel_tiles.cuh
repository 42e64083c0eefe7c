// Passes over [batch, channels, positions] in either layout that fill the GPU whatever the shape. A
// thread keeps to one part of the positions and to one channel, or, channels last, to one packet of
// channels, so what it needs for each channel stays in registers.
//
// A pass is a struct with
//   auto inputs() const;                                       an array of Rows
//   Channel channel(int64_t sample, int index) const;          its state for one channel
// and, to sum,   void add(Channel&, values) const  and  Channel::sums(), and optionally
//                Channel::settle(), which is called after at most 32 values
// or, to map,    float map(const Channel&, values) const
// where `values` holds one element of each input.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/reduce.cuh"
#include "ops/norm/group_norm/op.h"

namespace stepfuse::cuda {

inline constexpr int kTileThreads = 256;

struct ChannelTiles {
  GroupShape shape;
  int packet;  // elements
  // Channels first, `lanes` threads share a part. Channels last, `lanes` threads take neighbouring
  // packets of channels, and the rest of the block shares their part.
  int lanes;
  int64_t part_positions;
  int64_t parts;
  int64_t channel_blocks;

  ChannelTiles(const GroupShape& of, std::initializer_list<Rows> tensors) : shape(of) {
    const int64_t inner = shape.channels_last ? shape.channels : shape.positions;
    packet = any_packet_lanes(inner, tensors);
    const auto packets = static_cast<uint64_t>(inner / packet);
    lanes = static_cast<int>(std::min<uint64_t>(std::bit_ceil(packets), kWarp));
    part_positions = shape.least_part() * (shape.channels_last ? kWarp / lanes : 1);
    parts = ceil_div(shape.positions, part_positions);
    channel_blocks = ceil_div(shape.channels / packet, lanes);
  }

  unsigned blocks() const {
    const int64_t count =
        shape.channels_last ? shape.batch * parts * channel_blocks
                            : ceil_div(shape.batch * shape.channels * parts, kTileThreads / lanes);
    if (count > kMaxGridBlocks)
      unsupported(Fault::kShape, "x", " has more channels than one launch can cover");
    return static_cast<unsigned>(count);
  }
};

template <class Channel>
__device__ __forceinline__ void settle(Channel& channel) {
  if constexpr (requires { channel.settle(); }) channel.settle();
}

template <class Pass, int kCount, bool kChannelsLast>
class TileThread {
 public:
  static constexpr int kChannels = kChannelsLast ? kCount : 1;
  using Channel = decltype(std::declval<Pass>().channel(0, 0));

  __device__ __forceinline__ TileThread(const ChannelTiles& tiles, const Pass& pass)
      : tiles_(tiles), pass_(pass) {
    const GroupShape& shape = tiles.shape;
    const int lane = threadIdx.x % tiles.lanes;
    const int team = threadIdx.x / tiles.lanes;
    const int teams = kTileThreads / tiles.lanes;
    int64_t rest = kChannelsLast ? blockIdx.x : int64_t{blockIdx.x} * teams + team;
    const auto take = [&](int64_t size) {
      const int64_t digit = rest % size;
      rest /= size;
      return digit;
    };
    if constexpr (kChannelsLast)
      first_channel_ = (take(tiles.channel_blocks) * tiles.lanes + lane) * kCount;
    part_ = take(tiles.parts);
    if constexpr (!kChannelsLast) first_channel_ = take(shape.channels);
    sample_ = rest;
    live_ = sample_ < shape.batch && first_channel_ < shape.channels;
    position_ = part_ * tiles.part_positions + (kChannelsLast ? team : lane * kCount);
    position_step_ = kChannelsLast ? teams : tiles.lanes * kCount;
    if (!live_) return;
    unrolled<kChannels>([&](int i) { channels_[i] = pass.channel(sample_, first_channel_ + i); });
  }

  // Writes this part's sums for each channel to out[sample, channel, part].
  template <class Sums>
  __device__ __forceinline__ void sum(Sums* out) {
    int packets = 0;
    walk([&](int64_t /*offset*/, const auto& values) {
      unrolled<kCount>([&](int i) { pass_.add(channels_[i % kChannels], values(i)); });
      // Channels last, a thread has only 32 values of a channel in all.
      if (!kChannelsLast && ++packets % (32 / kCount) == 0) settle(channels_[0]);
    });
    out += (sample_ * tiles_.shape.channels + first_channel_) * tiles_.parts + part_;
    if constexpr (kChannelsLast) {
      __shared__ Sums shares[kChannels][kTileThreads];
      unrolled<kChannels>([&](int i) { shares[i][threadIdx.x] = channels_[i].sums(); });
      __syncthreads();
      // Team i adds up everyone's share of its lane's channel i.
      const int i = threadIdx.x / tiles_.lanes;
      if (!live_ || i >= kChannels) return;
      Sums total{};
      for (int thread = threadIdx.x % tiles_.lanes; thread < kTileThreads; thread += tiles_.lanes) {
        total = Add{}(total, shares[i][thread]);
      }
      out[i * tiles_.parts] = total;
    } else {
      const Sums total = reduce_lanes(channels_[0].sums(), tiles_.lanes, Add{});
      if (live_ && threadIdx.x % tiles_.lanes == 0) *out = total;
    }
  }

  __device__ __forceinline__ void map(const Rows& out) const {
    walk([&](int64_t offset, const auto& values) {
      Access::store_floats(out[sample_].from(offset), generate<kCount>([&](int i) {
                             return pass_.map(channels_[i % kChannels], values(i));
                           }));
    });
  }

 private:
  using Access = AnyPacket<kCount>;
  static constexpr int kInputs = std::tuple_size_v<decltype(std::declval<Pass>().inputs())>;
  static constexpr int kBatch = 4 / kInputs;

  // Calls body(offset in the sample, values) for each packet; values(i) is its i-th elements.
  template <class Body>
  __device__ __forceinline__ void walk(const Body& body) const {
    const GroupShape& shape = tiles_.shape;
    const auto inputs = pass_.inputs();
    const int64_t end = live_ ? min((part_ + 1) * tiles_.part_positions, shape.positions) : 0;
    const auto offset = [&](int64_t position) {
      return kChannelsLast ? position * shape.channels + first_channel_
                           : first_channel_ * shape.positions + position;
    };
    for (int64_t first = position_; first < end; first += kBatch * position_step_) {
      Packet packets[kBatch][kInputs] = {};
      unrolled<kBatch>([&](int b) {
        const int64_t position = first + b * position_step_;
        if (position >= end) return;
        unrolled<kInputs>([&](int j) {
          packets[b][j] = Access::load(inputs[j][sample_].from(offset(position)));
        });
      });
      unrolled<kBatch>([&](int b) {
        const int64_t position = first + b * position_step_;
        if (position >= end) return;
        std::array<Floats<kCount>, kInputs> floats;
        unrolled<kInputs>(
            [&](int j) { floats[j] = Access::to_floats(inputs[0].dtype, packets[b][j]); });
        body(offset(position),
             [&](int i) { return generate<kInputs>([&](int j) { return floats[j][i]; }); });
      });
    }
  }

  const ChannelTiles& tiles_;
  const Pass& pass_;
  int64_t sample_;
  int64_t first_channel_;
  int64_t part_;
  int64_t position_;
  int position_step_;
  bool live_;
  std::array<Channel, kChannels> channels_{};
};

template <class Thread, class Pass, class Out>
__global__ void __launch_bounds__(kTileThreads)
    tile_kernel(const __grid_constant__ ChannelTiles tiles, const __grid_constant__ Pass pass,
                Out out) {
  await_earlier_kernels();
  if constexpr (std::is_same_v<Out, Rows>) {
    Thread(tiles, pass).map(out);
  } else {
    Thread(tiles, pass).sum(out);
  }
}

// Maps to `out` if that is Rows, and otherwise sums into it.
template <class Pass, class Out>
void run_tiles(const CudaCall& call, const ChannelTiles& tiles, const Pass& pass, Out out) {
  if (tiles.shape.empty()) return;
  dispatch_lanes(tiles.packet, [&]<int kCount>(std::integral_constant<int, kCount>) {
    auto* kernel = tile_kernel<TileThread<Pass, kCount, false>, Pass, Out>;
    if (tiles.shape.channels_last) kernel = tile_kernel<TileThread<Pass, kCount, true>, Pass, Out>;
    launch(call, kernel, {tiles.blocks(), kTileThreads}, tiles, pass, out);
  });
}

}  // namespace stepfuse::cuda
