// A packet is up to 16 bytes of adjacent elements, moved by one instruction and kept in that form
// until it is used, so that a thread can have many loads in flight in few registers.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/views.h"

namespace stepfuse::cuda {

using Packet = uint4;

template <int kCount>
using Floats = std::array<float, kCount>;

template <class T>
inline constexpr int kLanes = sizeof(Packet) / sizeof(T);

// Calls body(i) for i in [0, kCount), unrolled so that arrays indexed by i stay in registers.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <int kCount, class Value>
__device__ __forceinline__ Floats<kCount> generate(const Value& value) {
  Floats<kCount> values;
  unrolled<kCount>([&](int i) { values[i] = value(i); });
  return values;
}

template <class T, int kCount = kLanes<T>>
__device__ __forceinline__ Floats<kCount> unpack(Packet packet) {
  const std::array words{packet.x, packet.y, packet.z, packet.w};
  return generate<kCount>([&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, BF16>) {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
    } else {
      const auto pair = bit_cast<__half2>(words[i / 2]);
      return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  });
}

template <class T, size_t kCount>
__device__ __forceinline__ Packet pack(const std::array<float, kCount>& values) {
  static_assert(kCount <= kLanes<T>);
  std::array<uint32_t, 4> words{};
  unrolled<ceil_div(kCount * sizeof(T), 4)>([&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(values[i]);
    } else {
      const float low = values[2 * i];
      const float high = values[kCount == 1 ? 0 : 2 * i + 1];
      words[i] = std::is_same_v<T, BF16> ? bit_cast<uint32_t>(__floats2bfloat162_rn(low, high))
                                         : bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
  });
  return {words[0], words[1], words[2], words[3]};
}

// To global memory, where the compiler would split a plain assignment into four stores.
__device__ __forceinline__ void store_packet(void* to, Packet packet) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(packet.x), "r"(packet.y),
               "r"(packet.z), "r"(packet.w));
}

// The values as storing them in T and loading them again would leave them.
template <class T, size_t kCount>
__device__ __forceinline__ std::array<float, kCount> rounded(std::array<float, kCount> values) {
  if constexpr (!std::is_same_v<T, float>) {
    unrolled<kCount / 2>([&](int i) {
      const auto pair = unpack<T, 2>(pack<T>(Floats<2>{values[2 * i], values[2 * i + 1]}));
      values[2 * i] = pair[0];
      values[2 * i + 1] = pair[1];
    });
  }
  return values;
}

// A packet's worth of T from a parameter, which is T or F32.
template <class T>
__device__ __forceinline__ Floats<kLanes<T>> load_parameter(const Values& parameter,
                                                            int64_t first) {
  const auto packets = [&](auto element) {
    return reinterpret_cast<const Packet*>(static_cast<const decltype(element)*>(parameter.data) +
                                           first);
  };
  if (std::is_same_v<T, float> || parameter.dtype != DType::kF32) return unpack<T>(*packets(T{}));
  const std::array halves{unpack<float>(packets(0.0F)[0]), unpack<float>(packets(0.0F)[1])};
  return generate<kLanes<T>>([&](int i) { return halves[i / 4][i % 4]; });
}

// Packets whose dtype is known only at run time. kCount is 8 for 16-bit floats, 4 for any float, or
// 1 for any dtype; the address must be aligned to the packet's size.
template <int kCount>
struct AnyPacket {
  __device__ __forceinline__ static Packet load(const Values& from) {
    const int bytes = kCount == 8 ? 16 : kCount * size_of(from.dtype);
    if (kCount > 1 && bytes == 16) return *static_cast<const Packet*>(from.data);
    if (kCount > 1 || bytes == 8) {
      const uint2 half = *static_cast<const uint2*>(from.data);
      return {half.x, half.y, 0, 0};
    }
    if (bytes == 4) return {from.at<uint32_t>(0), 0, 0, 0};
    return {bytes == 2 ? uint32_t{from.at<uint16_t>(0)} : from.at<uint8_t>(0), 0, 0, 0};
  }

  __device__ __forceinline__ static void store(const Values& to, Packet packet) {
    const int bytes = kCount == 8 ? 16 : kCount * size_of(to.dtype);
    if (kCount > 1 && bytes == 16) {
      *static_cast<Packet*>(to.data) = packet;
    } else if (kCount > 1 || bytes == 8) {
      *static_cast<uint2*>(to.data) = {packet.x, packet.y};
    } else if (bytes == 4) {
      to.at<uint32_t>(0) = packet.x;
    } else if (bytes == 2) {
      to.at<uint16_t>(0) = static_cast<uint16_t>(packet.x);
    } else {
      to.at<uint8_t>(0) = static_cast<uint8_t>(packet.x);
    }
  }

  __device__ __forceinline__ static Floats<kCount> to_floats(DType dtype, Packet packet) {
    if constexpr (kCount <= 4) {
      if (dtype == DType::kF32) return unpack<float, kCount>(packet);
    }
    if (dtype == DType::kBF16) return unpack<BF16, kCount>(packet);
    return unpack<F16, kCount>(packet);
  }

  __device__ __forceinline__ static Packet from_floats(DType dtype, const Floats<kCount>& values) {
    if constexpr (kCount <= 4) {
      if (dtype == DType::kF32) return pack<float>(values);
    }
    if (dtype == DType::kBF16) return pack<BF16>(values);
    return pack<F16>(values);
  }

  __device__ __forceinline__ static Floats<kCount> load_floats(const Values& from) {
    return to_floats(from.dtype, load(from));
  }

  __device__ __forceinline__ static void store_floats(const Values& to,
                                                      const Floats<kCount>& values) {
    store(to, from_floats(to.dtype, values));
  }
};

// Whether whole packets can be read from the start of each row. True of a view that was not given.
inline bool is_aligned(const Rows& rows) {
  const auto bits = reinterpret_cast<uintptr_t>(rows.data) | rows.stride * size_of(rows.dtype);
  return !rows || bits % sizeof(Packet) == 0;
}

inline bool is_aligned(const Values& values) {
  return !values || (values.stride == 1 && is_aligned(Rows{values.data, values.dtype}));
}

template <class... Views>
bool all_aligned(const Views&... views) {
  return (is_aligned(views) && ...);
}

// The widest AnyPacket that serves rows of `width` elements in each of these views.
inline int any_packet_lanes(int64_t width, std::initializer_list<Rows> views) {
  int lanes = width % 8 == 0 ? 8 : (width % 4 == 0 ? 4 : 1);
  for (const Rows& view : views) {
    if (!view) continue;
    const int size = size_of(view.dtype);
    const auto bits = reinterpret_cast<uintptr_t>(view.data) / size | view.stride;
    if (lanes == 8 && (size != 2 || bits % 8 != 0)) lanes = 4;
    if (!is_float(view.dtype) || bits % 4 != 0) lanes = 1;
  }
  return lanes;
}

// Calls body(std::integral_constant<int, lanes>) for lanes of 8, 4 or 1.
template <class Body>
void dispatch_lanes(int lanes, const Body& body) {
  if (lanes == 8) return body(std::integral_constant<int, 8>{});
  if (lanes == 4) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 1>{});
}

template <class Body>
void dispatch_bool(bool value, const Body& body) {
  if (value) return body(std::true_type{});
  body(std::false_type{});
}

}  // namespace stepfuse::cuda
