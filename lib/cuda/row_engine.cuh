// The row engine runs a kernel's arithmetic over rows of any width, alignment and float dtype: on
// part of a warp, a block or a cluster, as row_plan.h decides. A kernel is a struct with
//
//   static constexpr RowPattern kPattern;
//   static constexpr int kSlots;  packets a thread should have: more, the costlier a row's set-up
//   auto inputs() const;          an array of Rows of one dtype; all but the first are optional
//   bool aligned() const;         whether everything else that its slots load or store is aligned
//   bool peels() const;           optional: whether all that it stores is in step with its first
//                                 input, and it loads nothing else by column
//   int least_team() const;       optional: lanes of a warp that must share a row
//   template <class Row> __device__ void operator()(Row& row) const;      see row.cuh
//
// A kernel that also sums columns over the rows has, in place of kSlots,
//
//   auto row_values() const;      an array of F32 Values, one a row, which operator() gets too
//   int64_t samples() const;      equal runs of rows, each with its own sums and constants
//   auto column_sums() const;     one or two ParameterGradient [samples, width], each optional
//   template <class Columns> __device__ auto constants(const Columns&, unsigned sample) const;
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/column_sums.h"
#include "cuda/launch.cuh"
#include "cuda/lift_limits.cuh"
#include "cuda/row.cuh"
#include "cuda/row_columns.cuh"

namespace stepfuse::cuda {

template <class Kernel>
concept SumsColumns = requires(const Kernel& kernel) {
  kernel.column_sums();
};

template <class Kernel>
concept Peels = requires(const Kernel& kernel) {
  kernel.peels();
};

template <class Kernel, class T, size_t kInputs, Gang kGang, bool kStaged>
__global__ void __launch_bounds__(SumsColumns<Kernel> ? kMaxLoopingThreads : kMaxRowThreads, 1)
    row_kernel(const __grid_constant__ Kernel kernel, const __grid_constant__ RowJob<kInputs> job) {
  RowThread<T, kGang> thread(job);
  await_earlier_kernels();

  if constexpr (SumsColumns<Kernel>) {
    constexpr int kSums = std::tuple_size_v<decltype(kernel.column_sums())>;
    using Kept = std::conditional_t<kStaged, HeldColumns<T, kGang, Kernel, kSums>,
                                    StreamedColumns<T, kGang, Kernel, kSums>>;
    thread.find_sample();
    Kept kept(thread, kernel);
    Row<T, kInputs, Kernel::kPattern, kGang, kStaged, Kept> row(job, thread, kept);
    RowValues values(kernel.row_values(), row);
    row.prefetch();
    kept.load_constants();
    for (; row.block_has_row(); row.advance()) kernel(row, values.take(row));
    if (job.partials != nullptr) kept.flush();
  } else {
    NoColumns kept;
    Row<T, kInputs, Kernel::kPattern, kGang, kStaged, NoColumns> row(job, thread, kept);
    kernel(row);
  }
}

inline RowGrid row_grid(const RowProblem& problem, const DeviceLimits& limits) {
  const RowPlan plan = plan_rows(problem, limits);
  const int slot_columns = plan.team_threads * (sizeof(Packet) / problem.element_bytes);
  return {.rows = static_cast<unsigned>(problem.rows),
          .width = static_cast<int>(problem.width),
          .aligned = problem.aligned,
          .peeled = problem.peeled,
          .plan = plan,
          .team_reciprocal = ceil_div(1 << 20, plan.team_threads),
          .slot_columns = slot_columns,
          .segment_columns = plan.slots * slot_columns,
          .column_sums = problem.column_sums,
          .samples = static_cast<unsigned>(problem.samples),
          .sample_rows = static_cast<unsigned>(problem.sample_rows())};
}

template <class Kernel>
auto row_job(const CudaCall& call, int64_t rows, int64_t width, const Kernel& kernel) {
  const auto inputs = kernel.inputs();
  RowProblem problem{Kernel::kPattern, rows, width, size_of(inputs[0].dtype)};

  problem.aligned = kernel.aligned() && width * problem.element_bytes % sizeof(Packet) == 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    problem.aligned = problem.aligned && is_aligned(inputs[i]);
    if (inputs[i]) problem.inputs = i + 1;
  }
  if constexpr (Peels<Kernel>) {
    const auto in_step = [&](const Rows& rows) { return is_in_step(rows, inputs[0]); };
    if (!problem.aligned && kernel.peels() && std::ranges::all_of(inputs, in_step)) {
      problem.aligned = problem.peeled = true;
    }
  }
  if constexpr (SumsColumns<Kernel>) {
    static_assert(Kernel::kPattern == RowPattern::kMultiPass);
    problem.column_sums = kernel.column_sums().size();
    problem.samples = kernel.samples();
  } else {
    problem.wanted_slots = Kernel::kSlots;
  }
  if constexpr (requires { kernel.least_team(); }) problem.least_team = kernel.least_team();
  return RowJob<inputs.size()>{row_grid(problem, call.device.limits()), inputs};
}

template <class T, Gang kGang, bool kStaged, class Kernel, size_t kInputs>
void launch_rows(CudaCall call, const Kernel& kernel, RowJob<kInputs> job) {
  constexpr auto kKernel = row_kernel<Kernel, T, kInputs, kGang, kStaged>;
  lift_limits<kKernel>(call.device);
  const RowPlan& plan = job.plan;
  LaunchShape shape{plan.row_blocks, plan.block_threads, static_cast<size_t>(plan.shared_bytes()),
                    Kernel::kPattern == RowPattern::kMap ? 1 : plan.row_blocks};
  int64_t groups = ceil_div<int64_t>(job.sample_rows, plan.rows_per_block);
  const int64_t sum_floats = int64_t{job.samples} * job.width;
  const int64_t partial_floats = job.column_sums * sum_floats;
  if constexpr (SumsColumns<Kernel>) {
    const auto sums = kernel.column_sums();
    int64_t most = groups_per_sample(resident_count(call, kKernel, shape), job.samples);
    if (partial_floats > 0 && (sums.front() || sums.back())) {
      most = std::min<int64_t>(most, call.workspace.left() / sizeof(float) / partial_floats);
      job.partials = call.workspace.take<float>(most * partial_floats);
    }
    // As few as finish in the same number of rounds, so that the last round is a full one.
    if (groups > 0) groups = ceil_div(groups, ceil_div(groups, most));
  }
  if (job.samples * groups * plan.row_blocks > kMaxGridBlocks) {
    fail(STEPFUSE_UNSUPPORTED, job.rows, " rows of ", job.width,
         " are more than one launch can cover");
  }
  job.row_step = groups * plan.rows_per_block;
  job.sample_groups = groups;
  shape.grid.x = job.samples * groups * plan.row_blocks;
  if (groups > 0) launch(call, kKernel, shape, kernel, job);

  if constexpr (SumsColumns<Kernel>) {
    const auto sums = kernel.column_sums();
    const Rows partials{job.partials, DType::kF32, partial_floats};
    const ParameterGradient second = sums.size() == 2 ? sums.back() : ParameterGradient{};
    finish_column_sums(call, sum_floats, {partials, groups, sums.front()},
                       {partials.from(0, sum_floats), groups, second});
  }
}

template <class Kernel, size_t kInputs>
void run_job(const CudaCall& call, const Kernel& kernel, const RowJob<kInputs>& job) {
  dispatch_float(job.inputs[0].dtype, [&]<class T>(T) {
    const auto run_with = [&]<Gang kGang>(std::integral_constant<Gang, kGang>) {
      constexpr bool kMayStage = Kernel::kPattern == RowPattern::kMultiPass;
      // A row that part of a warp can take always fits on chip.
      constexpr bool kMustStage = kMayStage && kGang == Gang::kTeam;
      if (job.plan.staged()) return launch_rows<T, kGang, kMayStage>(call, kernel, job);
      launch_rows<T, kGang, kMustStage>(call, kernel, job);
    };
    if constexpr (Peels<Kernel>) {
      if (job.peeled) return run_with(std::integral_constant<Gang, Gang::kPeeled>{});
    }
    if (job.aligned) return run_with(std::integral_constant<Gang, Gang::kNone>{});
    if (job.plan.gang_threads < kWarp) return run_with(std::integral_constant<Gang, Gang::kTeam>{});
    run_with(std::integral_constant<Gang, Gang::kWholeWarp>{});
  });
}

// Compiles only the form for aligned rows that need no second reading, and says if it could serve.
template <class Kernel>
bool run_if_ordinary(const CudaCall& call, int64_t rows, int64_t width, const Kernel& kernel) {
  constexpr bool kStaged = Kernel::kPattern == RowPattern::kMultiPass;
  const auto job = row_job(call, rows, width, kernel);
  if (!job.aligned || job.plan.staged() != kStaged) return false;
  dispatch_float(job.inputs[0].dtype,
                 [&]<class T>(T) { launch_rows<T, Gang::kNone, kStaged>(call, kernel, job); });
  return true;
}

template <class Kernel>
void run_rows(const CudaCall& call, int64_t rows, int64_t width, const Kernel& kernel) {
  run_job(call, kernel, row_job(call, rows, width, kernel));
}

}  // namespace stepfuse::cuda
