// Quantising columns in one pass, on GPUs with clusters and as much shared memory as Hopper.
//
// A column's scale needs all of its rows. So a cluster holds a strip of columns in its registers
// while its warps exchange their maxima, and the copy engine fills shared memory with the next
// strip. A tile is one run of a strip's rows. A team of warps takes up to three tiles, with eight
// columns to a warp, and each lane transposes a square of 8 by 8.
#include <utility>

#include "cuda/lift_limits.cuh"
#include "cuda/tensor_map.cuh"
#include "ops/quantize/int8/columns.cuh"

namespace stepfuse::cuda {
namespace {

constexpr int kTeams = 4;
constexpr int kTeamWarps = 4;
constexpr int kWarps = kTeams * kTeamWarps;
constexpr int kColumns = kTeamWarps * kHeld;
constexpr int kSlots = 3;  // for tiles of inputs: a team's share of shared memory
constexpr int kMaxStrips = 16;
constexpr int kMaxGridHeight = 65535;
[[maybe_unused]] constexpr int kQuad = 4;  // the columns that a warp works on at once

// The inputs that have tiles. A norm's gain is the same in every row.
template <class Formula>
constexpr int kStreamed = std::is_same_v<Formula, Gain> ? 1 : Formula::kInputs;

template <class Formula, class T>
struct StripJob {
  using Reader = PacketReader<Formula, T>;

  CUtensorMap inputs[kStreamed<Formula>];
  Reader reader;
  ColumnOutputs<Reader> out;
};

struct Shared {
  Packet slots[kTeams][kSlots][kRotatedRun * kTeamWarps];
  Barrier filled[kTeams][kSlots];
  // A warp is never more than a strip ahead of another, so two inboxes are enough.
  Barrier arrived[2];

  // The inboxes follow this, with each warp's largest magnitudes:
  // [2][results][blocks][kWarps][kHeld].
  static size_t bytes(int results, int64_t blocks) {
    return sizeof(Shared) + 2 * results * blocks * kWarps * kHeld * sizeof(unsigned);
  }
};

// One warp's part in the kernel. With shared memory this large there is hardly an L1 cache, so a
// register that spills costs a trip to the L2 cache. kTiles is no more than the job needs.
template <class Formula, class T, int kTiles>
class StripWarp {
 public:
  __device__ __forceinline__ StripWarp(const StripJob<Formula, T>& job, Shared& shared)
      // The shuffle tells the compiler that this is the same throughout the warp.
      : job_(job), shared_(shared), warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0)) {}

  __device__ __forceinline__ void run() {
    const int step = gridDim.y * kColumns;
    unrolled<kTiles * kInputs>([&](int slot) { request(slot, blockIdx.y * kColumns); });
    await_cluster();
#pragma unroll 1
    for (int left = blockIdx.y * kColumns, turn = 0; left < job_.out.width; left += step, ++turn) {
      if (threadIdx.x == 0)
        shared_.arrived[turn % 2].arrive_expecting(job_.out.results * inbox_words() *
                                                   sizeof(unsigned));
      const int column = left + member() * kHeld;
      unrolled<kTiles>([&](int tile) {
        shared_.filled[team()][tile].await(turn % 2);
        read(tile, column);
        if (is_parked(tile, 0)) return;
        sync_team();
        unrolled<kInputs>([&](int input) {
          if (const int slot = tile * kInputs + input; !kParks || slot != kParkingSlot)
            request(slot, left + step);
        });
      });
      unrolled<Reader::kResults>([&](int result) {
        if (job_.out.makes(result)) send_maxima(result, turn);
      });
      shared_.arrived[turn % 2].await(turn / 2 % 2);
      // The parked matrix goes first, to free its slot.
      unrolled<Reader::kResults>([&](int i) {
        const int result = Reader::kResults - 1 - i;
        const bool stores = job_.out.makes(result) && column < job_.out.width;
        const float scale = stores ? settle_scale(result, column, turn) : 0;
        unrolled<kTiles>([&](int j) {
          const int tile = kTiles - 1 - j;
          if (stores) store(tile, result, column, scale);
          if (!is_parked(tile, result)) return;
          fence_before_copy();
          sync_team();
          request(kParkingSlot, left + step);
        });
      });
    }
  }

 private:
  using Reader = PacketReader<Formula, T>;
  static constexpr int kInputs = kStreamed<Formula>;
  // Registers hold two transposed tiles. A third, of more rows or another result, is parked in the
  // slot that it was read from.
  static constexpr int kParkingSlot = 2;
  static constexpr bool kParks = kTiles * Reader::kResults > kParkingSlot;
  static constexpr bool is_parked(int tile, int result) { return tile + result == kParkingSlot; }

  __device__ __forceinline__ int team() const { return warp_ / kTeamWarps; }
  __device__ __forceinline__ int member() const { return warp_ % kTeamWarps; }
  __device__ __forceinline__ int top(int tile) const {
    return ((blockIdx.x * kTeams + team()) * kTiles + tile) * kRotatedRun;
  }

  __device__ __forceinline__ bool has_rows(int tile) const {
    return top(tile) < static_cast<int>(job_.reader.source.rows);
  }

  __device__ __forceinline__ void sync_team() const {
    asm volatile("bar.sync %0, %1;" ::"r"(team() + 1), "n"(kTeamWarps * kWarp) : "memory");
  }

  __device__ __forceinline__ void request(int slot, int left) const {
    if (threadIdx.x % (kTeamWarps * kWarp) != 0 || left >= job_.out.width) return;
    Barrier& filled = shared_.filled[team()][slot / kInputs];
    if (slot % kInputs == 0) filled.arrive_expecting(kInputs * sizeof(shared_.slots[0][0]));
    copy_box(shared_.slots[team()][slot], job_.inputs[slot % kInputs],
             int3{left, top(slot / kInputs) / kHeld, 0}, filled);
  }

  // The lane's i-th row. The copy engine has put row 8 p + i at place 32 i + p, so that lanes read
  // adjacent places, and has swizzled them.
  __device__ __forceinline__ Packet& own_row(int slot, int i) const {
    const int place = place_in_run() * kTeamWarps;
    const int swizzled = place + (member() ^ place / 8 % kTeamWarps);
    return shared_.slots[team()][slot][i * kWarp * kTeamWarps + swizzled];
  }

  // A pair of rows, in each column of one half of the warp's.
  __device__ __forceinline__ Packet& kept(int tile, int result, int half, int pair) {
    return is_parked(tile, result) ? own_row(kParkingSlot, 2 * pair + half)
                                   : held_[tile + result][half][pair];
  }

  __device__ __forceinline__ void read(int tile, int column) {
    const Int8Source<Formula>& source = job_.reader.source;
    // Zeros outside the matrix may take any factor.
    const int row = min(top(tile) + place_in_run() * kHeld, static_cast<int>(source.rows) - kHeld);
    typename Reader::Loaded loaded{};
    if constexpr (kInputs < Formula::kInputs) {
      const T* gain = source.inputs[1].template pointer<T>(0) + min(column, job_.out.width - kHeld);
      loaded.packets[1][0] = *reinterpret_cast<const Packet*>(gain);
    }
    const auto* const factors =
        reinterpret_cast<const float2*>(static_cast<const float*>(source.row_factor.data) + row);
    unrolled<kHeld / 2>([&](int pair) {
      const float2 factor = job_.reader.has_row_factor() ? factors[pair] : float2{};
      std::array<std::array<Packet, Reader::kResults>, 2> rows;
      unrolled<2>([&](int i) {
        unrolled<kInputs>([&](int input) {
          loaded.packets[input][0] = own_row(tile * kInputs + input, 2 * pair + i);
        });
        loaded.row_factor = i == 0 ? factor.x : factor.y;
        rows[i] = job_.reader.results(loaded);
      });
      unrolled<Reader::kResults * 2>([&](int i) {
        const int result = i / 2;
        const int half = i % 2;
        const auto word = [&](int j) {
          return pair_down(rows[0][result], rows[1][result], half * kQuad + j);
        };
        const Packet words{word(0), word(1), word(2), word(3)};
        kept(tile, result, half, pair) = words;
      });
    });
  }

  // Calls body(i, values) for each column in one half of the warp's.
  template <class Body>
  __device__ __forceinline__ void rotate_quad(int tile, int result, int half, const Body& body) {
    std::array<std::array<uint32_t, kQuad>, kHeld / 2> pairs;
    unrolled<kHeld / 2>([&](int pair) {
      const Packet words = kept(tile, result, half, pair);
      pairs[pair] = {words.x, words.y, words.z, words.w};
    });
    unrolled<kQuad>([&](int i) {
      body(i, rotate_({pairs[0][i], pairs[1][i], pairs[2][i], pairs[3][i]}));
    });
  }

  __device__ __forceinline__ static int inbox_words() { return gridDim.x * kWarps * kHeld; }

  __device__ __forceinline__ unsigned* inbox(int result, int turn) const {
    unsigned* const inboxes = reinterpret_cast<unsigned*>(&shared_ + 1);
    return inboxes + (turn % 2 * job_.out.results + result) * inbox_words();
  }

  __device__ __forceinline__ void send_maxima(int result, int turn) {
    const int lane = threadIdx.x % kWarp;
    Packet* const to =
        reinterpret_cast<Packet*>(inbox(result, turn)) + 2 * (blockIdx.x * kWarps + warp_);
    unrolled<2>([&](int half) {
      Floats<kQuad> largest{};
      unrolled<kTiles>([&](int tile) {
        if (!has_rows(tile)) return;
        rotate_quad(tile, result, half,
                    [&](int i, const Held& v) { largest[i] = largest_magnitude(v, largest[i]); });
      });
      const Packet own{warp_maximum(largest[0]), warp_maximum(largest[1]), warp_maximum(largest[2]),
                       warp_maximum(largest[3])};
      if (lane < gridDim.x) shared_.arrived[turn % 2].deliver(lane, to + half, own);
    });
  }

  // Gives lane l the scale of the warp's column l % 8. One team of the cluster stores it.
  __device__ __forceinline__ float settle_scale(int result, int column, int turn) const {
    const int lane = threadIdx.x % kWarp;
    const unsigned* words =
        inbox(result, turn) + lane / kHeld * kColumns + member() * kHeld + lane % kHeld;
    unsigned amax = 0;
#pragma unroll 2
    for (int block = 0; block < gridDim.x; ++block) amax = max(amax, words[block * kWarps * kHeld]);
    for (int distance = kHeld; distance < kWarp; distance *= 2)
      amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
    const float scale = int8_scale(__uint_as_float(amax));
    // The last team is the likeliest to have no rows.
    if (blockIdx.x == gridDim.x - 1 && team() == kTeams - 1 && lane < kHeld)
      job_.out.store_scale(result, column + lane, scale);
    return scale;
  }

  __device__ __forceinline__ void store(int tile, int result, int column, float scale) {
    const Rows& q = job_.out.operands[result].q;
    if (!q || !has_rows(tile)) return;
    const float reciprocal = fast_reciprocal(scale);
    int8_t* to = q.pointer<int8_t>(column) + top(tile) + place_in_run() * kHeld;
    unrolled<2>([&](int half) {
      rotate_quad(tile, result, half, [&](int i, const Held& values) {
        *reinterpret_cast<uint2*>(to) =
            quantized(values, __shfl_sync(kWholeWarp, reciprocal, half * kQuad + i));
        to += q.stride;
      });
    });
  }

  const StripJob<Formula, T>& job_;
  Shared& shared_;
  const Rotator rotate_;
  const unsigned warp_;
  Packet held_[kParkingSlot][2][kHeld / 2];
};

// x is the block's rank in its cluster, and y the cluster's first strip.
template <class Formula, class T, int kTiles>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    strips_kernel(const __grid_constant__ StripJob<Formula, T> job) {
#if __CUDA_ARCH__ >= 900 || !defined(__CUDA_ARCH__)
  extern __shared__ __align__(1024) Packet memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kTeams * kSlots)
    shared.filled[threadIdx.x / kSlots][threadIdx.x % kSlots].open(1);
  if (threadIdx.x < 2) shared.arrived[threadIdx.x].open(1);
  if (threadIdx.x < kStreamed<Formula>) prefetch_map(job.inputs[threadIdx.x]);
  __syncthreads();
  arrive_in_cluster();
  StripWarp<Formula, T, kTiles> warp(job, shared);
  await_earlier_kernels();
  admit_next_kernel();
  warp.run();
#endif
}

template <class Formula, class T, int kTiles>
void launch_strips(const CudaCall& call, const StripJob<Formula, T>& job, int blocks) {
  constexpr auto kKernel = strips_kernel<Formula, T, kTiles>;
  lift_limits<kKernel>(call.device, /*static_shared_bytes=*/0);
  LaunchShape shape{static_cast<unsigned>(blocks), kWarps * kWarp,
                    Shared::bytes(job.out.results, blocks), blocks};
  const int64_t strips = ceil_div(job.out.width, kColumns);
  // A cluster takes many strips, since it reads each while it works on the last. But not too many:
  // if another kernel holds some multiprocessors, as NCCL's do, their clusters start late.
  const int64_t rounds = ceil_div(strips, resident_count(call, kKernel, shape));
  const int64_t each = ceil_div(rounds, ceil_div(rounds, kMaxStrips));
  shape.grid.y = static_cast<unsigned>(std::min<int64_t>(ceil_div(strips, each), kMaxGridHeight));
  launch(call, kKernel, shape, job);
}

template <class Formula, class T>
bool quantize_in_strips_of(const CudaCall& call, const QuantizeColumns<Formula>& op) {
  const DeviceLimits& limits = call.device.limits();
  const PacketReader<Formula, T> reader{op.source};
  StripJob<Formula, T> job{{}, reader, {call.workspace, op, reader}};
  // The smallest cluster that holds a strip. Large ones leave more multiprocessors unused.
  constexpr int kMaxTiles = kSlots / kStreamed<Formula>;
  const int64_t runs = ceil_div(op.source.rows, kRotatedRun);
  const int64_t blocks = std::max<int64_t>(ceil_div(runs, kTeams * kMaxTiles), 2);
  if (blocks > limits.max_cluster_blocks ||
      std::cmp_greater(Shared::bytes(job.out.results, blocks), limits.max_shared_bytes))
    return false;

  for (int input = 0; input < kStreamed<Formula>; ++input) {
    job.inputs[input] =
        map_matrix<2>(op.source.inputs[input], reader.width(), kColumns,
                      {{{op.source.rows / kHeld, kHeld, kWarp}, {kHeld, 1, kHeld}}});
  }
  const auto launchers =
      std::array{launch_strips<Formula, T, 1>, launch_strips<Formula, T, std::min(2, kMaxTiles)>,
                 launch_strips<Formula, T, kMaxTiles>};
  launchers[ceil_div(runs, kTeams * blocks) - 1](call, job, static_cast<int>(blocks));
  return true;
}

}  // namespace

template <class Formula>
bool quantize_in_strips(CudaCall call, const QuantizeColumns<Formula>& op) {
  const Int8Source<Formula>& source = op.source;
  const auto has_own_rows = [&](const Rows& input) { return input.stride >= source.part_width; };
  const bool is_copyable =
      source.rows % kHeld == 0 && suits_packets(source) && is_aligned(source.row_factor) &&
      std::all_of(source.inputs.begin(), source.inputs.begin() + kStreamed<Formula>, has_own_rows);
  // The tile kernel has one pass too for a single run, or for scales alone, where it gets through
  // SwiGLU's arithmetic sooner.
  const bool is_faster =
      source.rows > kRotatedRun && (op.out || op.last_result || kStreamed<Formula> == 1);
  if (call.device.limits().max_cluster_blocks == 1 || !is_copyable || !is_faster) return false;
  if (source.inputs[0].dtype == DType::kBF16) return quantize_in_strips_of<Formula, BF16>(call, op);
  return source.inputs[0].dtype == DType::kF16 && quantize_in_strips_of<Formula, F16>(call, op);
}

template bool quantize_in_strips(CudaCall, const QuantizeColumns<Unchanged>&);
template bool quantize_in_strips(CudaCall, const QuantizeColumns<Gain>&);
template bool quantize_in_strips(CudaCall, const QuantizeColumns<SwiGluResult>&);
template bool quantize_in_strips(CudaCall, const QuantizeColumns<SwiGluGradients>&);

}  // namespace stepfuse::cuda
