// The tiled MLP is a sequence of GEMMs and gated activations, so it has no back-end code of its
// own.
#pragma once

#include <stepfuse/mlp.h>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/mlp/gated/op.h"

namespace stepfuse {

// What the two directions share, and how they cut the rows into tiles.
struct TiledMlp {
  int64_t rows = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  Rows x;
  Rows gate_weight;
  Rows up_weight;
  Rows down_weight;
  Activation activation;

  int64_t tile_rows = 0;          // the caller's limit, or 0
  bool rounds_each_tile = false;  // into a 16-bit weight gradient
  bool needs_dproduct = false;

  // Scratch for one tile, each [rows, intermediate]. The product is activation(gate) * up.
  struct Tile {
    int64_t rows = 0;
    Rows gate;
    Rows up;
    Rows dproduct;
  };
  // Takes the largest equal tiles that fit. What it leaves is the GEMMs'.
  Tile take_tile(Workspace& workspace, Backend backend) const;
  WorkspaceSize workspace(Backend backend) const;
};

struct TiledMlpForward : TiledMlp {
  Rows y;

  static stepfuse_tiled_mlp_forward_args defaults() { return {}; }
  static TiledMlpForward parse(const stepfuse_tiled_mlp_forward_args& args, Arguments& check);
};

struct TiledMlpBackward : TiledMlp {
  Rows dy;
  Rows dx;
  Rows dgate_weight;
  Rows dup_weight;
  Rows ddown_weight;
  bool accumulate = false;

  static stepfuse_tiled_mlp_backward_args defaults() { return {}; }
  static TiledMlpBackward parse(const stepfuse_tiled_mlp_backward_args& args, Arguments& check);

  bool has_work() const { return needs_dproduct || ddown_weight; }
  WorkspaceSize workspace(Backend backend) const {
    return has_work() ? TiledMlp::workspace(backend) : WorkspaceSize{};
  }
};

}  // namespace stepfuse
