// What the Hopper kernel does with a tile's sums.
#pragma once

#include "gemm/hopper/pipeline.cuh"

namespace stepfuse::cuda::hopper {

inline constexpr int kGroups = kTile / kShuffledRows;

struct Epilogue {
  int64_t m;
  int64_t n;
  Rows addend;
  Rows out;
  // Only of INT8 products.
  Values row_scale{};
  Values column_scale{};
  Values bias{};
  float* squares = nullptr;  // a sum for each warp of each tile

  bool suits(const Device& device) const {
    return device.limits().has_warpgroup_products && n % kShuffledRows == 0 &&
           std::max(m, n) <= std::numeric_limits<int>::max() - kTile &&
           all_aligned(column_scale, addend, out);
  }
};

// A lane's part of a tile: an octet in each group of columns, in two rows that are 8 apart.
struct Place {
  int row = 0;
  int column = 0;
  int groups = 0;  // that lie within the result

  __device__ __forceinline__ bool has(const Epilogue& epilogue, int group, int half) const {
    return group < groups && row + 8 * half < epilogue.m;
  }

  template <class T>
  __device__ __forceinline__ Packet* in(const Rows& matrix, int group, int half) const {
    return reinterpret_cast<Packet*>(matrix.pointer<T>(row + 8 * half) + column +
                                     group * kShuffledRows);
  }
};

__device__ __forceinline__ Octet load_octet(const void* floats) {
  const std::array halves{unpack<float>(static_cast<const Packet*>(floats)[0]),
                          unpack<float>(static_cast<const Packet*>(floats)[1])};
  return generate<kOctet>([&](int i) { return halves[i / 4][i % 4]; });
}

// Word j of a quad's lane t changes places with word t of lane j. The whole warp calls.
__device__ __forceinline__ Packet transposed_in_quad(Packet packet) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const uint32_t theirs = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? theirs : low;
    high = upper ? high : theirs;
  };
  exchange(packet.x, packet.y, 1);
  exchange(packet.z, packet.w, 1);
  exchange(packet.x, packet.z, 2);
  exchange(packet.y, packet.w, 2);
  return packet;
}

// All multiprocessors finish their tiles at about the same time, and would then queue for memory.
// So 16-bit results wait in registers, and leave a group at each step of the next tile. That tile's
// addend then takes their place. Where b was not shuffled, lanes exchange results instead.
template <class T, bool kAdds, bool kShuffled>
class Results {
 public:
  __device__ __forceinline__ void store(const Epilogue& epilogue, int group) const {
    unrolled<2>([&](int half) {
      const Packet octet = exchanged(held_[group][half]);
      if (place_.has(epilogue, group, half)) *place_.in<T>(epilogue.out, group, half) = octet;
    });
  }

  __device__ __forceinline__ void request_addend(const Epilogue& epilogue, const Place& place) {
    unrolled<2 * kGroups>([&](int i) {
      Packet& held = held_[i / 2][i % 2] = {};
      if (place.has(epilogue, i / 2, i % 2)) held = *place.in<T>(epilogue.addend, i / 2, i % 2);
    });
  }

  // Returns the values with the addend's.
  __device__ __forceinline__ Octet put(const Epilogue& /*epilogue*/, const Place& place, int group,
                                       int half, Octet values) {
    Packet& held = held_[group][half];
    if (kAdds) values = Add{}(values, unpack<T>(exchanged(held)));
    held = pack<T>(values);
    place_ = place;
    return values;
  }

 private:
  __device__ __forceinline__ static Packet exchanged(Packet packet) {
    return kShuffled ? packet : transposed_in_quad(packet);
  }

  Packet held_[kGroups][2]{};
  Place place_;
};

// F32 results would not fit in registers.
template <bool kAdds>
class Results<float, kAdds, true> {
 public:
  __device__ __forceinline__ void store(const Epilogue& /*epilogue*/, int /*group*/) const {}

  __device__ __forceinline__ void request_addend(const Epilogue& epilogue, const Place& place) {
    unrolled<2 * kGroups>([&](int i) {
      if (place.has(epilogue, i / 2, i % 2))
        prefetch_line(place.in<float>(epilogue.addend, i / 2, i % 2));
    });
  }

  __device__ __forceinline__ Octet put(const Epilogue& epilogue, const Place& place, int group,
                                       int half, Octet values) {
    if (!place.has(epilogue, group, half)) return values;
    if (kAdds) values = Add{}(values, load_octet(place.in<float>(epilogue.addend, group, half)));
    unrolled<2>([&](int part) {
      place.in<float>(epilogue.out, group, half)[part] =
          pack<float>(generate<4>([&](int i) { return values[4 * part + i]; }));
    });
    return values;
  }
};

// A warp's own copy, in shared memory, of what turns its integer sums into results.
struct Scales {
  alignas(Packet) float of_columns[kTile];
  alignas(Packet) float bias[kTile];
  alignas(float2) float of_rows[kWarp / 4][2];

  __device__ __forceinline__ void clear_bias() {
    unrolled<kGroups>([&](int group) { bias[group * kShuffledRows + threadIdx.x % kWarp] = 0; });
  }

  // Starts loading a tile's.
  __device__ __forceinline__ void request(const Epilogue& epilogue, const Place& place) {
    const int lane = threadIdx.x % kWarp;
    const int left = place.column / kTile * kTile;
    unrolled<kTile / kWarp / kLanes<float>>([&](int i) {
      const int first = (i * kWarp + lane) * kLanes<float>;
      if (first >= place.groups * kShuffledRows) return;
      copy_async(reinterpret_cast<Packet*>(&of_columns[first]),
                 &epilogue.column_scale.at<float>(left + first));
    });
    if (const int half = lane % 4; half < 2 && place.has(epilogue, 0, half))
      copy_word_async(&of_rows[lane / 4][half],
                      &epilogue.row_scale.at<float>(place.row + 8 * half));
    end_copy_batch();
    if (!epilogue.bias) return;
    const auto loaded = generate<kGroups>([&](int group) {
      return epilogue.bias.get(left + min(group, place.groups - 1) * kShuffledRows + lane);
    });
    unrolled<kGroups>([&](int group) { bias[group * kShuffledRows + lane] = loaded[group]; });
  }

  // Turns the sums into floats where they are, which takes the fewest registers.
  __device__ __forceinline__ void apply(WarpgroupSums& product) const {
    await_copies();
    __syncwarp();
    const float2 rows = *reinterpret_cast<const float2*>(of_rows[threadIdx.x % kWarp / 4]);
    unrolled<kGroups>([&](int group) {
      const int first = group * kShuffledRows + threadIdx.x % 4 * kOctet;
      const Octet scales = load_octet(&of_columns[first]);
      const Octet shifts = load_octet(&bias[first]);
      unrolled<2 * kOctet>([&](int i) {
        const int column = i % kOctet;
        int32_t& sum = product.sums[index_of_sum(group, i / kOctet, column)];
        sum = __float_as_int(scaled_sum(sum, i < kOctet ? rows.x : rows.y, scales[column]) +
                             shifts[column]);
      });
      __syncwarp();  // also keeps the next group's loads from taking registers early
    });
    product.pin();
  }
};

}  // namespace stepfuse::cuda::hopper
