// The only file that sees cuDNN and its frontend.
#include <cudnn_frontend.h>

#include <cstdlib>
#include <unordered_map>
#include <utility>

#include "model/attention/fused_attention.h"
#include "model/attention/fused_support.h"

namespace trainer {
namespace {

namespace fe = cudnn_frontend;

using Handle = std::shared_ptr<cudnnContext>;
using Graph = std::shared_ptr<fe::graph::Graph>;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// The identifiers under which a graph takes its pointers.
enum Operand : int64_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kStatistics,
  kDout,
  kDq,
  kDk,
  kDv,
  kPackedStarts,
  kOutStarts,
  kStatisticsStarts,
  kLengths,
  kKeyLengths
};

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail("CUDA: {}", cudaGetErrorString(status));
}

void check_cudnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN: {}", cudnnGetErrorString(status));
}

void check_cudnn(fe::error_t status) {
  if (status.is_bad()) fail("cuDNN: {}", status.get_message());
}

Graph empty_graph() {
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  return graph;
}

fe::DataType_t cudnn_type(DType dtype) {
  if (dtype == kI64) return fe::DataType_t::INT64;
  if (dtype == kI32) return fe::DataType_t::INT32;
  return dtype == kF32 ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16;
}

int current_capability() {
  int device = 0;
  int major = 0;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major;
}

// Ampere's kernels take only padded statistics.
bool has_statistics_by_token(const AttentionShape& shape) {
  return shape.documents && !has_ampere_kernels(current_capability());
}

// A graph's operands, with no data, as cuDNN indexes them: [batch, heads, seq, head_dim].
class Operands {
 public:
  Operands(Graph graph, const AttentionShape& shape) : graph_(std::move(graph)) {
    const Shape batch = fused_batch(shape);
    AttentionShape seen = shape;
    seen.batch = batch.front();
    seen.seq = batch.back();
    const auto rows_of = [&](int64_t heads) {
      return Tensor(nullptr, kBF16, {seen.batch * seen.seq, heads * seen.head_dim});
    };
    const auto head_major = [](const Tensor& heads) { return heads.permute({0, 2, 1, 3}); };
    const Heads packed = seen.unpack(rows_of(seen.heads + 2 * seen.kv_heads));
    views_[kQ] = views_[kDq] = head_major(packed.q);
    views_[kK] = views_[kDk] = head_major(packed.k);
    views_[kV] = views_[kDv] = head_major(packed.v);
    views_[kOut] = views_[kDout] = head_major(seen.split_heads(rows_of(seen.heads)));
    views_[kStatistics] = Tensor(nullptr, kF32, {seen.batch, seen.heads, seen.seq, 1});
    if (!shape.documents) return;

    views_[kPackedStarts] = views_[kOutStarts] = Tensor(nullptr, kI64, {seen.batch + 1, 1, 1, 1});
    views_[kLengths] = views_[kKeyLengths] = Tensor(nullptr, kI32, {seen.batch, 1, 1, 1});
    const GraphTensor packed_starts = input(kPackedStarts);
    for (const Operand operand : {kQ, kK, kV, kDq, kDk, kDv}) starts_[operand] = packed_starts;
    starts_[kOut] = starts_[kDout] = input(kOutStarts);
    if (!has_statistics_by_token(shape)) return;

    views_[kStatisticsStarts] = views_[kOutStarts];
    views_[kStatistics] = head_major(Tensor(nullptr, kF32, {seen.batch, seen.seq, seen.heads, 1}));
    starts_[kStatistics] = input(kStatisticsStarts);
  }

  [[nodiscard]] GraphTensor input(Operand operand) const {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, operand);
    return graph_->tensor(tensor);
  }

  void output(const GraphTensor& tensor, Operand operand) const {
    describe(tensor->set_output(true), operand);
  }

  template <class Options>
  void set_lengths(Options& options) const {
    options.set_padding_mask(true)
        .set_seq_len_q(input(kLengths))
        .set_seq_len_kv(input(kKeyLengths));
  }

 private:
  void describe(fe::graph::Tensor_attributes& tensor, Operand operand) const {
    const Tensor& view = views_.at(operand);
    tensor.set_uid(operand)
        .set_name(formatted("operand_{}", static_cast<int64_t>(operand)))
        .set_data_type(cudnn_type(view.dtype))
        .set_dim(view.sizes())
        .set_stride(Shape(view.strides, view.strides + view.rank));
    if (starts_.contains(operand)) tensor.set_ragged_offset(starts_.at(operand));
  }

  Graph graph_;
  std::unordered_map<int64_t, Tensor> views_;
  std::unordered_map<int64_t, GraphTensor> starts_;
};

Graph forward_graph(const AttentionRequest& request) {
  Graph graph = empty_graph();
  const Operands operands(graph, request.shape);
  auto options = fe::graph::SDPA_attributes()
                     .set_name("attention_forward")
                     .set_generate_stats(true)
                     .set_causal_mask(true)
                     .set_attn_scale(static_cast<float>(request.shape.scale()));
  if (request.shape.documents) operands.set_lengths(options);
  const auto [out, statistics] =
      graph->sdpa(operands.input(kQ), operands.input(kK), operands.input(kV), options);
  operands.output(out, kOut);
  operands.output(statistics, kStatistics);
  return graph;
}

Graph backward_graph(const AttentionRequest& request) {
  Graph graph = empty_graph();
  const Operands operands(graph, request.shape);
  auto options = fe::graph::SDPA_backward_attributes()
                     .set_name("attention_backward")
                     .set_deterministic_algorithm(request.deterministic)
                     .set_causal_mask(true)
                     .set_attn_scale(static_cast<float>(request.shape.scale()));
  if (request.shape.documents) {
    operands.set_lengths(options);
    // Or the workspace would be sized for every member of the batch at its longest.
    const int64_t tokens = fused_total_tokens(request.shape);
    options.set_max_total_seq_len_q(tokens).set_max_total_seq_len_kv(tokens);
  }
  const auto [dq, dk, dv] = graph->sdpa_backward(
      operands.input(kQ), operands.input(kK), operands.input(kV), operands.input(kOut),
      operands.input(kDout), operands.input(kStatistics), options);
  operands.output(dq, kDq);
  operands.output(dk, kDk);
  operands.output(dv, kDv);
  return graph;
}

std::unordered_map<int64_t, void*> pointers_of(const FusedOperands& operands) {
  std::unordered_map<int64_t, void*> pointers{{kQ, operands.inputs.q.data},
                                              {kK, operands.inputs.k.data},
                                              {kV, operands.inputs.v.data},
                                              {kOut, operands.out.data},
                                              {kStatistics, operands.statistics.data}};
  if (operands.dout.given()) {
    pointers.insert({{kDout, operands.dout.data},
                     {kDq, operands.gradients.q.data},
                     {kDk, operands.gradients.k.data},
                     {kDv, operands.gradients.v.data}});
  }
  if (const auto& [packed_starts, out_starts, statistics_starts, lengths] = operands.documents;
      lengths.given()) {
    pointers.insert({{kPackedStarts, packed_starts.data},
                     {kOutStarts, out_starts.data},
                     {kStatisticsStarts, statistics_starts.data},
                     {kLengths, lengths.data},
                     {kKeyLengths, lengths.data}});
  }
  return pointers;
}

FusedKernel compile(const Handle& handle, const Graph& graph) {
  check_cudnn(graph->build(handle.get(), {fe::HeurMode_t::A}));
  int64_t workspace_bytes = 0;
  check_cudnn(graph->get_workspace_size(workspace_bytes));
  return {.workspace_bytes = static_cast<size_t>(workspace_bytes),
          .launch = [handle, graph](const FusedOperands& operands, const stepfuse_launch& launch) {
            check_cudnn(cudnnSetStream(handle.get(), static_cast<cudaStream_t>(launch.stream)));
            auto pointers = pointers_of(operands);
            check_cudnn(graph->execute(handle.get(), pointers, launch.workspace));
          }};
}

// Before cuDNN 9.18, the packed backward pass can return NaN from a workspace that is not zero.
FusedKernel with_sound_workspace(FusedKernel kernel, const AttentionRequest& request,
                                 size_t version) {
  constexpr size_t kFirstSound = 91800;
  if (!request.shape.documents || version >= kFirstSound) return kernel;
  kernel.launch = [inner = kernel.launch](const FusedOperands& operands,
                                          const stepfuse_launch& launch) {
    check_cuda(cudaMemsetAsync(launch.workspace, 0, launch.workspace_bytes,
                               static_cast<cudaStream_t>(launch.stream)));
    inner(operands, launch);
  };
  return kernel;
}

}  // namespace

FusedKernels build_cudnn_kernels(const AttentionRequest& request) {
  cudnnHandle_t created = nullptr;
  check_cudnn(cudnnCreate(&created));
  const Handle handle(created, cudnnDestroy);
  const size_t version = cudnnGetVersion();
  check_supported(request, {current_capability(), version, CUDNN_FRONTEND_VERSION});
  if (request.deterministic && request.shape.documents) {
    // The frontend's only switch for ordering the sums, rather than storing the scores' gradient.
    setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", "0", 1);
  }
  return {
      .description = formatted("cuDNN {}{}", version_text(version),
                               request.deterministic ? ", deterministic" : ""),
      .statistics = statistics_shape(request.shape, has_statistics_by_token(request.shape)),
      .forward = compile(handle, forward_graph(request)),
      .backward = with_sound_workspace(compile(handle, backward_graph(request)), request, version)};
}

}  // namespace trainer
