// A slot is one thread's packet of a row: what a row kernel's arithmetic sees.
#pragma once

#include <array>

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace stepfuse::cuda {

// Row numbers and strides fit 32 bits, which makes an address three instructions rather than eight.
template <class T>
__device__ __forceinline__ T* element_at(const Rows& rows, unsigned row, unsigned column) {
  return static_cast<T*>(rows.data) + (uint64_t{row} * static_cast<unsigned>(rows.stride) + column);
}

// In an aligned row a slot's columns are adjacent and all exist. Otherwise each element is moved on
// its own, so a gang of neighbouring lanes shares a run of columns, a gang's size apart, which
// keeps each access contiguous.
enum class Gang {
  kNone,       // aligned
  kWholeWarp,  // its size is a constant, which saves an address for each element
  kTeam,       // less than a warp
  kPeeled,     // aligned, once the few elements before and after its whole packets are peeled off
  kSingle,     // one of those elements
};

constexpr bool has_whole_packets(Gang gang) { return gang == Gang::kNone || gang == Gang::kPeeled; }

// Whether each of these rows starts at the same place in a packet as the other's row does. True of
// a view that was not given.
inline bool is_in_step(const Rows& rows, const Rows& other) {
  const int64_t apart = static_cast<char*>(rows.data) - static_cast<char*>(other.data);
  return !rows ||
         (apart | (rows.stride - other.stride) * size_of(rows.dtype)) % sizeof(Packet) == 0;
}

// Which columns a slot holds.
template <class T, Gang kGang>
struct SlotColumns {
  static constexpr bool kAligned = has_whole_packets(kGang);
  static constexpr int kCount = kGang == Gang::kSingle ? 1 : kLanes<T>;
  using Element = T;
  using Lanes = Floats<kCount>;

  int first;
  int gang;
  int width;

  __device__ int offset(int lane) const { return lane * gang; }
  __device__ int column(int lane) const { return first + offset(lane); }
  __device__ bool has(int lane) const {
    return kAligned || lane == 0 || offset(lane) < width - first;
  }
  // False only if the slot cannot hold this column.
  __device__ bool spans(int wanted) const {
    return static_cast<unsigned>(wanted - first) < static_cast<unsigned>(offset(kCount));
  }

  template <class Value>
  __device__ __forceinline__ static Lanes map(const Value& value) {
    return generate<kCount>(value);
  }

  // Calls body(lane) for each lane that has a column.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    unrolled<kCount>([&](int lane) {
      if (has(lane)) body(lane);
    });
  }

  // Over the lanes that have a column. Adding slot by slot keeps a thread's serial sum short.
  __device__ __forceinline__ float sum(const Lanes& values) const {
    float total = values[0];
    each([&](int lane) {
      if (lane > 0) total += values[lane];
    });
    return total;
  }

  // The values, with `hidden` in the columns from `visible` on.
  __device__ __forceinline__ Lanes masked(const Lanes& values, int visible, float hidden) const {
    if (visible == width || column(kCount - 1) < visible) return values;
    return map([&](int lane) { return column(lane) < visible ? values[lane] : hidden; });
  }

  // These take the address of the slot's first column.

  __device__ __forceinline__ Packet load(const T* from) const {
    if constexpr (kAligned) {
      return *reinterpret_cast<const Packet*>(from);
    } else {
      std::array<T, kLanes<T>> elements{};
      each([&](int lane) { elements[lane] = from[offset(lane)]; });
      return bit_cast<Packet>(elements);
    }
  }

  __device__ __forceinline__ void store(T* to, Packet packet) const {
    if constexpr (kAligned) {
      *reinterpret_cast<Packet*>(to) = packet;
    } else {
      const auto elements = bit_cast<std::array<T, kLanes<T>>>(packet);
      each([&](int lane) { to[offset(lane)] = elements[lane]; });
    }
  }

  // These take the start of a row of floats, or a parameter, which is T or F32.

  __device__ __forceinline__ Lanes load_floats(const float* row) const {
    if constexpr (kGang != Gang::kNone)
      return gather(row + first);
    else
      return gather(static_cast<const float*>(__builtin_assume_aligned(row + first, 16)));
  }

  __device__ __forceinline__ void store_floats(float* row, const Lanes& values) const {
    if constexpr (kAligned) {
      unrolled<kCount / 4>([&](int i) {
        reinterpret_cast<float4*>(row + first)[i] = {values[4 * i], values[4 * i + 1],
                                                     values[4 * i + 2], values[4 * i + 3]};
      });
    } else {
      each([&](int lane) { row[column(lane)] = values[lane]; });
    }
  }

  __device__ __forceinline__ Lanes parameter(const Values& values) const {
    if constexpr (kGang == Gang::kNone) {
      return load_parameter<T>(values, static_cast<unsigned>(first));
    } else {
      if (values.dtype == DType::kF32) return load_floats(static_cast<const float*>(values.data));
      return gather(static_cast<const T*>(values.data) + first);
    }
  }

  // One element of an optional parameter.
  __device__ __forceinline__ static float parameter_at(const Values& values, unsigned index,
                                                       float absent) {
    if (values.dtype == DType::kF32) return static_cast<const float*>(values.data)[index];
    return values ? widen(static_cast<const T*>(values.data)[index]) : absent;
  }

 private:
  template <class Stored>
  __device__ __forceinline__ Lanes gather(const Stored* from) const {
    return map([&](int lane) { return has(lane) ? widen(from[offset(lane)]) : 0; });
  }
};

// Lanes that have no column hold anything at all.
template <class T, size_t kInputs, Gang kGang, bool kStaged, class KeptView>
struct Slot : SlotColumns<T, kGang> {
  using Columns = SlotColumns<T, kGang>;
  using Columns::kAligned;
  using typename Columns::Lanes;

  unsigned row;
  // Each input: the address of its first column in shared memory if staged, or else its packet.
  std::array<std::conditional_t<kStaged, const T*, Packet>, kInputs> inputs;
  KeptView kept;

  __device__ __forceinline__ Lanes input(int index) const {
    if constexpr (!kStaged) {
      return unpack<T, Columns::kCount>(inputs[index]);
    } else if constexpr (kAligned) {
      return unpack<T>(this->load(inputs[index]));
    } else {
      return this->map([&](int i) { return widen(inputs[index][this->offset(i)]); });
    }
  }

  __device__ __forceinline__ static Lanes rounded(const Lanes& values) {
    return cuda::rounded<T>(values);
  }

  __device__ __forceinline__ void store(const Rows& out, const Lanes& values) const {
    Columns::store(element_at<T>(out, row, this->first), pack<T>(values));
  }

  // For kernels with column sums.
  __device__ __forceinline__ Lanes constants() const { return kept.constants(*this); }
  __device__ __forceinline__ void add_to_column_sum(int index, const Lanes& values) const {
    kept.add(*this, index, values);
  }
};

}  // namespace stepfuse::cuda
