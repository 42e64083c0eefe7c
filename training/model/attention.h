// Causal attention within each document, by the library's operator.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "data/document_bounds.h"
#include "device/executor.h"
#include "model/spec.h"

namespace trainer {

// Each is [batch, seq, its head count, head_dim], a slice of packed rows.
struct Heads {
  Tensor q;
  Tensor k;
  Tensor v;
};

struct AttentionShape {
  int64_t batch = 0;
  int64_t seq = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  std::optional<DocumentBounds> documents{};  // given if they are packed

  // Views [tokens, n * head_dim] as [batch, seq, n, head_dim]. Packed documents are one sequence.
  [[nodiscard]] Tensor split_heads(const Tensor& rows) const;
  // Views dense rows that each hold a token's query heads, key heads and value heads.
  [[nodiscard]] Heads unpack(const Tensor& qkv) const;
};

struct AttentionRequest {
  AttentionShape shape;
  std::set<AttentionKind> kinds;
  stepfuse_backend backend = STEPFUSE_BACKEND_CPU;
  DType dtype = kF32;
  bool deterministic = false;
  bool always_check = false;  // cuDNN against the tiled kernels, on Hopper too
};

// Holds a plan for each pass of each kind of layer. A pass that cuDNN cannot serve is tiled.
class Attention : Immovable {
 public:
  // With no device it serves only dry passes, and takes a bound for cuDNN's workspace.
  explicit Attention(const AttentionRequest& request, const Device* device = nullptr);

  [[nodiscard]] const AttentionShape& shape() const { return request_.shape; }
  // What runs each pass, and why if that is not cuDNN on a GPU.
  [[nodiscard]] std::string description() const;

  // `y` and `dy` are dense. `offsets` is given if documents are packed. Returns the log-sum-exp.
  Buffer forward(Executor& executor, const AttentionKind& kind, const Heads& inputs,
                 const Tensor& offsets, const Tensor& y) const;
  void backward(Executor& executor, const AttentionKind& kind, const Heads& inputs,
                const Tensor& offsets, const Tensor& y, const Tensor& lse, const Tensor& dy,
                const Heads& gradients) const;

 private:
  struct Pass {
    std::string description;
    bool tiled = false;
    std::shared_ptr<const stepfuse_sdpa_plan> plan{};
  };

  struct Passes {
    Pass forward;
    Pass backward;
  };

  template <class Args>
  [[nodiscard]] Args args_of(const AttentionKind& kind, const Heads& inputs, const Tensor& offsets,
                             const Tensor& y, const Tensor& lse) const;
  template <class Args, class MakePlan>
  [[nodiscard]] Pass plan_pass(const Args& args, const stepfuse_context* context,
                               const MakePlan& make_plan) const;
  [[nodiscard]] Passes plan_passes(const AttentionKind& kind,
                                   const stepfuse_context* context) const;
  [[nodiscard]] Pass plan_backward(stepfuse_sdpa_backward_args args,
                                   const stepfuse_context* context) const;
  static Pass tiled_because(const std::string& reason);

  AttentionRequest request_;
  std::map<AttentionKind, Passes> passes_;
};

}  // namespace trainer
