// The only file that sees cuDNN's frontend.
#include <cudnn_frontend.h>

#include <map>
#include <mutex>
#include <unordered_map>

#include "cuda/status.h"
#include "ops/attention/sdpa/cudnn/kernel.h"
#include "ops/attention/sdpa/cudnn/support.h"

namespace stepfuse::sdpa {
namespace {

namespace fe = cudnn_frontend;

using Graph = fe::graph::Graph;
using GraphTensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// The identifiers under which a graph takes its pointers.
constexpr int64_t data_id(Operand operand) { return 100 + operand; }
constexpr int64_t starts_id(Operand operand) { return 200 + operand; }
constexpr int64_t kQueryLengths = 300;
constexpr int64_t kKeyLengths = 301;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail(STEPFUSE_BACKEND_FAILURE, "cuDNN: ", cudnnGetErrorString(status));
}

void check(fe::error_t status) {
  if (status.is_bad()) fail(STEPFUSE_BACKEND_FAILURE, "cuDNN: ", status.get_message());
}

// A handle holds the stream that it is to use, so one thread at a time has it.
struct Handle {
  cudnnHandle_t handle = nullptr;
  std::mutex mutex;

  Handle() { check(cudnnCreate(&handle)); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { cudnnDestroy(handle); }
};

// A GPU's plans share one.
std::shared_ptr<Handle> handle_for(int gpu) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Handle>> handles;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Handle> handle = handles[gpu].lock();
  if (!handle) handles[gpu] = handle = std::make_shared<Handle>();
  return handle;
}

fe::DataType_t cudnn_type(DType dtype) {
  if (dtype == DType::kF32) return fe::DataType_t::FLOAT;
  return dtype == DType::kF16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

// Describes one pass. cuDNN indexes its operands as [batch, heads, seq, head_dim].
class Description {
 public:
  Description(Graph& graph, const Attention& op, const CudnnKernel& kernel)
      : graph_(graph), op_(op), kernel_(kernel) {
    graph.set_io_data_type(cudnn_type(op.dtype()))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void forward() {
    const auto options = with_mask(fe::graph::SDPA_attributes().set_generate_stats(true));
    const std::array inputs{input(kQ), input(kK), input(kV)};
    const auto [y, statistics] = graph_.sdpa(inputs[0], inputs[1], inputs[2], options);
    describe(y->set_output(true), kY);
    describe(statistics->set_output(true), kLse);
  }

  void backward() {
    auto options = with_mask(
        fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(op_.deterministic));
    if (op_.offsets) {
      // Or the workspace would be sized for every document at its longest.
      options.set_max_total_seq_len_q(total_tokens(op_))
          .set_max_total_seq_len_kv(total_tokens(op_));
    }
    const std::array inputs{input(kQ), input(kK), input(kV), input(kY), input(kDy), input(kLse)};
    const auto [dq, dk, dv] = graph_.sdpa_backward(inputs[0], inputs[1], inputs[2], inputs[3],
                                                   inputs[4], inputs[5], options);
    describe(dq->set_output(true), kDq);
    describe(dk->set_output(true), kDk);
    describe(dv->set_output(true), kDv);
  }

 private:
  template <class Options>
  Options with_mask(Options options) {
    options.set_name("attention").set_attn_scale(op_.scale).set_causal_mask(op_.causal);
    if (op_.window > 0) options.set_diagonal_band_left_bound(op_.window);
    if (!kernel_.takes_lengths) return options;
    return options.set_padding_mask(true)
        .set_seq_len_q(list(kQueryLengths, fe::DataType_t::INT32, members_of(op_)))
        .set_seq_len_kv(list(kKeyLengths, fe::DataType_t::INT32, members_of(op_)));
  }

  GraphTensor list(int64_t id, fe::DataType_t type, int64_t count) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_name("list_" + std::to_string(id))
                             .set_data_type(type)
                             .set_dim({count, 1, 1, 1})
                             .set_stride({1, 1, 1, 1}));
  }

  GraphTensor input(Operand operand) {
    fe::graph::Tensor_attributes tensor;
    describe(tensor, operand);
    return graph_.tensor(tensor);
  }

  void describe(fe::graph::Tensor_attributes& tensor, Operand operand) {
    const HeadRows& rows = op_[operand];
    tensor.set_uid(data_id(operand))
        .set_name(kNames[operand])
        .set_data_type(cudnn_type(rows.dtype))
        .set_dim({members_of(op_), op_.heads_of(operand), member_length(op_, operand),
                  op_.width_of(operand)})
        .set_stride({rows.batch_stride, rows.head_stride, rows.token_stride, 1});
    if (!op_.offsets || (operand == kLse && !kernel_.has_statistics_by_token)) return;
    GraphTensor& starts = starts_[rows.token_stride];
    if (!starts) starts = list(starts_id(operand), fe::DataType_t::INT64, op_.documents + 1);
    tensor.set_ragged_offset(starts);
  }

  Graph& graph_;
  const Attention& op_;
  const CudnnKernel& kernel_;
  std::map<int64_t, GraphTensor> starts_;  // by the stride of their tokens
};

std::unordered_map<int64_t, void*> pointers_of(const CudnnScratch& scratch) {
  std::unordered_map<int64_t, void*> pointers{{kQueryLengths, scratch.lengths},
                                              {kKeyLengths, scratch.key_lengths}};
  for (const Operand operand : kOperands) {
    if (scratch.op[operand]) pointers[data_id(operand)] = scratch.op[operand].data;
    if (scratch.starts[operand] != nullptr) pointers[starts_id(operand)] = scratch.starts[operand];
  }
  return pointers;
}

CudnnKernel compile(const Attention& op) {
  // Before this one, the packed backward pass can return NaN from a workspace that is not zero.
  constexpr size_t kFirstToClearWorkspace = 91800;
  // Up to this one, a partial tile of keys needs the lengths. The frontend would copy them from
  // host memory that is gone when a CUDA graph is replayed.
  constexpr size_t kLastToNeedLengths = 91500;
  int gpu = 0;
  int capability = 0;
  cuda::check(cudaGetDevice(&gpu), "reading the current device");
  cuda::check(cudaDeviceGetAttribute(&capability, cudaDevAttrComputeCapabilityMajor, gpu),
              "reading the GPU's properties");
  const size_t version = cudnnGetVersion();
  check_stack(op, capability, version);

  const bool has_partial_tile = op.is_backward && op.kv_seq % kCudnnTile != 0;
  CudnnKernel kernel{
      .description = "cuDNN " + version_text(version) + (op.deterministic ? ", deterministic" : ""),
      .has_statistics_by_token = !has_ampere_kernels(capability),
      .takes_lengths = op.offsets || (has_partial_tile && version <= kLastToNeedLengths),
      .needs_trial = needs_trial(capability, version)};
  Workspace counter;
  const CudnnScratch scratch(op, kernel.has_statistics_by_token, counter);
  const auto graph = std::make_shared<Graph>();
  Description description(*graph, scratch.op, kernel);
  op.is_backward ? description.backward() : description.forward();

  const std::shared_ptr<Handle> handle = handle_for(gpu);
  // With a handle of its own, so that compiling holds up no other thread's call.
  check(graph->build(Handle().handle, {fe::HeurMode_t::A}));
  int64_t bytes = 0;
  check(graph->get_workspace_size(bytes));
  check_workspace(scratch.op, bytes);

  const bool clears = op.offsets && op.is_backward && version < kFirstToClearWorkspace;
  kernel.workspace_bytes = bytes;
  kernel.execute = [=](const CudnnScratch& operands, void* workspace, cudaStream_t stream) {
    if (clears) cuda::check(cudaMemsetAsync(workspace, 0, bytes, stream), "clearing");
    auto pointers = pointers_of(operands);
    const std::scoped_lock lock(handle->mutex);
    check(cudnnSetStream(handle->handle, stream));
    check(graph->execute(handle->handle, pointers, workspace));
  };
  return kernel;
}

}  // namespace

CudnnKernel compile_kernel(const Attention& op) {
  try {
    return compile(op);
  } catch (const std::runtime_error& error) {
    const auto* const own = dynamic_cast<const Error*>(&error);
    if (own != nullptr && own->cause().status == STEPFUSE_UNSUPPORTED) throw;
    // Whatever keeps cuDNN from this case, the tiled kernels can take it.
    fail(STEPFUSE_UNSUPPORTED, error.what());
  }
}

}  // namespace stepfuse::sdpa
