// The INT8 product on Hopper's warpgroup instructions. This file is compiled for sm_90a alone.
//
// A cluster of two blocks makes a tile of 256 by 256 results, and each block loads half of b for
// both. In a block, one thread feeds a ring of stages and two warpgroups multiply. Clusters claim
// tiles from a counter, so none is held up by multiprocessors that another kernel has, as NCCL's
// do.
#include "cuda/lift_limits.cuh"
#include "gemm/int8/hopper_instructions.cuh"
#include "gemm/int8/tiles.cuh"

namespace stepfuse::cuda {
namespace {

constexpr int kPair = 2;
constexpr int kTile = 256;
constexpr int kHalfTile = kTile / kPair;
constexpr int kGroups = kTile / kShuffledRows;
constexpr int kStep = 128;  // of depth
constexpr int kStages = 4;
constexpr int kBandHeight = 8;
constexpr int kWarpgroup = 4 * kWarp;
constexpr int kMultiplyingWarps = 8;
constexpr int kThreads = kWarpgroup + kMultiplyingWarps * kWarp;
static_assert(kTile == 256 && kPair * kMultiplyingWarps == Int8Gemm::kTileWarps);
// No warp is more than kStages steps behind the thread that claims, so no slot is reused too soon.
constexpr int kClaimSlots = 2 * kStages;

struct Job {
  CUtensorMap a;
  CUtensorMap b;
  Int8Gemm gemm;
  TileOrder order;
  int steps;
  unsigned* claimed_tiles;
  float* squares;
};

struct Stage {
  int8_t a[kHalfTile][kStep];
  int8_t b[kTile][kStep];
};

// A warp's own copy of what belongs to the tile's columns.
struct Columns {
  alignas(Packet) float scales[kTile];
  alignas(Packet) float bias[kTile];
};

struct Shared {
  Stage stages[kStages];
  Columns columns[kMultiplyingWarps];
  Barrier filled[kStages];
  Barrier emptied[kStages];  // by both blocks, since each writes into the other
  Barrier claimed[kClaimSlots];
  Packet tiles[kClaimSlots];

  // The index of the cluster's turn-th tile.
  __device__ __forceinline__ unsigned await_claim(unsigned turn) {
    claimed[turn % kClaimSlots].await(turn / kClaimSlots % 2);
    return tiles[turn % kClaimSlots].x;
  }
};

__device__ __forceinline__ void feed(const Job& job, Shared& shared) {
  const int rank = rank_in_cluster();
  for (unsigned turn = 0, count = 0;; ++turn) {
    const unsigned slot = turn % kClaimSlots;
    shared.claimed[slot].arrive_expecting(sizeof(Packet));
    if (rank == 0) {
      const Packet claim{atomicAdd(job.claimed_tiles, 1)};
      unrolled<kPair>(
          [&](int to) { shared.claimed[slot].deliver(to, &shared.tiles[slot], claim); });
    }
    const unsigned index = shared.await_claim(turn);
    if (index >= job.order.count()) return;
    const int2 tile = job.order[index];
    for (int step = 0; step < job.steps; ++step, ++count) {
      Stage& stage = shared.stages[count % kStages];
      Barrier& filled = shared.filled[count % kStages];
      shared.emptied[count % kStages].await((count / kStages + 1) % 2);
      filled.arrive_expecting(sizeof(Stage));
      copy_box(stage.a, job.a, int2{step * kStep, tile.y * kTile + rank * kHalfTile}, filled);
      copy_box_to_pair(stage.b[rank * kHalfTile], job.b, step * kStep,
                       (tile.x * kTile + rank * kHalfTile) / kShuffledRows, filled);
    }
  }
}

// A lane's part of a tile: an octet in each group of columns, in two rows that are 8 apart.
struct Place {
  int row = 0;
  int column = 0;
  int groups = 0;  // that lie within the result

  __device__ __forceinline__ bool has(const Int8Gemm& gemm, int group, int half) const {
    return group < groups && row + 8 * half < gemm.m;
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

// All multiprocessors finish their tiles at about the same time, and would then queue for memory.
// So 16-bit results wait in registers, and leave a group at each step of the next tile. That tile's
// addend then takes their place.
template <class T, bool kAdds>
class Results {
 public:
  __device__ __forceinline__ void store(const Int8Gemm& gemm, int group) const {
    unrolled<2>([&](int half) {
      if (place_.has(gemm, group, half)) *place_.in<T>(gemm.out, group, half) = held_[group][half];
    });
  }

  __device__ __forceinline__ void request_addend(const Int8Gemm& gemm, const Place& place) {
    unrolled<2 * kGroups>([&](int i) {
      Packet& held = held_[i / 2][i % 2] = {};
      if (place.has(gemm, i / 2, i % 2)) held = *place.in<T>(gemm.addend, i / 2, i % 2);
    });
  }

  // Returns the values with the addend's.
  __device__ __forceinline__ Octet put(const Int8Gemm& /*gemm*/, const Place& place, int group,
                                       int half, Octet values) {
    Packet& held = held_[group][half];
    if (kAdds) values = Add{}(values, unpack<T>(held));
    held = pack<T>(values);
    place_ = place;
    return values;
  }

 private:
  Packet held_[kGroups][2]{};
  Place place_;
};

// F32 results would not fit in registers.
template <bool kAdds>
class Results<float, kAdds> {
 public:
  __device__ __forceinline__ void store(const Int8Gemm& /*gemm*/, int /*group*/) const {}

  __device__ __forceinline__ void request_addend(const Int8Gemm& gemm, const Place& place) {
    unrolled<2 * kGroups>([&](int i) {
      if (place.has(gemm, i / 2, i % 2)) prefetch_line(place.in<float>(gemm.addend, i / 2, i % 2));
    });
  }

  __device__ __forceinline__ Octet put(const Int8Gemm& gemm, const Place& place, int group,
                                       int half, Octet values) {
    if (!place.has(gemm, group, half)) return values;
    if (kAdds) values = Add{}(values, load_octet(place.in<float>(gemm.addend, group, half)));
    unrolled<2>([&](int part) {
      place.in<float>(gemm.out, group, half)[part] =
          pack<float>(generate<4>([&](int i) { return values[4 * part + i]; }));
    });
    return values;
  }
};

// Starts loading what finishing the tile will need, and returns the scales of the lane's rows.
__device__ __forceinline__ Floats<2> request_scales(const Int8Gemm& gemm, const Place& place,
                                                    Columns& columns) {
  const int lane = threadIdx.x % kWarp;
  const int left = place.column / kTile * kTile;
  unrolled<kTile / kWarp / kLanes<float>>([&](int i) {
    const int first = (i * kWarp + lane) * kLanes<float>;
    if (first >= place.groups * kShuffledRows) return;
    copy_async(reinterpret_cast<Packet*>(&columns.scales[first]),
               &gemm.b.scale.at<float>(left + first));
  });
  end_copy_batch();
  if (gemm.bias) {
    const auto bias = generate<kGroups>([&](int group) {
      return gemm.bias.get(left + min(group, place.groups - 1) * kShuffledRows + lane);
    });
    unrolled<kGroups>([&](int group) { columns.bias[group * kShuffledRows + lane] = bias[group]; });
  }
  return generate<2>([&](int half) {
    return place.has(gemm, 0, half) ? gemm.a.scale.at<float>(place.row + 8 * half) : 0;
  });
}

// Returns the sum of the lane's squares.
template <class Results>
__device__ __forceinline__ float finish_tile(const Int8Gemm& gemm, const Place& place,
                                             const WarpgroupSums& product, Floats<2> row_scales,
                                             const Columns& columns, Results& results) {
  await_copies();
  __syncwarp();
  float squares = 0;
  unrolled<kGroups>([&](int group) {
    const int first = group * kShuffledRows + threadIdx.x % 4 * kOctet;
    const Octet scales = load_octet(&columns.scales[first]);
    const Octet bias = load_octet(&columns.bias[first]);
    unrolled<2>([&](int half) {
      const auto value = [&](int i) {
        const int32_t sum = sum_at(product.sums, group, half, i);
        return scaled_sum(sum, row_scales[half], scales[i]) + bias[i];
      };
      const float own =
          sum_of_squares(results.put(gemm, place, group, half, generate<kOctet>(value)));
      squares += place.has(gemm, group, half) ? own : 0;
    });
    __syncwarp();  // also keeps the next group's loads from taking registers early
  });
  return squares;
}

template <class T, bool kAdds, bool kNorm>
__device__ __forceinline__ void multiply(const Job& job, Shared& shared) {
  const Int8Gemm& gemm = job.gemm;
  const int lane = threadIdx.x % kWarp;
  // The shuffle tells the compiler that this is the same throughout the warp.
  const int warp = __shfl_sync(kWholeWarp, (threadIdx.x - kWarpgroup) / kWarp, 0);
  const int top = rank_in_cluster() * kHalfTile + warp * 16 + lane / 4;
  Columns& columns = shared.columns[warp];
  unrolled<kGroups>([&](int group) { columns.bias[group * kShuffledRows + lane] = 0; });
  WarpgroupSums product;
  Results<T, kAdds> results;

  for (unsigned turn = 0, count = 0;; ++turn) {
    const unsigned index = shared.await_claim(turn);
    const bool done = index >= job.order.count();
    const int2 tile = job.order[done ? 0 : index];
    const int groups = min(static_cast<int>(gemm.n) / kShuffledRows - tile.x * kGroups, kGroups);
    const Place place{tile.y * kTile + top, tile.x * kTile + lane % 4 * kOctet, done ? 0 : groups};
    const auto store = [&](int wanted) {
      unrolled<kGroups>([&](int group) {
        if (group == wanted) results.store(gemm, group);
      });
    };
    const auto multiply_step = [&](int step, const auto& meanwhile) {
      const Stage& stage = shared.stages[count % kStages];
      shared.filled[count % kStages].await(count / kStages % 2);
      product.start_product(stage.a[warp / 4 * 64], stage.b, step > 0);
      meanwhile();
      product.await_product();
      if (lane < kPair) shared.emptied[count % kStages].arrive(lane);
      ++count;
    };

    const int steps = done ? 0 : job.steps;
#pragma unroll 1
    for (int step = 0; step < min(steps, kGroups); ++step)
      multiply_step(step, [&] { store(step); });
#pragma unroll 1
    for (int group = steps; group < kGroups; ++group) store(group);
    if (done) return;
    const Floats<2> row_scales = request_scales(gemm, place, columns);
    if (kAdds) results.request_addend(gemm, place);
#pragma unroll 1
    for (int step = kGroups; step < steps; ++step) multiply_step(step, [] {});
    const float squares = finish_tile(gemm, place, product, row_scales, columns, results);
    if (kNorm)
      store_warp_squares(
          job.squares + (size_t{index} * kPair + rank_in_cluster()) * kMultiplyingWarps + warp,
          squares);
  }
}

template <class T, bool kAdds, bool kNorm>
__global__ void __launch_bounds__(kThreads, 1) hopper_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) Packet memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    prefetch_map(job.a);
    prefetch_map(job.b);
    for (Barrier& barrier : shared.filled) barrier.open(1);
    for (Barrier& barrier : shared.emptied) barrier.open(kPair * kMultiplyingWarps);
    for (Barrier& barrier : shared.claimed) barrier.open(1);
  }
  __syncwarp();
  arrive_in_cluster();
  await_cluster();
  await_earlier_kernels();
  admit_next_kernel();

  if (threadIdx.x < kWarpgroup) {
    shrink_registers_to<24>();
    if (threadIdx.x == 0) feed(job, shared);
    __syncwarp();
  } else {
    grow_registers_to<240>();
    multiply<T, kAdds, kNorm>(job, shared);
  }
  // The other block may still arrive at this one's barriers.
  arrive_in_cluster();
  await_cluster();
}

__global__ void clear_kernel(unsigned* counter) {
  admit_next_kernel();
  await_earlier_kernels();
  *counter = 0;
}

template <auto kKernel>
void launch_kernel(const CudaCall& call, const Job& job) {
  lift_limits<kKernel>(call.device);
  LaunchShape shape{kPair, kThreads, sizeof(Shared), kPair};
  shape.grid.x = kPair * std::min(job.order.count(), resident_count(call, kKernel, shape));
  launch(call, kKernel, shape, job);
}

}  // namespace

bool suits_hopper(const Device& device, const Int8Gemm& gemm) {
  return device.limits().has_warpgroup_products && gemm.k > 0 && gemm.n % kShuffledRows == 0 &&
         std::max(gemm.m, gemm.n) <= std::numeric_limits<int>::max() - kTile &&
         all_aligned(gemm.b.scale, gemm.addend, gemm.out);
}

void run_on_hopper(CudaCall call, const Int8Gemm& gemm) {
  float* const squares = gemm.take_squares(call.workspace);
  unsigned* const counter = Int8Gemm::take_counter(call.workspace);
  const int64_t groups = gemm.n / kShuffledRows;
  const Job job{
      map_matrix<1>(gemm.a.q, gemm.k, kStep, {{{gemm.m, 1, kHalfTile}}}),
      // The copy engine does what shuffled_row describes.
      map_matrix<4>(
          gemm.b.q, gemm.k, kStep,
          {{{2, 1, 2}, {4, 8, 4}, {4, 2, 4}, {groups, kShuffledRows, kHalfTile / kShuffledRows}}}),
      gemm,
      {static_cast<int>(ceil_div(gemm.m, kTile)), static_cast<int>(ceil_div(gemm.n, kTile)),
       kBandHeight},
      static_cast<int>(ceil_div(gemm.k, kStep)),
      counter,
      squares};
  launch(call, clear_kernel, {1, 1}, counter);
  dispatch_float(gemm.out.dtype, [&]<class T>(T) {
    dispatch_bool(static_cast<bool>(gemm.addend), [&]<class Adds>(Adds) {
      dispatch_bool(static_cast<bool>(gemm.norm), [&]<class Norm>(Norm) {
        launch_kernel<hopper_kernel<T, Adds::value, Norm::value>>(call, job);
      });
    });
  });
  finish_norm(call, gemm, squares, gemm.tiles() * Int8Gemm::kTileWarps);
}

}  // namespace stepfuse::cuda
