// Quantising columns in one pass, on Hopper and later.
//
// A column's scale needs all of its rows. So a cluster holds a strip of columns in its registers
// while its warps exchange their maxima, and the copy engine fills shared memory with the next strip.
// A tile is one run of a strip's rows. A team of warps takes up to three tiles, with eight columns
// to a warp, and each lane transposes a square of 8 by 8.
#include <cstdio>
#include <cstdlib>

#include "cuda/lift_limits.cuh"
#include "cuda/tensor_map.cuh"
#include "ops/quantize/int8/columns.cuh"

namespace stepfuse::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kMaxTeams = 8;
constexpr int kSlots = 3;  // for tiles of inputs: a team's share of shared memory
constexpr int kSlotPackets = kWarps * kRotatedRun;  // of all the teams

template <class Formula>
constexpr int kStreamed = std::is_same_v<Formula, Gain> ? 1 : Formula::kInputs;

struct StripPlan {
  int team_warps = 0;  // 2, 4 or 8
  int tiles = 0;       // of each team
  int blocks = 0;

  constexpr int columns() const { return team_warps * kHeld; }
};

template <class Formula, class T>
struct StripJob {
  using Reader = PacketReader<Formula, T>;

  CUtensorMap inputs[kStreamed<Formula>];
  Reader reader;
  ColumnOutputs<Reader> out;
  StripPlan plan;
  int team_shift;  // the base-2 logarithm of team_warps
};

struct Shared {
  Packet slots[kSlots][kSlotPackets];
  Barrier filled[kMaxTeams][kSlots];
  // A warp is never more than a strip ahead of another, so two inboxes are enough.
  Barrier arrived[2];
  // They follow this, and hold each warp's largest magnitudes: [2][results][blocks][kWarps][kHeld].
  __device__ __forceinline__ unsigned* inboxes() { return reinterpret_cast<unsigned*>(this + 1); }

  static size_t bytes(int results, int blocks) {
    return sizeof(Shared) + 2 * results * blocks * kWarps * kHeld * sizeof(unsigned);
  }
};

// One warp's part in the kernel.
template <class Formula, class T>
class StripWarp {
 public:
  __device__ __forceinline__ StripWarp(const StripJob<Formula, T>& job, Shared& shared)
      : job_(job), shared_(shared),
        // The shuffle tells the compiler that this is the same throughout the warp.
        warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0)),
        team_(warp_ >> job.team_shift),
        member_(warp_ - (team_ << job.team_shift)),
        top_(((blockIdx.x * kWarps >> job.team_shift) + team_) * job.plan.tiles * kRotatedRun) {}

  __device__ __forceinline__ void run() {
    const int step = gridDim.y * job_.plan.columns();
    int left = blockIdx.y * job_.plan.columns();
    for_each_tile([&](int tile) { request(tile, left); });
    await_cluster();
#pragma unroll 1
    for (int turn = 0; left < job_.out.width; left += step, ++turn) {
      if (threadIdx.x == 0)
        shared_.arrived[turn % 2].arrive_expecting(job_.out.results * inbox_words() * sizeof(unsigned));
      const int column = left + member_ * kHeld;
      for_each_tile([&](int tile) {
        shared_.filled[team_][tile].await(turn % 2);
        read(tile, column);
        asm volatile("bar.sync %0, %1;" ::"r"(team_ + 1), "r"(job_.plan.team_warps * kWarp) : "memory");
        if (left + step < job_.out.width) request(tile, left + step);
      });
      for_each_result([&](int result) { send_maxima(result, turn); });
      shared_.arrived[turn % 2].await(turn / 2 % 2);
      if (column >= job_.out.width) continue;
      for_each_result([&](int result) { store(result, column, received_scale(result, turn)); });
    }
  }

 private:
  using Reader = PacketReader<Formula, T>;
  static constexpr int kInputs = kStreamed<Formula>;
  static constexpr int kTiles = kSlots / kInputs;

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    unrolled<kTiles>([&](int tile) {
      if (tile == 0 || tile < job_.plan.tiles) body(tile);
    });
  }

  template <class Body>
  __device__ __forceinline__ void for_each_result(const Body& body) const {
    unrolled<Reader::kResults>([&](int result) {
      if (job_.out.makes(result)) body(result);
    });
  }

  __device__ __forceinline__ Packet* slot(int tile, int input) const {
    return shared_.slots[tile * kInputs + input] + (team_ * kRotatedRun << job_.team_shift);
  }

  __device__ __forceinline__ void request(int tile, int left) const {
    if (member_ != 0 || threadIdx.x % kWarp != 0) return;
    Barrier& filled = shared_.filled[team_][tile];
    filled.arrive_expecting(kInputs * job_.plan.team_warps * kRotatedRun * sizeof(Packet));
    unrolled<kInputs>([&](int input) {
      copy_box(slot(tile, input), job_.inputs[input], int3{left, top_ / kHeld + tile * kWarp, 0}, filled);
    });
  }

  // The copy engine has put row 8 p + i at place 32 i + p, so that lanes read adjacent places.
  __device__ __forceinline__ void read(int tile, int column) {
    const Int8Source<Formula>& source = job_.reader.source;
    const int place = place_in_run() << job_.team_shift;
    const int swizzled = place + (member_ ^ (place / 8 & (job_.plan.team_warps - 1)));
    // Zeros outside the matrix may take any factor.
    const int row = min(top_ + tile * kRotatedRun + place_in_run() * kHeld, static_cast<int>(source.rows) - kHeld);
    typename Reader::Loaded loaded{};
    if constexpr (kInputs < Formula::kInputs) {
      const T* gain = source.inputs[1].template pointer<T>(0) + min(column, job_.out.width - kHeld);
      loaded.packets[1][0] = *reinterpret_cast<const Packet*>(gain);
    }
    unrolled<kHeld / 2>([&](int pair) {
      float2 factors{};
      if (job_.reader.has_row_factor())
        factors = reinterpret_cast<const float2*>(static_cast<const float*>(source.row_factor.data) + row)[pair];
      std::array<std::array<Packet, Reader::kResults>, 2> rows;
      unrolled<2>([&](int i) {
        unrolled<kInputs>([&](int input) {
          loaded.packets[input][0] = slot(tile, input)[((2 * pair + i) * kWarp << job_.team_shift) + swizzled];
        });
        loaded.row_factor = i == 0 ? factors.x : factors.y;
        rows[i] = job_.reader.results(loaded);
      });
      unrolled<Reader::kResults * kHeld>([&](int i) {
        const int result = i / kHeld;
        held_[tile][result][i % kHeld][pair] = pair_down(rows[0][result], rows[1][result], i % kHeld);
      });
    });
  }

  __device__ __forceinline__ Held rotated(int tile, int result, int column) const {
    const auto& words = held_[tile][result][column];
    return rotate_({words[0], words[1], words[2], words[3]});
  }

  __device__ __forceinline__ int inbox_words() const { return gridDim.x * kWarps * kHeld; }

  __device__ __forceinline__ unsigned* inbox(int result, int turn) const {
    return shared_.inboxes() + (turn % 2 * job_.out.results + result) * inbox_words();
  }

  __device__ __forceinline__ void send_maxima(int result, int turn) const {
    const int lane = threadIdx.x % kWarp;
    Packet* const to = reinterpret_cast<Packet*>(inbox(result, turn)) + 2 * (blockIdx.x * kWarps + warp_);
    unrolled<2>([&](int half) {
      Floats<4> largest{};
      for_each_tile([&](int tile) {
        unrolled<4>([&](int i) { largest[i] = largest_magnitude(rotated(tile, result, 4 * half + i), largest[i]); });
      });
      const Packet own{warp_maximum(largest[0]), warp_maximum(largest[1]), warp_maximum(largest[2]), warp_maximum(largest[3])};
      if (lane < gridDim.x) shared_.arrived[turn % 2].deliver(lane, to + half, own);
    });
  }

  // Gives lane l the scale of the warp's column l % 8.
  __device__ __forceinline__ float received_scale(int result, int turn) const {
    const int lane = threadIdx.x % kWarp;
    const int columns = job_.plan.columns();
    const unsigned* const words = inbox(result, turn);
    unsigned amax = 0;
#pragma unroll 1
    for (int i = lane / kHeld * columns + member_ * kHeld + lane % kHeld; i < inbox_words(); i += kWarp / kHeld * columns)
      amax = max(amax, words[i]);
    for (int distance = kHeld; distance < kWarp; distance *= 2)
      amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
    return int8_scale(__uint_as_float(amax));
  }

  __device__ __forceinline__ void store(int result, int column, float scale) const {
    const int lane = threadIdx.x % kWarp;
    if (top_ == 0 && lane < kHeld) job_.out.store_scale(result, column + lane, scale);
    const Rows& q = job_.out.operands[result].q;
    if (!q) return;
    const int rows_left = static_cast<int>(job_.reader.source.rows) - top_;
    const float own_reciprocal = fast_reciprocal(scale);
    for_each_tile([&](int tile) {
      if (tile * kRotatedRun >= rows_left) return;
      int8_t* to = q.pointer<int8_t>(column) + top_ + tile * kRotatedRun + place_in_run() * kHeld;
      unrolled<kHeld>([&](int i) {
        const float reciprocal = __shfl_sync(kWholeWarp, own_reciprocal, i);
        *reinterpret_cast<uint2*>(to) = quantized(rotated(tile, result, i), reciprocal);
        to += q.stride;
      });
    });
  }

  const StripJob<Formula, T>& job_;
  Shared& shared_;
  const Rotator rotate_;
  const int warp_;
  const int team_;
  const int member_;
  const int top_;
  uint32_t held_[kTiles][Reader::kResults][kHeld][kHeld / 2];
};

// x is the block's rank in its cluster, and y the cluster's first strip.
template <class Formula, class T>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    strips_kernel(const __grid_constant__ StripJob<Formula, T> job) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(1024) Packet memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kMaxTeams * kSlots) shared.filled[threadIdx.x / kSlots][threadIdx.x % kSlots].open(1);
  if (threadIdx.x < 2) shared.arrived[threadIdx.x].open(1);
  if (threadIdx.x < kStreamed<Formula>) prefetch_map(job.inputs[threadIdx.x]);
  __syncthreads();
  arrive_in_cluster();
  StripWarp<Formula, T> warp(job, shared);
  await_earlier_kernels();
  admit_next_kernel();
  warp.run();
#endif
}

// Its `blocks` is 0 if the columns are too long.
StripPlan plan_strips(const DeviceLimits& limits, int64_t rows, int most_tiles, int results) {
  const int64_t runs = ceil_div(rows, kRotatedRun);
  int c[2] = {32, 3};
  char name[32];
  snprintf(name, 32, "SF_P%d_%d", results * 10 + most_tiles, int(runs));
  const char* text = getenv(name) ? getenv(name) : getenv("SF_P");
  if (text) sscanf(text, "%d/%d", c, c + 1);
  for (int team_warps = c[0] / 8; team_warps >= 2; team_warps /= 2) {
    const int teams = kWarps / team_warps;
    const int64_t blocks = std::max<int64_t>(ceil_div(runs, teams * std::min(most_tiles, c[1])), 2);
    if (blocks > limits.max_cluster_blocks || Shared::bytes(results, blocks) > size_t(limits.max_shared_bytes)) continue;
    return {team_warps, static_cast<int>(ceil_div(runs, teams * blocks)), static_cast<int>(blocks)};
  }
  return {};
}

template <class Formula, class T>
bool launch_strips(const CudaCall& call, const QuantizeColumns<Formula>& op) {
  const PacketReader<Formula, T> reader{op.source};
  StripJob<Formula, T> job{{}, reader, {call.workspace, op, reader}, {}, 0};
  const StripPlan plan = job.plan = plan_strips(call.device.limits(), op.source.rows, kSlots / kStreamed<Formula>, job.out.results);
  if (plan.blocks == 0) return false;
  job.team_shift = std::countr_zero<unsigned>(plan.team_warps);
  for (int input = 0; input < kStreamed<Formula>; ++input) {
    job.inputs[input] = map_matrix<2>(op.source.inputs[input], reader.width(), plan.columns(),
                                      {{{op.source.rows / kHeld, kHeld, kWarp}, {kHeld, 1, kHeld}}});
  }

  constexpr auto kKernel = strips_kernel<Formula, T>;
  lift_limits<kKernel>(call.device, /*static_shared_bytes=*/0);
  LaunchShape shape{static_cast<unsigned>(plan.blocks), kWarps * kWarp,
                    Shared::bytes(job.out.results, plan.blocks), plan.blocks};
  const int64_t strips = ceil_div(reader.width(), plan.columns());
  const int64_t most = getenv("SF_K") ? atoi(getenv("SF_K")) : 100;
  const int64_t rounds = ceil_div(strips, resident_count(call, kKernel, shape));
  const int64_t each = ceil_div(rounds, ceil_div(rounds, most));
  shape.grid.y = static_cast<unsigned>(std::min<int64_t>(ceil_div(strips, each), 65535));
  launch(call, kKernel, shape, job);
  return true;
}

}  // namespace

template <class Formula>
bool quantize_in_strips(CudaCall call, const QuantizeColumns<Formula>& op) {
  const Int8Source<Formula>& source = op.source;
  if (call.device.limits().max_cluster_blocks == 1 || source.rows <= 2 * kRotatedRun || getenv("SF_TILES") ||
      source.rows % kHeld != 0 || !is_aligned(source.row_factor) || !suits_packets(source) ||
      source.inputs[0].stride == 0) {
    return false;
  }
  if (source.inputs[0].dtype == DType::kBF16) return launch_strips<Formula, BF16>(call, op);
  return source.inputs[0].dtype == DType::kF16 && launch_strips<Formula, F16>(call, op);
}

template bool quantize_in_strips(CudaCall, const QuantizeColumns<Unchanged>&);
template bool quantize_in_strips(CudaCall, const QuantizeColumns<Gain>&);
template bool quantize_in_strips(CudaCall, const QuantizeColumns<SwiGluResult>&);
template bool quantize_in_strips(CudaCall, const QuantizeColumns<SwiGluGradients>&);

}  // namespace stepfuse::cuda
