// Attention heads and their rotation: what RoPE and the fused per-head norm share.
#pragma once

#include <stepfuse/rope.h>

#include <array>
#include <cstdint>
#include <vector>

#include "core/arguments.h"
#include "core/views.h"
#include "cpu/floats.h"

namespace stepfuse {

struct Token {
  int64_t batch;
  int64_t seq;
};

// Values with two outer dimensions: heads by token, table rows by batch, or positions.
struct Grid {
  Values first;
  int64_t outer_stride = 0;
  int64_t inner_stride = 0;

  constexpr explicit operator bool() const { return static_cast<bool>(first); }

  STEPFUSE_HOST_DEVICE Values at(int64_t outer, int64_t inner, int64_t further = 0) const {
    const int64_t offset = outer * outer_stride + inner * inner_stride + further;
    return {static_cast<char*>(first.data) + offset * size_of(first.dtype), first.dtype,
            first.stride};
  }
};

struct Heads {
  Grid tokens;
  int64_t head_stride = 0;
  int64_t count = 0;  // in a token; 0 if the tensor was not given

  static Heads parse(const Tensor& tensor);

  constexpr explicit operator bool() const { return static_cast<bool>(tokens); }

  STEPFUSE_HOST_DEVICE Values at(Token token, int64_t head) const {
    return tokens.at(token.batch, token.seq, head * head_stride);
  }
};

// Cosines or sines, by batch and row.
struct Table : Grid {
  int64_t plane_stride = 0;
};

// What the tables' columns and planes stand for.
struct TableOptions {
  bool full_width = false;
  std::array<int64_t, 3> sections{};  // M-RoPE's pairs of time, height and width, or all 0
};

struct Rotary {
  DType dtype = DType::kNone;
  int64_t batch = 0;
  int64_t seq = 0;
  int64_t head_dim = 0;
  int64_t rotary_dim = 0;
  bool interleaved = false;
  Table cos;
  Table sin;
  bool full_width = false;  // a column for each channel, rather than for each pair
  // The first pairs that read planes 1 and 2.
  std::array<int, 2> plane_starts{};
  int64_t table_rows = 0;
  Grid positions;  // optional

  // Checks q and k against each other. Either may be absent.
  template <class Args>
  static Rotary parse(const Args& args, Arguments& check, const Tensor& q, const Tensor& k) {
    TableOptions options{flag("full_width", args.full_width)};
    if constexpr (requires { args.time_pairs; }) {
      options.sections = {integer("time_pairs", args.time_pairs, 0, Tensor::kMaxWidth),
                          integer("height_pairs", args.height_pairs, 0, Tensor::kMaxWidth),
                          integer("width_pairs", args.width_pairs, 0, Tensor::kMaxWidth)};
    }
    return parse(q, k, check.input("cos", args.cos), check.input("sin", args.sin),
                 check.input("positions", args.positions), args.style, args.rotary_dim, options);
  }
  static Rotary parse(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                      const Tensor& positions, stepfuse_rope_style style, int64_t rotary_dim,
                      const TableOptions& options);

  constexpr int64_t tokens() const { return batch * seq; }

  // The row of a table that a pair reads.
  STEPFUSE_HOST_DEVICE Values row_for(const Table& table, Token token, int64_t row,
                                      int pair) const {
    const int plane = (pair >= plane_starts[0] ? 1 : 0) + (pair >= plane_starts[1] ? 1 : 0);
    return table.at(token.batch, row, plane * table.plane_stride);
  }

  // The token's row in the tables, or -1 if its position lies outside them.
  STEPFUSE_HOST_DEVICE int64_t table_row(Token token) const {
    if (!positions) return token.seq;
    const int64_t position = positions.at(token.batch, token.seq).get_integer(0);
    return 0 <= position && position < table_rows ? position : -1;
  }
};

enum class Direction { kForward, kBackward };

namespace cpu {

// The rotation of one token's heads.
class Rotation {
 public:
  Rotation(const Rotary& rotary, int64_t token_index, Direction direction);

  Token token() const { return token_; }
  Floats operator()(Floats head) const;

 private:
  // u' = u * u_cos - v * u_sin and v' = v * v_cos + u * v_sin, for the channels at u and v.
  struct Turn {
    int64_t u;
    int64_t v;
    float u_cos = kNaN;
    float u_sin = kNaN;
    float v_cos = kNaN;
    float v_sin = kNaN;
  };

  Token token_;
  std::vector<Turn> turns_;
};

}  // namespace cpu
}  // namespace stepfuse
