#pragma once

#include <stepfuse/rope.h>

#include <cmath>
#include <numbers>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct RopeTable {
  int64_t rows = 0;
  int64_t pairs = 0;
  Rows cos;
  Rows sin;
  Values positions;
  double theta = 0;
  stepfuse_rope_scaling scaling = STEPFUSE_ROPE_SCALING_DEFAULT;
  double factor = 1;
  double original_length = 0;
  // Frequencies pass between plain and slowed over this stretch: of turns in the original length
  // for LLAMA3, and of pair numbers for YARN.
  double ramp_start = 0;
  double ramp_end = 1;
  double amplitude = 1;

  static stepfuse_rope_table_args defaults();
  static RopeTable parse(const stepfuse_rope_table_args& args, Arguments& check);

  STEPFUSE_HOST_DEVICE double frequency(int64_t pair) const {
    const double plain = pow(theta, -static_cast<double>(pair) / static_cast<double>(pairs));
    double slowed_share = scaling == STEPFUSE_ROPE_SCALING_LINEAR ? 1 : 0;
    if (scaling == STEPFUSE_ROPE_SCALING_LLAMA3) {
      slowed_share = 1 - ramp(original_length * plain / (2 * std::numbers::pi));
    }
    if (scaling == STEPFUSE_ROPE_SCALING_YARN) slowed_share = ramp(static_cast<double>(pair));
    return (1 - slowed_share) * plain + slowed_share * plain / factor;
  }

  STEPFUSE_HOST_DEVICE void write(int64_t row, int64_t pair) const {
    const int64_t position = positions ? positions.get_integer(row) : row;
    const double angle = static_cast<double>(position) * frequency(pair);
    cos[row].set(pair, static_cast<float>(amplitude * ::cos(angle)));
    sin[row].set(pair, static_cast<float>(amplitude * ::sin(angle)));
  }

 private:
  STEPFUSE_HOST_DEVICE double ramp(double value) const {
    return fmin(fmax((value - ramp_start) / (ramp_end - ramp_start), 0.0), 1.0);
  }
};

void run(CpuCall call, const RopeTable& op);
void run(CudaCall call, const RopeTable& op);

}  // namespace stepfuse
