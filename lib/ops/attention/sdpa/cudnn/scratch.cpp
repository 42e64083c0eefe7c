#include "ops/attention/sdpa/cudnn/scratch.h"

namespace stepfuse::sdpa {

CudnnScratch::CudnnScratch(const Attention& call, bool by_token, Workspace& workspace) : op(call) {
  for (const Operand operand : {kDq, kDk, kDv}) {
    if (!op.is_backward || op[operand]) continue;
    const int64_t width = op.heads_of(operand) * op.head_dim;
    HeadRows rows{nullptr, op.dtype(), op.length_of(operand) * width, width, op.head_dim};
    if (op.offsets) rows = op[Attention::input_of(operand)];  // as check_case requires
    rows.data = workspace.take<char>(op.batch * rows.batch_stride * size_of(op.dtype()));
    op.operands[operand] = rows;
  }
  lengths = workspace.take<int32_t>(members_of(op));
  key_lengths = op.offsets ? lengths : workspace.take<int32_t>(op.batch);
  if (!op.offsets) return;

  const int64_t length = member_length(op, kLse);
  statistics_count = op.heads * (by_token ? total_tokens(op) : op.documents * length);
  op.operands[kLse] = {workspace.take<float>(statistics_count), DType::kF32, op.heads * length,
                       by_token ? op.heads : 1, by_token ? 1 : length};
  for (const Operand operand : kOperands) {
    if (!op[operand] || (operand == kLse && !by_token)) continue;
    op.operands[operand].batch_stride = length * op[operand].token_stride;
    starts[operand] = workspace.take<int64_t>(op.documents + 1);
  }
}

size_t cudnn_workspace_bound(const Attention& op) {
  constexpr size_t kBookkeepingBytes = size_t{1} << 20;
  // Of head sizes for which cuDNN sizes its sums by the packed tokens.
  constexpr int kPackedSumsMultiple = 16;
  if (!op.is_backward) return kBookkeepingBytes;
  if (op.offsets && op.head_dim % kPackedSumsMultiple == 0) {
    return kBookkeepingBytes + packed_sums_bytes(op);
  }
  const size_t heads = size_t{1} * members_of(op) * op.heads;
  const size_t queries = round_up(member_length(op, kQ), kCudnnTile);
  const size_t keys = round_up(member_length(op, kK), kCudnnTile);
  // It sums dq, and each query head's dk and dv, in at most fp32, beside a float for each query.
  const size_t floats = heads * ((queries + 2 * keys) * op.head_dim + queries);
  // It stores the scores' gradient when it must be deterministic.
  const size_t scores = op.deterministic ? heads * queries * keys * size_of(op.dtype()) : 0;
  return kBookkeepingBytes + floats * sizeof(float) + scores;
}

}  // namespace stepfuse::sdpa
