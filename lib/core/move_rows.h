// Gathering, casting, scaling and filling of rows: the glue between other steps.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/views.h"

namespace stepfuse {

// out[r] = scale * source[index[r]], added to out[r] with `accumulate`.
struct MoveRows {
  int64_t rows = 0;
  int64_t width = 0;
  Rows source{};  // if not given, every element is 1
  Rows out{};
  float scale = 1;
  bool accumulate = false;

  // Optional. An index outside [0, source_rows) gives NaN and raises invalid_count, unless it is
  // negative and `negative_is_zero` is set.
  Values index{};
  int64_t source_rows = 0;
  bool negative_is_zero = false;
  Values invalid_count{};

  static MoveRows fill(Rows out, int64_t rows, int64_t width, float value) {
    return {.rows = rows, .width = width, .out = out, .scale = value};
  }

  // A row of the source, or a constant where there is none.
  struct Origin {
    Values values;
    float constant = 1;
    bool invalid = false;
  };

  STEPFUSE_HOST_DEVICE Origin origin(int64_t row) const {
    if (!source) return {};
    if (!index) return {source[row]};
    const int64_t wanted = index.get_integer(row);
    if (wanted < 0 && negative_is_zero) return {{}, 0};
    if (wanted < 0 || wanted >= source_rows) return {{}, kNaN, true};
    return {source[wanted]};
  }
};

void run(CpuCall call, const MoveRows& move);
void run(CudaCall call, const MoveRows& move);

}  // namespace stepfuse
