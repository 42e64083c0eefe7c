#pragma once

#include <stepfuse/norm.h>

#include <array>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

// Tensors are Rows with one sample a row.
struct GroupShape {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t positions = 0;
  int64_t groups = 1;
  int64_t group_channels = 0;
  bool channels_last = false;

  constexpr int64_t group_size() const { return group_channels * positions; }
  constexpr bool empty() const { return batch * channels * positions == 0; }

  // Counted over the whole batch.
  constexpr int64_t group_of(int64_t sample, int channel) const {
    return sample * groups + channel / static_cast<int>(group_channels);
  }

  // One channel of one sample, at every position.
  STEPFUSE_HOST_DEVICE Values channel(const Rows& tensor, int64_t sample, int64_t index) const {
    return {tensor.from(sample, index * (channels_last ? 1 : positions)).data, tensor.dtype,
            channels_last ? channels : 1};
  }

  // The GPU sums each channel of each sample in parts of at least this many positions.
  constexpr int64_t least_part() const { return channels_last ? 256 : 4096; }
  constexpr int64_t most_parts() const { return ceil_div(positions, least_part()); }
};

struct GroupNormForward {
  GroupShape shape;
  Rows x;
  Values weight;
  Values bias;
  float eps = 0;
  Rows y;
  Values mean;
  Values rstd;

  static stepfuse_group_norm_forward_args defaults();
  static GroupNormForward parse(const stepfuse_group_norm_forward_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  struct CudaScratch {
    std::array<double, 2>* moments;    // [batch, channels, parts]: two sums
    std::array<float, 2>* statistics;  // [batch, groups]: mean and rstd
  };
  CudaScratch take_scratch(Workspace& workspace) const;
};

struct GroupNormBackward {
  GroupShape shape;
  Rows dy;
  Rows x;
  Values weight;
  Values mean;
  Values rstd;
  Rows dx;
  ParameterGradient dweight;
  ParameterGradient dbias;

  static stepfuse_group_norm_backward_args defaults();
  static GroupNormBackward parse(const stepfuse_group_norm_backward_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  constexpr bool wants_parameters() const { return dweight || dbias; }

  // With a group on chip, each channel is summed in parts: its overlaps with the runs of columns
  // that `lanes` neighbouring lanes hold.
  struct OnChipParts {
    int lanes = 0;      // 0 if channels are too short for that path to pay
    int run_shift = 0;  // log2 of a run's columns
    int64_t count = 0;  // for each channel
  };
  OnChipParts on_chip_parts() const;

  struct CudaScratch {
    std::array<float, 2>* sums;     // [batch, channels, parts]: of dy and dy * h
    std::array<float, 2>* means;    // [batch, groups]: of m and m * h
    std::array<double, 2>* shares;  // [shares, channels]: of the sums, when channels are few
  };
  static constexpr int64_t kMaxShares = 1024;
  CudaScratch take_scratch(Workspace& workspace) const;
};

void run(CpuCall call, const GroupNormForward& op);
void run(CpuCall call, const GroupNormBackward& op);
void run(CudaCall call, const GroupNormForward& op);
void run(CudaCall call, const GroupNormBackward& op);

}  // namespace stepfuse
