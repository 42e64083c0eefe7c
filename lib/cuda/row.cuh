// One thread's view of the row that its team is working on.
//
// Staged, each thread copies its own slots into its own cells of shared memory and reads no others,
// so passes need no barrier, and the row's width is a loop count rather than a template parameter.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <array>

#include "cuda/reduce.cuh"
#include "cuda/row_plan.h"
#include "cuda/row_slot.cuh"

namespace stepfuse::cuda {

template <size_t kInputs>
struct RowJob {
  int64_t rows;
  int width;
  bool aligned;
  RowPlan plan;
  int rows_per_block;
  int64_t row_step;  // rows that the whole grid covers at once
  std::array<Rows, kInputs> inputs;
  int input_count;  // up to the last that is given
  int column_sums;  // 0 if none is wanted
  float* partials;  // [row_step / rows_per_block, column_sums, width]
};

template <class T, size_t kInputs, RowPattern kPattern, bool kAligned, bool kStaged>
class Row {
 public:
  using Element = T;
  using Slot = cuda::Slot<T, kAligned, kStaged>;
  static constexpr bool kIsAligned = kAligned;

  __device__ __forceinline__ explicit Row(const RowJob<kInputs>& job) : job_(job) {
    const RowPlan& plan = job.plan;
    group_ = blockIdx.x;
    if (plan.row_blocks > 1) {
      group_ /= plan.row_blocks;
      rank_ = blockIdx.x - group_ * plan.row_blocks;
      if constexpr (kPattern != RowPattern::kMap) announce_to_cluster();
    }
    if (job.rows_per_block > 1) team_ = threadIdx.x >> (__ffs(plan.team_threads) - 1);
    member_ = threadIdx.x - team_ * plan.team_threads;
    first_column_ = segment_start() + member_ * (kAligned ? kCount : 1);
    block_row_ = int64_t{group_} * job.rows_per_block;
  }

  // A team beyond the last row repeats its index but has no slots and no leader. It still runs the
  // kernel, because reductions need whole warps.
  __device__ int64_t index() const { return live() ? block_row_ + team_ : job_.rows - 1; }
  __device__ int width() const { return job_.width; }
  // True of one thread a row.
  __device__ bool leader() const { return member_ == 0 && rank_ == 0 && live(); }

  // Calls body(slot) for each of this thread's slots, in column order.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    pass<false>(body);
  }

  // The same, as the row's last pass: each slot, once used, starts loading the block's next row.
  template <class Body>
  __device__ __forceinline__ void finish(const Body& body) {
    pass<true>(body);
  }

  // Writes one value across a row, reading nothing.
  __device__ __forceinline__ void fill(const Rows& out, float value) const {
    const Packet packet = pack<T>(Slot::map([&](int) { return value; }));
    for (int column = first_column_; column < end_column(); column += slot_step()) {
      columns(column).store(out.pointer<T>(index()), packet);
    }
  }

  // Every thread of the block must call. A value is at most 16 bytes.
  template <class Value, class Combine>
  __device__ __forceinline__ Value reduce(Value value, const Combine& combine,
                                          const Value& identity = {}) {
    static_assert(kPattern != RowPattern::kMap && sizeof(Value) <= sizeof(Packet));
    const RowPlan& plan = job_.plan;
    if (plan.team_threads <= kWarp) {
      value = reduce_lanes(value, plan.team_threads, combine);
      __syncwarp();  // orders the team's memory accesses, as the barrier does for a block
    } else {
      value = reduce_block(value, reinterpret_cast<Value*>(parts()), combine, identity);
    }
    if (plan.row_blocks > 1) {
      if (reductions_ == 0) await_cluster();
      value = reduce_cluster(value, reinterpret_cast<Value*>(parts() + kWarp), rank_,
                             plan.row_blocks, combine, identity);
    }
    ++reductions_;
    return value;
  }

  template <class Value>
  __device__ __forceinline__ Value sum(Value value) {
    return reduce(value, Add{});
  }

  // The row's mean, from each thread's sum.
  __device__ __forceinline__ float mean(float value) {
    return sum(value) * fast_reciprocal(static_cast<float>(job_.width));
  }

  // The engine's own steps.

  __device__ bool block_has_row() const { return block_row_ < job_.rows; }

  __device__ void advance() {
    block_row_ += job_.row_step;
    requested_ = next_requested_;
    next_requested_ = false;
  }

  __device__ void clear_column_sums() const {
    if constexpr (kStaged) {
      for (int slot = 0; slot < job_.plan.slots; ++slot) {
        for (int cell = job_.input_count; cell < job_.plan.slot_packets; ++cell) {
          cells(threadIdx.x, slot)[cell * blockDim.x] = Packet{};
        }
      }
    } else {
      for (int sum = 0; sum < job_.column_sums; ++sum) {
        for (int column = segment_start() + threadIdx.x; column < segment_end();
             column += blockDim.x) {
          partials()[int64_t{sum} * job_.width + column] = 0;
        }
      }
      __syncthreads();  // other threads own these columns from here on
    }
  }

  // Adds up the block's teams, in order, into its row of partial sums.
  __device__ void flush_column_sums() const {
    if constexpr (kStaged) {
      __syncthreads();  // columns are now shared out afresh, so that the writes are contiguous
      const int team_threads = job_.plan.team_threads;
      for (int column = segment_start() + threadIdx.x; column < segment_end();
           column += blockDim.x) {
        const int slot = (column - segment_start()) / slot_step();
        const int within = (column - segment_start()) % slot_step();
        const int member = kAligned ? within / kCount : within % team_threads;
        const int lane = kAligned ? within % kCount : within / team_threads;
        for (int sum = 0; sum < job_.column_sums; ++sum) {
          const int cell = job_.input_count + (sum * kCount + lane) / 4;
          float total = 0;
          for (int thread = member; thread < blockDim.x; thread += team_threads) {
            total +=
                reinterpret_cast<const float*>(cells(thread, slot) + cell * blockDim.x)[lane % 4];
          }
          partials()[int64_t{sum} * job_.width + column] = total;
        }
      }
    }
  }

 private:
  static constexpr int kCount = kLanes<T>;
  // Slots loaded into registers together.
  static constexpr int kBatch = (kInputs == 1 ? 4 : 2) / (kAligned ? 1 : 2);

  __device__ bool live() const { return block_row_ + team_ < job_.rows; }
  __device__ int slot_step() const { return job_.plan.team_threads * kCount; }
  __device__ int segment_start() const { return rank_ * job_.plan.slots * slot_step(); }
  __device__ int segment_end() const {
    return min(segment_start() + job_.plan.slots * slot_step(), job_.width);
  }
  __device__ int end_column() const { return live() ? segment_end() : 0; }
  __device__ bool given(int input) const { return input == 0 || job_.inputs[input]; }

  __device__ SlotColumns<T, kAligned> columns(int first) const {
    return {first, job_.plan.team_threads, job_.width};
  }

  __device__ float* partials() const {
    return job_.partials + int64_t{group_} * job_.column_sums * job_.width;
  }

  // A thread's first cell of a slot. Its others follow a block's width apart, free of bank
  // conflicts.
  __device__ Packet* cells(int thread, int slot) const {
    extern __shared__ Packet staged_cells[];
    return staged_cells + slot * job_.plan.slot_packets * blockDim.x + thread;
  }

  // Alternates between two buffers, so that one barrier a reduction is enough.
  __device__ Packet* parts() const {
    __shared__ Packet buffers[2][kWarp + kMaxClusterBlocks];
    static_assert(sizeof buffers <= kRowStaticSharedBytes);
    return buffers[reductions_ % 2];
  }

  __device__ __forceinline__ void request(Packet* slot_cells, int64_t row, int column) const {
    unrolled<kInputs>([&](int input) {
      if (!given(input)) return;
      __pipeline_memcpy_async(slot_cells + input * blockDim.x,
                              job_.inputs[input].template pointer<T>(row) + column, sizeof(Packet));
    });
  }

  // Calls body(column, packets) for each slot, having loaded kBatch of them first.
  template <class Body>
  __device__ __forceinline__ void stream(const Body& body) const {
    const int end = end_column();
    for (int first = first_column_; first < end; first += kBatch * slot_step()) {
      Packet packets[kBatch][kInputs] = {};
      unrolled<kBatch>([&](int i) {
        const int column = first + i * slot_step();
        unrolled<kInputs>([&](int input) {
          if (column >= end || !given(input)) return;
          packets[i][input] = columns(column).load(job_.inputs[input].template pointer<T>(index()));
        });
      });
      unrolled<kBatch>([&](int i) {
        if (const int column = first + i * slot_step(); column < end) body(column, packets[i]);
      });
    }
  }

  // Calls body(column, cells) for each slot.
  template <class Body>
  __device__ __forceinline__ void walk_cells(const Body& body) const {
    Packet* slot_cells = cells(threadIdx.x, 0);
    const int end = end_column();
#pragma unroll 1
    for (int column = first_column_; column < end; column += slot_step()) {
      body(column, slot_cells);
      slot_cells += job_.plan.slot_packets * blockDim.x;
    }
  }

  __device__ __forceinline__ void stage() {
    if constexpr (kAligned) {
      if (!requested_) {
        walk_cells([&](int column, Packet* slot_cells) { request(slot_cells, index(), column); });
      }
      __pipeline_commit();
      __pipeline_wait_prior(0);
    } else if (!requested_) {
      int slot = 0;
      stream([&](int /*column*/, const Packet* packets) {
        Packet* slot_cells = cells(threadIdx.x, slot++);
        unrolled<kInputs>([&](int input) {
          if (given(input)) slot_cells[input * blockDim.x] = packets[input];
        });
      });
    }
    requested_ = true;
  }

  template <bool kLast, class Body>
  __device__ __forceinline__ void pass(const Body& body) {
    if constexpr (kStaged) {
      stage();
      const int64_t next_row = block_row_ + team_ + job_.row_step;
      next_requested_ = kLast && kAligned && next_row < job_.rows;
      const int step = blockDim.x;
      walk_cells([&](int column, Packet* slot_cells) {
        body(
            Slot{columns(column), index(), slot_cells, step, slot_cells + job_.input_count * step});
        if (next_requested_) request(slot_cells, next_row, column);
      });
    } else {
      stream([&](int column, const Packet* packets) {
        body(Slot{columns(column), index(), packets, 1, partials()});
      });
    }
  }

  const RowJob<kInputs>& job_;
  unsigned group_;  // this block's cluster, or its place among the blocks that share no row
  int rank_ = 0;    // among the blocks that share the row
  int team_ = 0;
  int member_;
  int first_column_;
  int64_t block_row_;
  unsigned reductions_ = 0;
  bool requested_ = false;
  bool next_requested_ = false;
};

}  // namespace stepfuse::cuda
