#include "ops/rope/rotary.h"

#include "core/error.h"

namespace stepfuse {
namespace {

// The stride of an optional batch dimension before the last `dims`. Size 1 serves every batch.
int64_t batch_stride(const Tensor& tensor, int dims, int64_t batch) {
  const int dim = -1 - dims;
  if (tensor.rank() == dims || tensor.size(dim) == 1) return 0;
  if (tensor.size(dim) != batch) {
    invalid(Fault::kShape, tensor.name(), " has shape ", tensor.shape(),
            ", expected a batch of 1 or ", batch);
  }
  return tensor.stride(dim);
}

Table parse_table(const Tensor& table, const Rotary& rotary) {
  const Grid grid{{table.data(), table.dtype(), table.stride(-1)},
                  batch_stride(table, 2, rotary.batch),
                  table.stride(-2)};
  return {grid, table.rank() == 4 ? table.stride(0) : 0};
}

void parse_table_form(const Tensor& cos, const TableOptions& options, Rotary& rotary) {
  const int64_t pairs = rotary.rotary_dim / 2;
  const auto [time, height, width] = options.sections;
  if (time + height + width == 0) {
    cos.ranked(2, 3);
  } else if (time + height + width != pairs) {
    invalid(Fault::kValue, "time_pairs", ", height_pairs and width_pairs add up to ",
            time + height + width, ", expected rotary_dim / 2 = ", pairs);
  } else if (cos.ranked(4, 4).size(0) != 3) {
    invalid(Fault::kShape, "cos", " has shape ", cos.shape(), ", expected 3 planes with sections");
  }
  rotary.plane_starts = {static_cast<int>(time), static_cast<int>(time + height)};
  rotary.full_width = options.full_width;
  const int64_t columns = options.full_width ? rotary.rotary_dim : pairs;
  if (cos.width() != columns) {
    invalid(Fault::kShape, "cos", " has shape ", cos.shape(), ", expected ",
            options.full_width ? "rotary_dim = " : "rotary_dim / 2 = ", columns, " columns");
  }
}

Grid parse_positions(const Tensor& positions, const Rotary& rotary) {
  if (!positions.index().ranked(1, 2)) return {};
  if (positions.width() != rotary.seq) {
    invalid(Fault::kShape, "positions", " has shape ", positions.shape(), ", expected ", rotary.seq,
            " in a sequence");
  }
  return {{positions.data(), positions.dtype()},
          batch_stride(positions, 1, rotary.batch),
          positions.stride(-1)};
}

void check_same_tokens(const Tensor& q, const Tensor& k) {
  if (!q || !k) return;
  k.of({q.dtype()}).ranked(q.rank(), q.rank());
  if (k.first_sizes(k.rank() - 2) != q.first_sizes(q.rank() - 2) || k.width() != q.width()) {
    invalid(Fault::kShape, k.name(), " has shape ", k.shape(), ", expected that of ", q.name(),
            ", ", q.shape(), ", but for the head count");
  }
}

}  // namespace

Heads Heads::parse(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.count() > 0 && tensor.stride(-1) != 1) {
    unsupported(Fault::kLayout, tensor.name(), " has stride ", tensor.stride(-1),
                " in its last dimension, expected 1");
  }
  check_below_2_31(tensor, tensor.row_count(), "heads in all");
  // The stride of a dimension of size 1 means nothing, and must not cost the aligned path.
  const auto stride = [&](int dim) { return tensor.size(dim) > 1 ? tensor.stride(dim) : 0; };
  return {{{tensor.data(), tensor.dtype()}, tensor.rank() == 4 ? stride(0) : 0, stride(-3)},
          stride(-2),
          tensor.size(-2)};
}

Rotary Rotary::parse(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                     const Tensor& positions, stepfuse_rope_style style, int64_t rotary_dim,
                     const TableOptions& options) {
  const Tensor heads = (q || !k ? q : k).required().floating().ranked(3, 4);
  check_same_tokens(q, k);

  Rotary rotary;
  rotary.dtype = heads.dtype();
  rotary.batch = heads.rank() == 4 ? heads.size(0) : 1;
  rotary.seq = heads.size(-3);
  rotary.head_dim = heads.width();
  if (rotary.head_dim == 0 || rotary.head_dim % 2 != 0) {
    invalid(Fault::kShape, heads.name(), " has head_dim ", rotary.head_dim,
            ", expected a positive even number");
  }
  if (rotary.head_dim > Tensor::kMaxWidth) {
    unsupported(Fault::kShape, heads.name(), " has head_dim ", rotary.head_dim,
                ", beyond the limit of 2^30");
  }
  if (integer("rotary_dim", rotary_dim, 0, rotary.head_dim) % 2 != 0) {
    invalid(Fault::kValue, "rotary_dim", " is ", rotary_dim, ", expected an even number");
  }
  rotary.rotary_dim = rotary_dim == 0 ? rotary.head_dim : rotary_dim;
  rotary.interleaved = integer("style", style, STEPFUSE_ROPE_HALF, STEPFUSE_ROPE_INTERLEAVED) ==
                       STEPFUSE_ROPE_INTERLEAVED;

  parse_table_form(cos.required().floating(), options, rotary);
  rotary.cos = parse_table(cos, rotary);
  rotary.sin = parse_table(sin.required().like(cos), rotary);
  rotary.table_rows = cos.size(-2);
  rotary.positions = parse_positions(positions, rotary);
  if (!positions && rotary.table_rows < rotary.seq) {
    invalid(Fault::kShape, "cos", " has ", rotary.table_rows,
            " rows, expected at least the sequence's ", rotary.seq);
  }
  return rotary;
}

namespace cpu {

Rotation::Rotation(const Rotary& rotary, int64_t token_index, Direction direction)
    : token_{token_index / rotary.seq, token_index % rotary.seq} {
  const int64_t row = rotary.table_row(token_);
  const auto pairs = static_cast<int>(rotary.rotary_dim / 2);
  turns_.reserve(pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    const int u = rotary.interleaved ? 2 * pair : pair;
    const int v = u + (rotary.interleaved ? 1 : pairs);
    if (row < 0) {
      turns_.push_back({u, v});
      continue;
    }
    const Values cos = rotary.row_for(rotary.cos, token_, row, pair);
    const Values sin = rotary.row_for(rotary.sin, token_, row, pair);
    const int u_column = rotary.full_width ? u : pair;
    const int v_column = rotary.full_width ? v : pair;
    const bool forward = direction == Direction::kForward;
    turns_.push_back({u, v, cos.get(u_column), forward ? sin.get(u_column) : -sin.get(v_column),
                      cos.get(v_column), forward ? sin.get(v_column) : -sin.get(u_column)});
  }
}

Floats Rotation::operator()(Floats head) const {
  for (const Turn& turn : turns_) {
    const float u = head[turn.u];
    const float v = head[turn.v];
    head[turn.u] = u * turn.u_cos - v * turn.u_sin;
    head[turn.v] = v * turn.v_cos + u * turn.v_sin;
  }
  return head;
}

}  // namespace cpu
}  // namespace stepfuse
