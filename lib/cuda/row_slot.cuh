// A slot is one thread's packet of a row: what a row kernel's arithmetic sees.
#pragma once

#include <array>

#include "cuda/packet.cuh"

namespace stepfuse::cuda {

// Which columns a slot holds. Aligned, they are adjacent and all exist. Otherwise each element is
// moved on its own, so they lie a team apart, which keeps each access of a warp contiguous.
template <class T, bool kAligned>
struct SlotColumns {
  static constexpr int kCount = kLanes<T>;

  int first;
  int team_threads;
  int width;

  __device__ int column(int lane) const { return first + lane * (kAligned ? 1 : team_threads); }
  __device__ bool has(int lane) const { return kAligned || column(lane) < width; }

  // Calls body(lane) for each lane that has a column.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    unrolled<kCount>([&](int lane) {
      if (has(lane)) body(lane);
    });
  }

  // Over the lanes that have a column. Adding slot by slot keeps a thread's serial sum short.
  __device__ __forceinline__ float sum(const Floats<kCount>& values) const {
    float total = values[0];
    each([&](int lane) {
      if (lane > 0) total += values[lane];
    });
    return total;
  }

  // Lanes beyond the row are 0.
  __device__ __forceinline__ Packet load(const T* row) const {
    if constexpr (kAligned) {
      return *reinterpret_cast<const Packet*>(row + first);
    } else {
      std::array<T, kCount> elements{};
      each([&](int lane) { elements[lane] = row[column(lane)]; });
      return bit_cast<Packet>(elements);
    }
  }

  __device__ __forceinline__ void store(T* row, Packet packet) const {
    if constexpr (kAligned) {
      *reinterpret_cast<Packet*>(row + first) = packet;
    } else {
      const auto elements = bit_cast<std::array<T, kCount>>(packet);
      each([&](int lane) { row[column(lane)] = elements[lane]; });
    }
  }
};

template <class T, bool kAligned, bool kStaged>
struct Slot : SlotColumns<T, kAligned> {
  using Element = T;
  using Lanes = Floats<kLanes<T>>;
  using Columns = SlotColumns<T, kAligned>;
  using Columns::kCount;

  int64_t row;
  // The inputs' packets, `packet_step` apart: in shared memory if staged, and otherwise registers.
  const Packet* packets;
  int packet_step;
  // Staged: this slot's sums in shared memory. Otherwise: the block's row of partial sums.
  void* sums;

  __device__ __forceinline__ Lanes input(int index) const {
    return unpack<T>(packets[index * packet_step]);
  }

  template <class Value>
  __device__ __forceinline__ static Lanes map(const Value& value) {
    return generate<kCount>(value);
  }

  __device__ __forceinline__ static Lanes rounded(const Lanes& values) {
    return cuda::rounded<T>(values);
  }

  // This slot's columns of a parameter, which is T or F32.
  __device__ __forceinline__ Lanes parameter(const Values& values) const {
    if constexpr (kAligned) {
      return load_parameter<T>(values, this->first);
    } else {
      if (values.dtype != DType::kF32) return unpack<T>(this->load(static_cast<T*>(values.data)));
      const auto* floats = static_cast<const float*>(values.data);
      return map([&](int i) { return this->has(i) ? floats[this->column(i)] : 0; });
    }
  }

  __device__ __forceinline__ void store(const Rows& out, const Lanes& values) const {
    Columns::store(out.pointer<T>(row), pack<T>(values));
  }

  // Adds to the `index`-th column sum. No other thread touches these columns of it.
  __device__ __forceinline__ void add_to_column_sum(int index, const Lanes& values) const {
    if constexpr (kStaged || kAligned) {
      unrolled<kCount / 4>([&](int part) {
        float4& sum = kStaged
                          ? static_cast<float4*>(sums)[(index * kCount / 4 + part) * packet_step]
                          : reinterpret_cast<float4*>(partial_row(index) + this->first)[part];
        const float4 old = sum;
        sum = {old.x + values[4 * part], old.y + values[4 * part + 1], old.z + values[4 * part + 2],
               old.w + values[4 * part + 3]};
      });
    } else {
      this->each([&](int i) { partial_row(index)[this->column(i)] += values[i]; });
    }
  }

 private:
  __device__ float* partial_row(int index) const {
    return static_cast<float*>(sums) + int64_t{index} * this->width;
  }
};

}  // namespace stepfuse::cuda
