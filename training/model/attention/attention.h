// Causal grouped-query attention, within each of a sequence's documents.
#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "data/document_bounds.h"
#include "device/executor.h"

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

  [[nodiscard]] double scale() const { return 1 / std::sqrt(static_cast<double>(head_dim)); }
  // Views [tokens, n * head_dim] as [batch, seq, n, head_dim].
  [[nodiscard]] Tensor split_heads(const Tensor& rows) const;
  // Views dense rows that each hold a token's query heads, key heads and value heads.
  [[nodiscard]] Heads unpack(const Tensor& qkv) const;
};

// `out` and `dout` are dense [batch, seq, heads, head_dim].
class Attention : Immovable {
 public:
  virtual ~Attention() = default;

  [[nodiscard]] const AttentionShape& shape() const { return shape_; }
  [[nodiscard]] const std::string& description() const { return description_; }

  // With packed documents, both passes take an index of them: so many I64, which write_index makes
  // on the host from a micro-batch's positions.
  [[nodiscard]] virtual int64_t index_size() const = 0;
  virtual void write_index(std::span<const int64_t> positions, std::span<int64_t> index) const = 0;

  // Returns what the backward pass needs beside the inputs and the output, if anything.
  virtual Buffer forward(Executor& executor, const Heads& inputs, const Tensor& index,
                         const Tensor& out) const = 0;
  virtual void backward(Executor& executor, const Heads& inputs, const Tensor& index,
                        const Tensor& out, const Tensor& statistics, const Tensor& dout,
                        const Heads& gradients) const = 0;

 protected:
  Attention(const AttentionShape& shape, std::string description)
      : shape_(shape), description_(std::move(description)) {}

 private:
  AttentionShape shape_;
  std::string description_;
};

struct AttentionRequest {
  AttentionShape shape;
  stepfuse_backend backend = STEPFUSE_BACKEND_CPU;
  DType dtype = kF32;
  bool deterministic = false;
  bool always_check = false;  // on Hopper too
};

// cuDNN's attention where it can serve, which on any GPU but Hopper includes matching the plain one
// on a tiny batch. Otherwise the plain one, whose description says why.
std::unique_ptr<Attention> make_attention(const AttentionRequest& request, Device& device);

// The same choice for dry passes alone. It needs no GPU, and takes a bound for cuDNN's workspace.
std::unique_ptr<Attention> make_dry_attention(const AttentionRequest& request);

}  // namespace trainer
