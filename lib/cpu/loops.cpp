#include "cpu/loops.h"

#include <exception>

#include "cpu/fork.h"

namespace stepfuse::cpu {
namespace {

// Below this many elements, waking the other threads costs more than it saves.
constexpr int64_t kLeastParallelWork = 65536;
constexpr int64_t kMaxPartialSums = 64;

// An exception must not leave an OpenMP region, so one is carried out of it.
void loop(int64_t count, bool parallel, const std::function<void(int64_t)>& body) {
  std::exception_ptr failure;
  const bool shared = parallel && count > 1;
  if (shared) note_thread_pool();
#pragma omp parallel for schedule(static) if (shared)
  for (int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
#pragma omp critical(stepfuse_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

void for_each_row(int64_t rows, int64_t width, const std::function<void(int64_t)>& body) {
  loop(rows, rows * width >= kLeastParallelWork, body);
}

std::vector<double> sum_over_rows(int64_t rows, int64_t width,
                                  const std::function<void(int64_t, std::span<double>)>& body) {
  const int64_t parts = std::min(ceil_div(rows, 4), kMaxPartialSums);
  std::vector<std::vector<double>> partials(parts);
  loop(parts, true, [&](int64_t part) {
    partials[part].resize(width);
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      body(row, partials[part]);
    }
  });
  std::vector<double> sums(width);
  for (const auto& partial : partials) {
    for (int64_t i = 0; i < width; ++i) sums[i] += partial[i];
  }
  return sums;
}

}  // namespace stepfuse::cpu
