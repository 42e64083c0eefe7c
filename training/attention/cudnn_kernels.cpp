// The only file that sees cuDNN and its frontend.
#include <cudnn_frontend.h>

#include <unordered_map>

#include "attention/fused_attention.h"

namespace trainer {
namespace {

namespace fe = cudnn_frontend;

using Handle = std::shared_ptr<cudnnContext>;
using Graph = std::shared_ptr<fe::graph::Graph>;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// The identifiers under which a graph takes its pointers.
enum Operand : int64_t { kQ = 1, kK, kV, kOut, kStatistics, kDout, kDq, kDk, kDv };

void check_cudnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuDNN: {}", cudnnGetErrorString(status));
}

void check_cudnn(fe::error_t status) {
  if (status.is_bad()) fail("cuDNN: {}", status.get_message());
}

// Every operand with no data, as cuDNN indexes it: [batch, heads, seq, head_dim].
class Layouts {
 public:
  explicit Layouts(const AttentionShape& shape) {
    const auto rows_of = [&](int64_t heads) {
      return Tensor(nullptr, kBF16, {shape.batch * shape.seq, heads * shape.head_dim});
    };
    const auto head_major = [](const Tensor& heads) { return heads.permute({0, 2, 1, 3}); };
    const Heads packed = shape.unpack(rows_of(shape.heads + 2 * shape.kv_heads));
    views_[kQ] = views_[kDq] = head_major(packed.q);
    views_[kK] = views_[kDk] = head_major(packed.k);
    views_[kV] = views_[kDv] = head_major(packed.v);
    views_[kOut] = views_[kDout] = head_major(shape.split_heads(rows_of(shape.heads)));
    views_[kStatistics] = Tensor(nullptr, kF32, {shape.batch, shape.heads, shape.seq, 1});
  }

  [[nodiscard]] GraphTensor input(const Graph& graph, Operand operand) const {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, operand);
    return graph->tensor(tensor);
  }

  void output(const GraphTensor& tensor, Operand operand) const {
    describe(tensor->set_output(true), operand);
  }

 private:
  void describe(fe::graph::Tensor_attributes& tensor, Operand operand) const {
    const Tensor& view = views_.at(operand);
    tensor.set_uid(operand)
        .set_name(formatted("operand_{}", static_cast<int64_t>(operand)))
        .set_data_type(view.dtype == kF32 ? fe::DataType_t::FLOAT : fe::DataType_t::BFLOAT16)
        .set_dim(view.sizes())
        .set_stride(Shape(view.strides, view.strides + view.rank));
  }

  std::unordered_map<int64_t, Tensor> views_;
};

Graph empty_graph() {
  auto graph = std::make_shared<fe::graph::Graph>();
  graph->set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  return graph;
}

Graph forward_graph(const AttentionRequest& request, const Layouts& layouts) {
  Graph graph = empty_graph();
  const auto options = fe::graph::SDPA_attributes()
                           .set_name("attention_forward")
                           .set_generate_stats(true)
                           .set_causal_mask(true)
                           .set_attn_scale(static_cast<float>(request.shape.scale()));
  const auto [out, statistics] = graph->sdpa(layouts.input(graph, kQ), layouts.input(graph, kK),
                                             layouts.input(graph, kV), options);
  layouts.output(out, kOut);
  layouts.output(statistics, kStatistics);
  return graph;
}

Graph backward_graph(const AttentionRequest& request, const Layouts& layouts) {
  Graph graph = empty_graph();
  const auto options = fe::graph::SDPA_backward_attributes()
                           .set_name("attention_backward")
                           .set_deterministic_algorithm(request.deterministic)
                           .set_causal_mask(true)
                           .set_attn_scale(static_cast<float>(request.shape.scale()));
  const auto [dq, dk, dv] =
      graph->sdpa_backward(layouts.input(graph, kQ), layouts.input(graph, kK),
                           layouts.input(graph, kV), layouts.input(graph, kOut),
                           layouts.input(graph, kDout), layouts.input(graph, kStatistics), options);
  layouts.output(dq, kDq);
  layouts.output(dk, kDk);
  layouts.output(dv, kDv);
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

}  // namespace

FusedKernels build_cudnn_kernels(const AttentionRequest& request) {
  cudnnHandle_t created = nullptr;
  check_cudnn(cudnnCreate(&created));
  const Handle handle(created, cudnnDestroy);
  const Layouts layouts(request.shape);
  const size_t version = cudnnGetVersion();
  return {.description = formatted("cuDNN {}.{}.{}{}", version / 10000, version / 100 % 100,
                                   version % 100, request.deterministic ? ", deterministic" : ""),
          .forward = compile(handle, forward_graph(request, layouts)),
          .backward = compile(handle, backward_graph(request, layouts))};
}

}  // namespace trainer
