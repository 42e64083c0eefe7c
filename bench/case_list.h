// What is measured. Each file in cases/ adds its family's cases with BENCH_CASES.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "workload.h"

namespace bench {

// The report's tables, in the order in which they run. The last five heat the card with GEMMs.
enum Group {
  kCopy,  // the one large copy that sets the speed of memory
  kHeadline,
  kModels,  // awkward shapes from real models
  kFused,
  kFp8,
  kStreaming,
  kArithmetic,
  kOther,
  kSweep,
  kSmall,
  kHost,  // times the calls on the host, not the work that they enqueue; not run on the CPU
  kInt8,
  kLora,
  kFlash,
  kLinear,
  kChunked,
};

enum class Pass { kForward, kBackward };

inline constexpr std::array kPasses{Pass::kForward, Pass::kBackward};

inline const char* name_of(Pass pass) { return pass == Pass::kForward ? "forward" : "backward"; }

// Makes a case's tensors in a workload and returns its call.
using Builder = std::function<Work(Workload&)>;

// The builder that calls function(workload, parameters...).
Builder builder(auto function, auto... parameters) {
  return [=](Workload& workload) { return function(workload, parameters...); };
}

struct Case {
  Group group;
  // group/operator/pass/dtype/shape
  std::string name;
  int64_t rows = 0;
  Builder build;
  // If given, it is timed in turns with the case, which is reported as a multiple of it. Otherwise
  // the case is reported as a share of copy speed.
  Builder baseline{};
  // Sets of tensors used in rotation, so that small ones do not stay in the cache.
  int copies = 1;
  // The CPU back end repeats this many of the last rows.
  int64_t checked_rows = 8;
};

// Names cases, and gives the CPU fewer rows. Each name has the shape that is run.
class CaseList {
 public:
  using RowCall = Work (*)(Workload&, Pass, stepfuse_dtype, int64_t width);

  // Every registered case, in the order in which they run.
  static std::vector<Case> all(stepfuse_backend backend);
  // For BENCH_CASES.
  static bool register_cases(int position, void (*add_cases)(CaseList&));

  // A size as this back end runs it.
  int64_t shrunk(int64_t size) const;

  Case& add(Group group, const char* op, const char* pass, stepfuse_dtype dtype, int64_t rows,
            const std::string& row_shape, const Builder& build);
  // One pass of function(workload, dtype, width).
  Case& one(Group group, const char* op, const char* pass, auto function, int64_t rows,
            int64_t width, stepfuse_dtype dtype = kBF16) {
    return add(group, op, pass, dtype, rows, std::to_string(width),
               builder(function, dtype, width));
  }
  // The forward and the backward pass.
  void both(Group group, const char* op, RowCall call, int64_t rows, int64_t width,
            stepfuse_dtype dtype = kBF16);
  // Both passes at each size of the sweep.
  void sweep(const char* op, RowCall call);

 private:
  explicit CaseList(stepfuse_backend backend) : on_cpu_(backend == STEPFUSE_BACKEND_CPU) {}

  bool on_cpu_;
  std::vector<Case> cases_;
};

struct SweepSize {
  int64_t rows;
  int64_t width;
  stepfuse_dtype dtype;
};
// 512 MiB at each of many widths, in bf16 and in fp32.
std::vector<SweepSize> sweep_sizes();

// As in "4x4096".
std::string shape_text(Workload::Sizes sizes);

}  // namespace bench

// Starts a block that adds cases to `list`. Within each group, blocks run in order of `position`.
#define BENCH_CASES(position)                                                                  \
  void add_cases_##position(CaseList& list);                                                   \
  const bool kRegistered##position = CaseList::register_cases(position, add_cases_##position); \
  void add_cases_##position(CaseList& list)
