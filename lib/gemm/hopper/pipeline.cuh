// How operands reach the Hopper kernel's tensor cores: one thread feeds a ring of stages.
#pragma once

#include "gemm/hopper/instructions.cuh"
#include "gemm/low_rank.h"
#include "gemm/tiles.cuh"

namespace stepfuse::cuda::hopper {

inline constexpr int kPair = 2;
inline constexpr int kTile = 256;
inline constexpr int kHalfTile = kTile / kPair;
inline constexpr int kStepBytes = 128;  // of depth
inline constexpr int kBf16Step = kStepBytes / sizeof(BF16);
inline constexpr int kStages = 4;
inline constexpr int kMultiplyingWarps = 8;

constexpr int step_of(Operands operands) {
  return operands == Operands::kInt8 ? kStepBytes : kBf16Step;
}

// The two matrices of a product, as the copy engine reads them.
struct Feed {
  CUtensorMap a;
  CUtensorMap b;
  int steps;
};

// b is [n, depth], or with kBf16Transposed, [depth, n].
inline Feed feed_of(Operands operands, const Rows& a, const Rows& b, int64_t m, int64_t n,
                    int64_t depth) {
  const int step = step_of(operands);
  const RowAxis groups{n / kShuffledRows, kShuffledRows, kHalfTile / kShuffledRows};
  return {map_matrix<1>(a, depth, step, {{{m, 1, kHalfTile}}}),
          operands == Operands::kBf16Transposed
              ? map_matrix<1>(b, n, kBf16Step, {{{depth, 1, kBf16Step}}})
              // The copy engine does what shuffled_row describes.
              : map_matrix<4>(b, depth, step, {{{2, 1, 2}, {4, 8, 4}, {4, 2, 4}, groups}}),
          static_cast<int>(ceil_div(depth, step))};
}

// v's rows must take the order of the product's columns, and a transposed b cannot be shuffled.
inline Feed feed_of(Operands operands, const LowRank& update, int64_t m, int64_t n) {
  Feed feed = feed_of(Operands::kBf16, update.u, update.v, m, n, update.depth);
  if (operands == Operands::kBf16Transposed)
    feed.b = map_matrix<1>(update.v, update.depth, kBf16Step, {{{n, 1, kHalfTile}}});
  return feed;
}

// What a launch multiplies, and in which order.
struct Schedule {
  Feed product;
  Feed update;
  int update_depth;
  TileOrder order;
  unsigned* claimed_tiles;
};

struct Stage {
  int8_t a[kHalfTile][kStepBytes];
  int8_t b[kTile][kStepBytes];
};

// In shared memory. `count` numbers the steps of all of a cluster's tiles.
struct Pipeline {
  // No warp is more than kStages steps behind the thread that claims, so no slot is reused too
  // soon.
  static constexpr int kClaimSlots = 2 * kStages;

  Stage stages[kStages];
  Barrier filled[kStages];
  Barrier emptied[kStages];  // by both blocks, since each writes into the other
  Barrier claimed[kClaimSlots];
  Packet tiles[kClaimSlots];

  __device__ __forceinline__ void open() {
    for (Barrier& barrier : filled) barrier.open(1);
    for (Barrier& barrier : emptied) barrier.open(kPair * kMultiplyingWarps);
    for (Barrier& barrier : claimed) barrier.open(1);
  }

  // The index of the cluster's turn-th tile.
  __device__ __forceinline__ unsigned await_claim(unsigned turn) {
    claimed[turn % kClaimSlots].await(turn / kClaimSlots % 2);
    return tiles[turn % kClaimSlots].x;
  }

  // A multiplying warp calls these two around each step.
  __device__ __forceinline__ const Stage& await_stage(unsigned count) {
    filled[count % kStages].await(count / kStages % 2);
    return stages[count % kStages];
  }
  __device__ __forceinline__ void release_stage(unsigned count) {
    if (const int lane = threadIdx.x % kWarp; lane < kPair) emptied[count % kStages].arrive(lane);
  }

  template <Operands kOperands>
  __device__ __forceinline__ void feed(const Schedule& schedule) {
    constexpr bool kTransposed = kOperands == Operands::kBf16Transposed;
    const int rank = rank_in_cluster();
    for (unsigned turn = 0, count = 0;; ++turn) {
      const unsigned index = claim(schedule, turn);
      if (index >= schedule.order.count()) return;
      const int2 tile = schedule.order[index];
      const int top = tile.y * kTile + rank * kHalfTile;
      const int left = tile.x * kTile + rank * kHalfTile;
      // Each block copies its own rows of a, and half of b for both.
      const auto fill = [&](const Feed& from, int step_size, const auto& copy_b) {
        for (int step = 0; step < from.steps; ++step, ++count) {
          Stage& stage = stages[count % kStages];
          Barrier& barrier = filled[count % kStages];
          emptied[count % kStages].await((count / kStages + 1) % 2);
          barrier.arrive_expecting(sizeof(Stage));
          copy_box(stage.a, from.a, int2{step * step_size, top}, barrier);
          copy_b(&stage.b[rank * kHalfTile], from.b, step * step_size, barrier);
        }
      };
      const auto shuffled = [&](auto* to, const CUtensorMap& map, int depth, Barrier& barrier) {
        copy_box_to_pair(to, map, depth, left / kShuffledRows, barrier);
      };
      const auto in_order = [&](auto* to, const CUtensorMap& map, int depth, Barrier& barrier) {
        copy_box_to_pair(to, map, int2{depth, left}, barrier);
      };
      const auto squares = [&](auto* to, const CUtensorMap& map, int depth, Barrier& barrier) {
        copy_box_to_pair(to, map, int2{left, depth}, barrier);
        copy_box_to_pair(to + kBf16Step, map, int2{left + kBf16Step, depth}, barrier);
      };
      if constexpr (kTransposed) {
        fill(schedule.product, kBf16Step, squares);
        fill(schedule.update, kBf16Step, in_order);
      } else {
        fill(schedule.product, step_of(kOperands), shuffled);
        fill(schedule.update, kBf16Step, shuffled);
      }
    }
  }

 private:
  __device__ __forceinline__ unsigned claim(const Schedule& schedule, unsigned turn) {
    const unsigned slot = turn % kClaimSlots;
    claimed[slot].arrive_expecting(sizeof(Packet));
    if (rank_in_cluster() == 0) {
      const Packet next{atomicAdd(schedule.claimed_tiles, 1)};
      unrolled<kPair>([&](int to) { claimed[slot].deliver(to, &tiles[slot], next); });
    }
    return await_claim(turn);
  }
};

}  // namespace stepfuse::cuda::hopper
