// A tile with its channels last: a strip of them, with a row for each position. Neighbouring
// threads take neighbouring packets, and each keeps to its column, whose constants stay in
// registers.
#pragma once

#include "ops/norm/group_norm/tile.cuh"

namespace stepfuse::cuda {

template <class T, class Pass>
class ChannelsLastTile : public TileBase<T, Pass> {
  using Base = TileBase<T, Pass>;
  using Base::grid_;
  using Base::kCount;
  using Base::kInputs;

 public:
  static constexpr int kMaxThreads = kFewTileThreads;

  __device__ __forceinline__ ChannelsLastTile(const TileGrid& grid, const Pass& /*pass*/, int unit,
                                              int tile)
      : Base(grid, unit) {
    const auto [strips_passed, part] = grid.parts.divide(tile);
    const int passed = strips_passed * grid.group_segments;
    part_ = part;
    first_channel_ = this->run_group_ * grid.group_channels + passed;
    channels_ =
        min(this->groups * grid.group_segments, this->groups * grid.group_channels - passed);
    rows_ = min(grid.part_positions, grid.positions - part * grid.part_positions);
    const auto [row, column] = grid.columns.divide(threadIdx.x);
    column_ = column;
    row_ = row < grid.pass_rows && column * kCount < channels_ ? row : rows_;
  }

  __device__ __forceinline__ void load(const Pass& pass) const {
    unrolled<kInputs>([&](int input) {
      const T* const from = own_first(pass.inputs[input]);
      if (grid_.moves_packets) {
        walk<4>([&](int packet, int64_t offset) {
          copy_async(this->packets(input) + packet, from + offset);
        });
      } else {
        walk_elements(
            [&](int at, int64_t offset, int) { this->elements(input)[at] = from[offset]; });
      }
    });
    end_copy_batch();
  }

  __device__ __forceinline__ Segment segment() const {
    const int number = threadIdx.x;
    if (number >= channels_) return {};
    return {rows_, this->run_ * grid_.channels + first_channel_ + number, part_, number};
  }

  __device__ __forceinline__ void sum(TileEntry* entries) const {
    entries += column_ * kCount;
    Floats<kCount> origins{};
    if constexpr (Pass::kFindsOrigin) {
      // The median of three rows, so that no lone outlier is an origin.
      const auto sample = [&](int row) { return this->read_packet(row * grid_.columns + column_); };
      const auto a = sample(0), b = sample(rows_ / 2), c = sample(rows_ - 1);
      origins = generate<kCount>([&](int i) {
        return fmaxf(fminf(a(i)[0], b(i)[0]), fminf(fmaxf(a(i)[0], b(i)[0]), c(i)[0]));
      });
      if (row_ == 0) unrolled<kCount>([&](int i) { entries[i].task.origin = origins[i]; });
    } else {
      origins = generate<kCount>([&](int i) { return entries[i].task.origin; });
    }

    std::array<Floats<2>, kCount> sums{};
    walk<4>([&](int packet, int64_t /*offset*/) {
      const auto values = this->read_packet(packet);
      unrolled<kCount>([&](int i) { Pass::add(sums[i], values(i), origins[i]); });
    });
    // A warp's first lanes, one for each column, gather the sums of the rest.
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int distance = grid_.columns; distance < kWarp; distance *= 2) {
      unrolled<2 * kCount>([&](int i) {
        const float other = __shfl_down_sync(kWholeWarp, sums[i / 2][i % 2], distance);
        if (lane + distance < kWarp) sums[i / 2][i % 2] += other;
      });
    }
    if (lane >= grid_.columns) return;
    unrolled<kCount>(
        [&](int i) { warp_sums(threadIdx.x / kWarp)[column_ * kCount + i] = sums[i]; });
  }

  // This thread's segment's, after a barrier.
  __device__ __forceinline__ SegmentSums found(const TileEntry* entries) const {
    SegmentSums total{entries[threadIdx.x].task.origin, {}};
#pragma unroll 4
    for (int warp = 0; warp < kMaxThreads / kWarp; ++warp) {
      total.sums = Add{}(total.sums, warp_sums(warp)[threadIdx.x]);
    }
    return total;
  }

  __device__ __forceinline__ void map(const Rows& out, const TileEntry* entries) const {
    entries += column_ * kCount;
    T* const to = own_first(out);
    if (!grid_.moves_packets) {
      return walk_elements([&](int at, int64_t offset, int i) {
        to[offset] = narrow<T>(Pass::map(entries[i].coefficients, this->read_element(at)));
      });
    }
    std::array<float4, kCount> coefficients;
    unrolled<kCount>([&](int i) { coefficients[i] = entries[i].coefficients; });
    walk<4>([&](int packet, int64_t offset) {
      const auto values = this->read_packet(packet);
      *reinterpret_cast<Packet*>(to + offset) =
          pack<T>(generate<kCount>([&](int i) { return Pass::map(coefficients[i], values(i)); }));
    });
  }

 private:
  // For each channel. They follow the inputs.
  __device__ Floats<2>* warp_sums(int warp) const {
    void* const sums = this->packets(kInputs) + warp * grid_.columns * (kCount / 2);
    return static_cast<Floats<2>*>(__builtin_assume_aligned(sums, sizeof(Packet)));
  }

  __device__ T* own_first(const Rows& tensor) const {
    const int64_t position = part_ * grid_.part_positions + row_;
    return tensor.pointer<T>(this->run_) + position * grid_.channels +
           (first_channel_ + column_ * kCount);
  }

  // Calls body(the packet in shared memory, its offset from this thread's first).
  template <int kUnrolled, class Body>
  __device__ __forceinline__ void walk(const Body& body) const {
    const int step = grid_.pass_rows * grid_.columns;
    const int64_t stride = int64_t{grid_.pass_rows} * grid_.channels;
    const int end = row_ < rows_ ? rows_ * grid_.columns : 0;
    int64_t offset = 0;
#pragma unroll kUnrolled
    for (int packet = threadIdx.x; packet < end; packet += step, offset += stride) {
      body(packet, offset);
    }
  }

  // The same for each element, with its lane.
  template <class Body>
  __device__ __forceinline__ void walk_elements(const Body& body) const {
    const int count = min(channels_ - column_ * kCount, kCount);
    walk<1>([&](int packet, int64_t offset) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) body(packet * kCount + i, offset + i, i);
    });
  }

  int first_channel_;  // in the sample
  int channels_;
  int part_;
  int rows_;
  // This thread's first packet. The row is beyond the tile if it has none.
  int row_;
  int column_;
};

}  // namespace stepfuse::cuda
