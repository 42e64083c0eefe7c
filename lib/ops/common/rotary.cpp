#include "ops/common/rotary.h"

#include "core/error.h"

namespace stepfuse {
namespace {

// The stride of an optional batch dimension before the last `dims`. Size 1 serves every batch.
int64_t batch_stride(const Tensor& tensor, int dims, int64_t batch) {
  if (tensor.rank() == dims || tensor.size(0) == 1) return 0;
  if (tensor.size(0) != batch) {
    invalid(tensor.name(), " has shape ", tensor.shape(), ", expected a batch of 1 or ", batch);
  }
  return tensor.stride(0);
}

Grid parse_table(const Tensor& table, const Rotary& rotary) {
  return {{table.data(), table.dtype(), table.stride(-1)},
          batch_stride(table, 2, rotary.batch),
          table.stride(-2)};
}

Grid parse_positions(const Tensor& positions, const Rotary& rotary) {
  if (!positions.index().ranked(1, 2)) return {};
  if (positions.width() != rotary.seq) {
    invalid("positions has shape ", positions.shape(), ", expected ", rotary.seq, " in a sequence");
  }
  return {{positions.data(), positions.dtype()},
          batch_stride(positions, 1, rotary.batch),
          positions.stride(-1)};
}

void check_same_tokens(const Tensor& q, const Tensor& k) {
  if (!q || !k) return;
  k.of({q.dtype()}).ranked(q.rank(), q.rank());
  if (k.first_sizes(k.rank() - 2) != q.first_sizes(q.rank() - 2) || k.width() != q.width()) {
    invalid(k.name(), " has shape ", k.shape(), ", expected that of ", q.name(), ", ", q.shape(),
            ", but for the head count");
  }
}

}  // namespace

Heads Heads::parse(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.count() > 0 && tensor.stride(-1) != 1) {
    unsupported(tensor.name(), " has stride ", tensor.stride(-1),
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
                     const Tensor& positions, stepfuse_rope_style style, int64_t rotary_dim) {
  const Tensor heads = (q || !k ? q : k).required().floating().ranked(3, 4);
  check_same_tokens(q, k);

  Rotary rotary;
  rotary.dtype = heads.dtype();
  rotary.batch = heads.rank() == 4 ? heads.size(0) : 1;
  rotary.seq = heads.size(-3);
  rotary.head_dim = heads.width();
  if (rotary.head_dim == 0 || rotary.head_dim % 2 != 0) {
    invalid(heads.name(), " has head_dim ", rotary.head_dim, ", expected a positive even number");
  }
  if (rotary.head_dim > Tensor::kMaxWidth) {
    unsupported(heads.name(), " has head_dim ", rotary.head_dim, ", beyond the limit of 2^30");
  }
  if (integer("rotary_dim", rotary_dim, 0, rotary.head_dim) % 2 != 0) {
    invalid("rotary_dim is ", rotary_dim, ", expected an even number");
  }
  rotary.rotary_dim = rotary_dim == 0 ? rotary.head_dim : rotary_dim;
  rotary.interleaved = integer("style", style, STEPFUSE_ROPE_HALF, STEPFUSE_ROPE_INTERLEAVED) ==
                       STEPFUSE_ROPE_INTERLEAVED;

  if (cos.required().floating().ranked(2, 3).width() != rotary.rotary_dim / 2) {
    invalid("cos has shape ", cos.shape(), ", expected rotary_dim / 2 = ", rotary.rotary_dim / 2,
            " columns");
  }
  rotary.cos = parse_table(cos, rotary);
  rotary.sin = parse_table(sin.required().like(cos), rotary);
  rotary.table_rows = cos.size(-2);
  rotary.positions = parse_positions(positions, rotary);
  if (!positions && rotary.table_rows < rotary.seq) {
    invalid("cos has ", rotary.table_rows, " rows, expected at least the sequence's ", rotary.seq);
  }
  return rotary;
}

namespace cpu {

Rotation::Rotation(const Rotary& rotary, int64_t token_index, Direction direction)
    : token_{token_index / rotary.seq, token_index % rotary.seq}, interleaved_(rotary.interleaved) {
  const int64_t row = rotary.table_row(token_);
  const int64_t pairs = rotary.rotary_dim / 2;
  cos_ = load(row < 0 ? Values{} : rotary.cos.at(token_.batch, row), pairs, kNaN);
  sin_ = load(row < 0 ? Values{} : rotary.sin.at(token_.batch, row), pairs, kNaN);
  if (direction == Direction::kForward) return;
  for (float& value : sin_) value = -value;
}

Floats Rotation::operator()(Floats head) const {
  const size_t pairs = cos_.size();
  for (size_t i = 0; i < pairs; ++i) {
    float& u = head[interleaved_ ? 2 * i : i];
    float& v = head[interleaved_ ? 2 * i + 1 : i + pairs];
    const float rotated_u = u * cos_[i] - v * sin_[i];
    v = v * cos_[i] + u * sin_[i];
    u = rotated_u;
  }
  return head;
}

}  // namespace cpu
}  // namespace stepfuse
