// How threads hold attention heads. A team of up to 32 lanes shares a head, each lane holding 16
// channels that make up 8 whole pairs, and reuses its cosines and sines for a few heads of a token.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "ops/rope/rotary.h"

namespace stepfuse::cuda {

inline constexpr int kHeadThreads = 128;
inline constexpr int kLanePairs = 8;
inline constexpr int kLaneChannels = 2 * kLanePairs;
using Channels = Floats<kLaneChannels>;

inline bool is_aligned(const Grid& grid) {
  return is_aligned(grid.first) &&
         is_aligned(Rows{nullptr, grid.first.dtype, grid.outer_stride | grid.inner_stride});
}

inline bool is_aligned(const Heads& heads) {
  return is_aligned(heads.tokens) &&
         is_aligned(Rows{nullptr, heads.tokens.first.dtype, heads.head_stride});
}

template <class... Views>
bool heads_aligned(const Views&... heads) {
  return (is_aligned(heads) && ...);
}

enum class TableAccess {
  kElements,
  kPackets,
  kComplex,  // F32, with each sine straight after its cosine
};

inline TableAccess table_access(const Rotary& rotary) {
  const Table& cos = rotary.cos;
  const Table& sin = rotary.sin;
  const auto has_packets = [](Grid grid, int64_t plane_stride) {
    grid.outer_stride |= plane_stride;
    return is_aligned(grid);
  };
  if ((rotary.plane_starts[0] | rotary.plane_starts[1]) % kLanePairs != 0) {
    return TableAccess::kElements;
  }
  if (has_packets(cos, cos.plane_stride) && has_packets(sin, sin.plane_stride)) {
    return TableAccess::kPackets;
  }
  const auto strides = [](const Table& table) {
    return std::array{table.first.stride, table.inner_stride, table.outer_stride,
                      table.plane_stride};
  };
  const Grid both{{cos.first.data, DType::kF32}, cos.outer_stride, cos.inner_stride};
  const bool is_complex = cos.first.dtype == DType::kF32 && !rotary.full_width &&
                          cos.first.stride == 2 && strides(cos) == strides(sin) &&
                          sin.first.data == both.first.from(1).data;
  return is_complex && has_packets(both, cos.plane_stride) ? TableAccess::kComplex
                                                           : TableAccess::kElements;
}

struct HeadTeams {
  Rotary rotary;
  int lanes;
  TableAccess tables;

  explicit HeadTeams(const Rotary& of)
      : rotary(of),
        lanes(static_cast<int>(std::min<uint64_t>(
            std::bit_ceil(static_cast<uint64_t>(ceil_div(of.head_dim, kLaneChannels))), kWarp))),
        tables(table_access(of)) {}

  bool whole_packets() const {
    return rotary.head_dim % kLaneChannels == 0 && rotary.rotary_dim % kLaneChannels == 0;
  }

  constexpr int per_block() const { return kHeadThreads / lanes; }
  unsigned blocks_for(int64_t teams) const { return ceil_div(teams, per_block()); }
  __device__ int lane() const { return threadIdx.x & (lanes - 1); }
  __device__ unsigned team_in(unsigned block) const {
    const int shift = __ffs(lanes) - 1;
    return block * (kHeadThreads >> shift) + (threadIdx.x >> shift);
  }

  __device__ Token token(unsigned index) const {
    const unsigned batch = index / static_cast<unsigned>(rotary.seq);
    return {batch, index - batch * static_cast<unsigned>(rotary.seq)};
  }
};

// A team's work: up to `size` heads of q or of k, in one token.
struct HeadGroups {
  unsigned size;
  std::array<unsigned, 2> heads;
  std::array<unsigned, 2> groups;
  unsigned count;  // over all tokens

  HeadGroups(int most_heads, int64_t tokens, int64_t q_heads, int64_t k_heads)
      : size(most_heads),
        heads{static_cast<unsigned>(q_heads), static_cast<unsigned>(k_heads)},
        groups{ceil_div(heads[0], size), ceil_div(heads[1], size)},
        count(tokens * (groups[0] + groups[1])) {}

  struct Group {
    unsigned token;
    int side;
    int first_head;
    int heads;  // 0 beyond the last group
  };

  __device__ Group operator[](unsigned index) const {
    if (index >= count) return {};
    const unsigned token = index / (groups[0] + groups[1]);
    const unsigned group = index - token * (groups[0] + groups[1]);
    const bool is_k = group >= groups[0];
    const unsigned first = (is_k ? group - groups[0] : group) * size;
    return {token, is_k ? 1 : 0, static_cast<int>(first),
            static_cast<int>(min((is_k ? heads[1] : heads[0]) - first, size))};
  }
};

struct Angles {
  Floats<kLanePairs> cos;
  Floats<kLanePairs> sin;
};

// From full-width tables: those of each pair's two channels.
struct ChannelAngles {
  Angles u;
  Angles v;
};

// One lane's channels. Aligned, they are two runs of 8 in memory order. Otherwise pair i sits in
// places i and 8 + i, and neighbouring lanes hold neighbouring pairs. Channels beyond rotary_dim
// count as adjacent pairs that do not turn.
template <class T, bool kAligned>
class HeadLane {
 public:
  static constexpr int kRunPackets = kLanePairs / kLanes<T>;
  using Raw = std::conditional_t<kAligned, std::array<Packet, 2 * kRunPackets>, Channels>;
  // How many Raw a thread holds at once: 128 bytes' worth.
  static constexpr int kInFlight = kAligned ? 128 / sizeof(Raw) : 1;

  // A team covers 512 channels at a time, from pair `base` on.
  __device__ explicit HeadLane(const HeadTeams& teams, int base = 0)
      : teams_(teams), first_pair_(base + teams.lane() * (kAligned ? kLanePairs : 1)) {}

  __device__ bool has(int place) const { return pair(place % kLanePairs) < head_pairs(); }

  __device__ int channel(int place) const {
    const int own = pair(place % kLanePairs);
    const int half = place / kLanePairs;
    if (split(place % kLanePairs)) return own + half * rotary_pairs();
    return kAligned ? 2 * first_pair_ + place : 2 * own + half;
  }

  // Zeros where the lane has no channel, or if not `wanted`.
  __device__ __forceinline__ Raw load(const Heads& heads, Token token, int head,
                                      bool wanted) const {
    const T* values = address(heads, token, head);
    Raw raw{};
    each_access([&](int i, int place) {
      if (!wanted) return;
      if constexpr (kAligned) {
        raw[i] = *reinterpret_cast<const Packet*>(values + channel(place));
      } else {
        raw[i] = widen(values[channel(place)]);
      }
    });
    return raw;
  }

  // The team's lanes between them touch each of the head's cache lines.
  __device__ __forceinline__ void prefetch(const Heads& heads, Token token, int head) const {
    if (kAligned && has(0)) prefetch_line(address(heads, token, head) + 2 * first_pair_);
  }

  __device__ __forceinline__ static Channels floats(const Raw& raw) {
    if constexpr (kAligned) {
      return generate<kLaneChannels>(
          [&](int place) { return unpack<T>(raw[place / kLanes<T>])[place % kLanes<T>]; });
    } else {
      return raw;
    }
  }

  __device__ __forceinline__ void store(const Heads& heads, Token token, int head,
                                        const Channels& channels) const {
    T* values = address(heads, token, head);
    each_access([&](int /*i*/, int place) {
      if constexpr (kAligned) {
        *reinterpret_cast<Packet*>(values + channel(place)) =
            pack<T>(generate<kLanes<T>>([&](int i) { return channels[place + i]; }));
      } else {
        values[channel(place)] = narrow<T>(channels[place]);
      }
    });
  }

  __device__ __forceinline__ Channels parameter(const Values& values) const {
    Channels channels{};
    each_access([&](int /*i*/, int place) {
      if constexpr (kAligned) {
        const auto part = load_parameter<T>(values, channel(place));
        unrolled<kLanes<T>>([&](int i) { channels[place + i] = part[i]; });
      } else {
        channels[place] = values.get(channel(place));
      }
    });
    return channels;
  }

  __device__ __forceinline__ Channels rotate(Channels channels, const Angles& angles) const {
    return rotate(channels, angles, angles);
  }

  __device__ __forceinline__ Channels rotate(Channels channels, const ChannelAngles& angles) const {
    return rotate(channels, angles.u, angles.v);
  }

  __device__ __forceinline__ Channels rotate(Channels channels, const Angles& of_u,
                                             const Angles& of_v) const {
    const auto turn = [&](int i, float& u, float& v) {
      const float turned_u = u * of_u.cos[i] - v * of_u.sin[i];
      v = v * of_v.cos[i] + u * of_v.sin[i];
      u = turned_u;
    };
    if (!kAligned || split(0)) {
      unrolled<kLanePairs>([&](int i) {
        if (turns(i)) turn(i, channels[i], channels[kLanePairs + i]);
      });
    } else if (turns(0)) {
      unrolled<kLanePairs>([&](int i) { turn(i, channels[2 * i], channels[2 * i + 1]); });
    }
    return channels;
  }

  __device__ const HeadTeams& teams() const { return teams_; }
  __device__ int head_pairs() const { return static_cast<int>(teams_.rotary.head_dim) / 2; }
  __device__ int rotary_pairs() const { return static_cast<int>(teams_.rotary.rotary_dim) / 2; }
  __device__ int pair(int i) const { return first_pair_ + i * (kAligned ? 1 : teams_.lanes); }
  __device__ bool turns(int i) const { return pair(kAligned ? 0 : i) < rotary_pairs(); }
  __device__ bool split(int i) const { return turns(i) && !teams_.rotary.interleaved; }

 private:
  __device__ static T* address(const Heads& heads, Token token, int head) {
    const Grid& grid = heads.tokens;
    return static_cast<T*>(grid.first.data) + token.batch * grid.outer_stride +
           token.seq * grid.inner_stride + head * heads.head_stride;
  }

  // Calls body(i, place) for the i-th packet or element, which starts at that place.
  template <class Body>
  __device__ __forceinline__ void each_access(const Body& body) const {
    constexpr int kWidth = kAligned ? kLanes<T> : 1;
    unrolled<kLaneChannels / kWidth>([&](int i) {
      if (has(kAligned ? 0 : i)) body(i, i * kWidth);
    });
  }

  const HeadTeams& teams_;
  int first_pair_;
};

// Calls body(T{}, std::bool_constant<aligned>{}).
template <class Body>
void dispatch_heads(const HeadTeams& teams, bool views_aligned, const Body& body) {
  dispatch_float(teams.rotary.dtype, [&](auto element) {
    dispatch_bool(views_aligned && teams.whole_packets(),
                  [&](auto aligned) { body(element, aligned); });
  });
}

}  // namespace stepfuse::cuda
