// What a call through cuDNN keeps in its workspace. Free of CUDA, for the size query's sake.
//
// cuDNN takes packed documents as a batch of fixed size and length, in which each member has its
// own start and true length.
#pragma once

#include "ops/attention/sdpa/op.h"

namespace stepfuse::sdpa {

inline constexpr int kCudnnTile = 128;

// The batch as cuDNN sees it.
constexpr int members_of(const Attention& op) { return op.offsets ? op.documents : op.batch; }
constexpr int member_length(const Attention& op, Operand operand) {
  return op.offsets ? round_up(op.longest, kCudnnTile) : op.length_of(operand);
}
// Of packed documents, the tokens for which it keeps statistics and sums.
constexpr int total_tokens(const Attention& op) { return round_up(op.seq, kCudnnTile); }

struct CudnnScratch {
  // The call as cuDNN takes it. It makes all three gradients, and with packed documents its
  // statistics are not laid out as lse is.
  Attention op;
  int64_t statistics_count = 0;
  // With packed documents: where each starts in each operand, in elements.
  std::array<int64_t*, kOperands.size()> starts{};
  // Each member's queries and keys, which cuDNN may be told of.
  int32_t* lengths = nullptr;
  int32_t* key_lengths = nullptr;

  // Packed statistics are [tokens, heads] if `by_token`, and else [members, heads, length].
  CudnnScratch(const Attention& call, bool by_token, Workspace& workspace);
};

// The backward pass's sums, where they are sized by the packed tokens. Each has rows as far apart
// as its gradient's.
constexpr size_t packed_sums_bytes(const Attention& op) {
  return sizeof(float) * total_tokens(op) *
         (op[kDq].token_stride + op.heads +
          op.group() * (op[kDk].token_stride + op[kDv].token_stride));
}

// What cuDNN asks for on Hopper is at most this. `op` is a CudnnScratch's.
size_t cudnn_workspace_bound(const Attention& op);

}  // namespace stepfuse::sdpa
