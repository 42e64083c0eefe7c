// The row engine runs a kernel's arithmetic over rows of any width, alignment and float dtype: on
// part of a warp, a block or a cluster, as row_plan.h decides. A kernel is a struct with
//
//   static constexpr RowPattern kPattern;
//   static constexpr int kSlots;  packets a thread should have: more, the costlier a row's set-up
//   auto inputs() const;          an array of Rows of one dtype; all but the first are optional
//   bool aligned() const;         whether everything else that its slots load or store is aligned
//   auto column_sums() const;     optional: an array of one or two ParameterGradient
//   int least_team() const;       optional: lanes of a warp that must share a row
//   template <class Row> __device__ void operator()(Row& row) const;      see row.cuh
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "cuda/column_sums.h"
#include "cuda/launch.cuh"
#include "cuda/row.cuh"
#include "cuda/row_column_sums.cuh"
#include "cuda/scratch.h"

namespace stepfuse::cuda {

template <class Kernel>
concept SumsColumns = requires(const Kernel& kernel) {
  kernel.column_sums();
};

template <class Kernel, class T, size_t kInputs, bool kAligned, bool kStaged>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    row_kernel(const __grid_constant__ Kernel kernel, const __grid_constant__ RowJob<kInputs> job) {
  Row<T, kInputs, Kernel::kPattern, kAligned, kStaged, SumsColumns<Kernel>> row(job);
  await_earlier_kernels();
  if constexpr (SumsColumns<Kernel>) {
    clear_column_sums<kStaged>(row.thread());
    for (; row.block_has_row(); row.advance()) kernel(row);
    if (kStaged && job.column_sums > 0) flush_column_sums(row.thread());
  } else {
    kernel(row);
  }
}

// Lifts a kernel's limits on shared memory and cluster size, once for each device.
template <auto kKernel>
void lift_limits(const Device& device) {
  static std::atomic<uint64_t> lifted_shared{0};
  static std::atomic<uint64_t> lifted_cluster{0};
  const auto lift = [&](std::atomic<uint64_t>& lifted, cudaFuncAttribute limit, int value) {
    const uint64_t bit = device.number() < 64 ? uint64_t{1} << device.number() : 0;
    if ((lifted.load() & bit) != 0) return;
    check(cudaFuncSetAttribute(kKernel, limit, value), "configuring a kernel");
    lifted |= bit;
  };
  lift(lifted_shared, cudaFuncAttributeMaxDynamicSharedMemorySize,
       device.limits().max_shared_bytes - kRowStaticSharedBytes);
  if (device.limits().max_cluster_blocks > 1) {
    lift(lifted_cluster, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  }
}

inline RowGrid row_grid(const RowProblem& problem, const DeviceLimits& limits) {
  const RowPlan plan = plan_rows(problem, limits);
  const int slot_columns = plan.team_threads * (sizeof(Packet) / problem.element_bytes);
  return {
      .rows = static_cast<unsigned>(problem.rows),
      .width = static_cast<int>(problem.width),
      .aligned = problem.aligned,
      .plan = plan,
      .team_shift = plan.rows_per_block > 1 ? std::countr_zero<unsigned>(plan.team_threads) : 31,
      .slot_columns = slot_columns,
      .segment_columns = plan.slots * slot_columns,
      .column_sums = problem.column_sums};
}

template <class Kernel>
auto row_job(const CudaCall& call, int64_t rows, int64_t width, const Kernel& kernel) {
  const auto inputs = kernel.inputs();
  RowProblem problem{Kernel::kPattern, rows, width, size_of(inputs[0].dtype)};
  problem.wanted_slots = Kernel::kSlots;
  problem.aligned = kernel.aligned() && width * problem.element_bytes % sizeof(Packet) == 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    problem.aligned = problem.aligned && is_aligned(inputs[i]);
    if (inputs[i]) problem.inputs = i + 1;
  }
  if constexpr (SumsColumns<Kernel>) {
    static_assert(Kernel::kPattern == RowPattern::kMultiPass);
    const auto sums = kernel.column_sums();
    if (width > 0 && (sums.front() || sums.back())) problem.column_sums = sums.size();
  }
  if constexpr (requires { kernel.least_team(); }) problem.least_team = kernel.least_team();
  return RowJob<inputs.size()>{row_grid(problem, call.device.limits()), inputs};
}

template <class T, bool kAligned, bool kStaged, class Kernel, size_t kInputs>
void launch_rows(CudaCall call, const Kernel& kernel, RowJob<kInputs> job) {
  constexpr auto kKernel = row_kernel<Kernel, T, kInputs, kAligned, kStaged>;
  lift_limits<kKernel>(call.device);
  const RowPlan& plan = job.plan;
  LaunchShape shape{plan.row_blocks, plan.block_threads, static_cast<size_t>(plan.shared_bytes()),
                    Kernel::kPattern == RowPattern::kMap ? 1 : plan.row_blocks};
  int64_t groups = ceil_div<int64_t>(job.rows, plan.rows_per_block);
  const int64_t partial_floats = int64_t{job.column_sums} * job.width;
  if (partial_floats > 0 && groups > 0) {
    const auto room = static_cast<int64_t>(call.workspace.left() / sizeof(float)) / partial_floats;
    const int64_t most = std::min({room, resident_count(call, kKernel, shape), kMaxPartialRows});
    groups = looping_groups(plan, job.rows, most, call.device.limits());
    job.partials = call.workspace.take<float>(groups * partial_floats);
  }
  if (groups * plan.row_blocks > kMaxGridBlocks) {
    unsupported(job.rows, " rows of ", job.width, " are more than one launch can cover");
  }
  job.row_step = groups * plan.rows_per_block;
  shape.grid.x = groups * plan.row_blocks;
  if (groups > 0) launch(call, kKernel, shape, kernel, job);

  if constexpr (SumsColumns<Kernel>) {
    const auto sums = kernel.column_sums();
    const Rows partials{job.partials, DType::kF32, partial_floats};
    const ParameterGradient second = sums.size() == 2 ? sums.back() : ParameterGradient{};
    finish_column_sums(call, job.width, {partials, groups, sums.front()},
                       {partials.from(0, job.width), groups, second});
  }
}

template <class Kernel>
void run_rows(const CudaCall& call, int64_t rows, int64_t width, const Kernel& kernel) {
  const auto job = row_job(call, rows, width, kernel);
  dispatch_float(job.inputs[0].dtype, [&]<class T>(T) {
    dispatch_bool(job.aligned, [&]<bool kAligned>(std::bool_constant<kAligned>) {
      constexpr bool kMayStage = Kernel::kPattern == RowPattern::kMultiPass;
      if (job.plan.staged()) return launch_rows<T, kAligned, kMayStage>(call, kernel, job);
      launch_rows<T, kAligned, false>(call, kernel, job);
    });
  });
}

}  // namespace stepfuse::cuda
