// Scaled dot-product attention. One struct describes a call of either pass.
#pragma once

#include <stepfuse/sdpa.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {
namespace sdpa {

inline constexpr int kMaxHeadDim = 512;

enum Operand { kQ, kK, kV, kY, kLse, kDy, kDq, kDk, kDv };
inline constexpr std::array kOperands{kQ, kK, kV, kY, kLse, kDy, kDq, kDk, kDv};
inline constexpr std::array kNames{"q", "k", "v", "y", "lse", "dy", "dq", "dk", "dv"};

// A row for each token and head. Those of lse have one element.
struct HeadRows {
  void* data = nullptr;
  DType dtype = DType::kNone;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  constexpr explicit operator bool() const { return dtype != DType::kNone; }
  constexpr bool is_token_major() const { return head_stride <= token_stride; }

  STEPFUSE_HOST_DEVICE Rows of(int64_t batch, int64_t head) const {
    return Rows{data, dtype, token_stride}.from(0, batch * batch_stride + head * head_stride);
  }
};

// The tokens from `first` up to `end`.
struct Span {
  int first = 0;
  int end = 0;

  constexpr int size() const { return std::max(end - first, 0); }
  constexpr bool holds(int token) const { return first <= token && token < end; }
};

// What the tiled backward pass finds for a query before it meets the keys.
struct alignas(8) QueryTerms {
  float delta = 0;         // the sum of dy * y
  float lse_residual = 0;  // what rounding took from a coarse lse

  STEPFUSE_HOST_DEVICE float weight(float score, float lse) const {
    return fast_exp((score - lse) - lse_residual);
  }
};

struct Attention {
  bool is_backward = false;
  int batch = 0;
  int seq = 0;
  int kv_seq = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  std::array<HeadRows, kOperands.size()> operands{};

  float scale = 0;
  bool causal = false;
  int window = 0;  // 0 if no document can be longer
  Values offsets{};
  int documents = 0;
  int longest = 0;
  bool deterministic = false;
  bool tiled = false;
  const stepfuse_sdpa_plan* plan = nullptr;

  constexpr const HeadRows& operator[](Operand operand) const { return operands[operand]; }
  constexpr DType dtype() const { return operands[kQ].dtype; }
  // The query heads that share a key and value head.
  constexpr int group() const { return heads / kv_heads; }

  static constexpr bool is_by_key(Operand operand) {
    return operand == kK || operand == kV || operand == kDk || operand == kDv;
  }
  // Of a gradient.
  static constexpr Operand input_of(Operand operand) { return static_cast<Operand>(operand - kDq); }
  constexpr int length_of(Operand operand) const { return is_by_key(operand) ? kv_seq : seq; }
  constexpr int heads_of(Operand operand) const { return is_by_key(operand) ? kv_heads : heads; }
  constexpr int width_of(Operand operand) const { return operand == kLse ? 1 : head_dim; }
  constexpr int64_t count_of(Operand operand) const {
    return int64_t{batch} * length_of(operand) * heads_of(operand) * width_of(operand);
  }
  constexpr bool writes(Operand operand) const {
    return operands[operand] && (is_backward ? operand >= kDq : operand >= kY);
  }

  // In the order of [batch, length, heads, width].
  STEPFUSE_HOST_DEVICE Values element(Operand operand, int64_t index) const {
    const int64_t row = index / width_of(operand);
    const int64_t token = row / heads_of(operand);
    const Rows rows = operands[operand].of(token / length_of(operand), row % heads_of(operand));
    return rows[token % length_of(operand)].from(index % width_of(operand));
  }

  STEPFUSE_HOST_DEVICE Span keys_of(int query) const {
    const auto [first, end] = document_of(query, kv_seq);
    return {window > 0 ? std::max(first, query - window + 1) : first,
            causal ? std::min(end, query + 1) : end};
  }
  STEPFUSE_HOST_DEVICE Span queries_of(int key) const {
    const auto [first, end] = document_of(key, seq);
    return {causal ? key : first, window > 0 ? std::min(end, key + window) : end};
  }

  STEPFUSE_HOST_DEVICE bool is_sound(int document) const {
    const int64_t first = offsets.get_integer(document);
    const int64_t end = offsets.get_integer(document + 1);
    return 0 <= first && first <= end && end <= seq && end - first <= longest &&
           (document > 0 || first == 0) && (document + 1 < documents || end == seq);
  }

  constexpr int64_t query_count() const { return count_of(kLse); }
  // The terms are laid out as lse is.
  QueryTerms* take_terms(Workspace& workspace) const {
    return workspace.take<QueryTerms>(is_backward ? query_count() : 0);
  }
  // With no residual yet.
  STEPFUSE_HOST_DEVICE QueryTerms first_terms(int64_t query) const {
    const auto row = [&](Operand operand) {
      return operands[operand].of(query / seq / heads, query / seq % heads)[query % seq];
    };
    const Values y = row(kY);
    const Values dy = row(kDy);
    float sum = 0;
    for (int i = 0; i < head_dim; ++i) sum += dy.get(i) * y.get(i);
    return {.delta = sum};
  }

  WorkspaceSize workspace(Backend backend) const;

 private:
  // It stays within the sequence whatever the offsets hold.
  STEPFUSE_HOST_DEVICE Span document_of(int token, int length) const {
    if (!offsets) return {0, length};
    int low = 0;
    for (int high = documents; high - low > 1;) {
      const int middle = (low + high) / 2;
      (offsets.get_integer(middle) <= token ? low : high) = middle;
    }
    return {static_cast<int>(std::clamp<int64_t>(offsets.get_integer(low), 0, token)),
            static_cast<int>(std::clamp<int64_t>(offsets.get_integer(low + 1), token, length))};
  }
};

void run(CpuCall call, const Attention& op);
void run(CudaCall call, const Attention& op);
// The library's own kernels, in either pass.
void run_tiled(CudaCall call, const Attention& op);

}  // namespace sdpa

struct SdpaForward : sdpa::Attention {
  static stepfuse_sdpa_forward_args defaults() { return {}; }
  static SdpaForward parse(const stepfuse_sdpa_forward_args& args, Arguments& check);
};

struct SdpaBackward : sdpa::Attention {
  static stepfuse_sdpa_backward_args defaults() { return {}; }
  static SdpaBackward parse(const stepfuse_sdpa_backward_args& args, Arguments& check);
};

}  // namespace stepfuse
