// The order of GEMMs and activations, which is the same on both back ends.
#pragma once

#include <algorithm>

#include "core/move_rows.h"
#include "gemm/gemm.h"
#include "ops/mlp/tiled_mlp/op.h"

namespace stepfuse {

template <class Call>
class TiledMlpSteps {
 public:
  TiledMlpSteps(Call call, const TiledMlp& op)
      : call_(call), tile_(op.take_tile(call_.workspace, Call::kBackend)) {}

  template <class Op>
  void run_all(const Op& op) {
    for (int64_t first = 0; first < op.rows; first += tile_.rows) {
      const int64_t rows = std::min(tile_.rows, op.rows - first);
      const Matrix x{op.x.from(first)};
      multiply(rows, op.intermediate, op.hidden, x, transposed(op.gate_weight), tile_.gate);
      multiply(rows, op.intermediate, op.hidden, x, transposed(op.up_weight), tile_.up);
      finish_tile(op, first, rows);
    }
  }

 private:
  void finish_tile(const TiledMlpForward& op, int64_t first, int64_t rows) {
    const Rows product = make_product(op, rows);
    multiply(rows, op.hidden, op.intermediate, {product}, transposed(op.down_weight),
             op.y.from(first));
  }

  void finish_tile(const TiledMlpBackward& op, int64_t first, int64_t rows) {
    const Rows x = op.x.from(first);
    const Rows dy = op.dy.from(first);
    const Rows product = op.needs_dproduct ? differentiate(op, dy, rows) : make_product(op, rows);
    const Rows dgate = tile_.gate;
    const Rows dup = tile_.up;
    const bool add = op.accumulate || first > 0;
    multiply(op.hidden, op.intermediate, rows, transposed(dy), {product}, op.ddown_weight, add);
    multiply(op.intermediate, op.hidden, rows, transposed(dgate), {x}, op.dgate_weight, add);
    multiply(op.intermediate, op.hidden, rows, transposed(dup), {x}, op.dup_weight, add);
    // Last, since dx may be dy.
    const Rows dx = op.dx.from(first);
    multiply(rows, op.hidden, op.intermediate, {dgate}, {op.gate_weight}, dx);
    multiply(rows, op.hidden, op.intermediate, {dup}, {op.up_weight}, dx, /*add=*/true);
  }

  // Returns the product, which replaces the gate.
  Rows make_product(const TiledMlp& op, int64_t rows) {
    run(call_, GatedForward{rows, op.intermediate, tile_.gate, tile_.up, tile_.gate},
        op.activation);
    return tile_.gate;
  }

  // Replaces gate and up with their gradients, and returns the product, where each is needed.
  Rows differentiate(const TiledMlpBackward& op, Rows dy, int64_t rows) {
    multiply(rows, op.intermediate, op.hidden, {dy}, {op.down_weight}, tile_.dproduct);
    const Rows product = op.ddown_weight ? tile_.dproduct : Rows{};
    const Rows dgate = op.dx || op.dgate_weight ? tile_.gate : Rows{};
    const Rows dup = op.dx || op.dup_weight ? tile_.up : Rows{};
    const GatedForward forward{rows, op.intermediate, tile_.gate, tile_.up, product};
    run(call_, GatedBackward{forward, tile_.dproduct, dgate, dup}, op.activation);
    return product;
  }

  static Matrix transposed(Rows rows) { return {rows, true}; }

  // Does nothing if `out` was not given.
  void multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Rows out, bool add = false) {
    if (out) stepfuse::multiply(call_, m, n, k, a, b, out, add);
  }

  Call call_;
  TiledMlp::Tile tile_;
};

template <class Call>
void run(Call call, const TiledMlpForward& op) {
  if (op.rows > 0) TiledMlpSteps<Call>(call, op).run_all(op);
}

template <class Call>
void run(Call call, const TiledMlpBackward& op) {
  if (!op.has_work()) return;
  if (op.rows > 0) return TiledMlpSteps<Call>(call, op).run_all(op);
  if (op.accumulate) return;
  if (op.dgate_weight) run(call, MoveRows::fill(op.dgate_weight, op.intermediate, op.hidden, 0));
  if (op.dup_weight) run(call, MoveRows::fill(op.dup_weight, op.intermediate, op.hidden, 0));
  if (op.ddown_weight) run(call, MoveRows::fill(op.ddown_weight, op.hidden, op.intermediate, 0));
}

}  // namespace stepfuse
