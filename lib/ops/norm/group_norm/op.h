#pragma once

#include <stepfuse/norm.h>

#include <array>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/norm/group_norm/tiling.h"

namespace stepfuse {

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

  GroupTiling tiling(TileSize size) const { return {shape, size, 1, {x, y}}; }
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

  // With a group on chip, each channel is summed in parts: the runs of columns that `lanes`
  // neighbouring lanes hold.
  struct OnChipParts {
    int lanes = 0;      // 0 if channels are not whole runs that are long enough to pay
    int run_shift = 0;  // log2 of a run's columns
    int64_t count = 0;  // for each channel
  };
  OnChipParts on_chip_parts() const;

  GroupTiling tiling(TileSize size) const { return {shape, size, 2, {dy, x, dx}}; }
  // Each segment's sums of dy and of dy * h are a row's two halves. Many rows are first folded to
  // this many, which follow them.
  static constexpr int64_t kFoldedRows = 32;
  float* take_segment_sums(const GroupTiling& tiling, Workspace& workspace) const;

  struct CudaScratch {
    std::array<float, 2>* sums;     // [batch, channels, parts]: of dy and dy * h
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
