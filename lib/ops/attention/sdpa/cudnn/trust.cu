// Compiling a kernel, and where it is not known to be right, running its trial.
#include "core/random.h"
#include "cuda/launch.cuh"
#include "ops/attention/sdpa/cudnn/kernel.h"
#include "ops/attention/sdpa/cudnn/support.h"
#include "ops/attention/sdpa/cudnn/trial.h"

namespace stepfuse::sdpa {
namespace {

// Multiples of 1/64 from -2 to 2, which bf16 holds exactly.
struct Randomize {
  Attention op;
  Operand operand;

  __device__ void operator()(int64_t i) const {
    op.element(operand, i).set(0, static_cast<float>(random_bits(operand, i) % 257) / 64 - 2);
  }
};

// Leaves NaN behind, so that what the next kernel fails to write shows.
struct TakeOut {
  Attention op;
  Operand operand;
  float* values;

  __device__ void operator()(int64_t i) const {
    values[i] = op.element(operand, i).get(0);
    op.element(operand, i).set(0, kNaN);
  }
};

// One tiny case on a stream of its own, whose memory comes and goes in that stream's order.
class Trial {
 public:
  Trial(const cuda::Device& device, cuda::GemmLibrary& gemm_library, const Attention& op)
      : op_(trial_case(op)), call_{device, gemm_library, nullptr, {}} {
    cuda::check(cudaStreamCreateWithFlags(&call_.stream, cudaStreamNonBlocking), kAction);
  }
  Trial(const Trial&) = delete;
  ~Trial() {
    for (void* block : blocks_) cudaFreeAsync(block, call_.stream);
    cudaStreamSynchronize(call_.stream);
    cudaStreamDestroy(call_.stream);
  }

  void run() {
    const CudnnKernel kernel = compile_kernel(op_);
    make_inputs();
    Workspace counter;
    op_.take_terms(counter);
    const CudnnScratch scratch(op_, kernel.has_statistics_by_token, counter);
    const size_t bytes = counter.used() + kernel.workspace_bytes;
    call_.workspace = {allocate(bytes), bytes};

    run_tiled(call_, op_);
    const auto expected = take_outputs();
    kernel.run(call_, op_);
    const auto actual = take_outputs();
    for (const Operand operand : kOperands) {
      if (op_.writes(operand)) compare(op_, operand, actual[operand], expected[operand]);
    }
  }

 private:
  static constexpr const char* kAction = "trying cuDNN's attention";

  // Full of NaN.
  void* allocate(size_t bytes) {
    void* block = nullptr;
    cuda::check(cudaMallocAsync(&block, bytes + 1, call_.stream), kAction);
    blocks_.push_back(block);
    cuda::check(cudaMemsetAsync(block, 0xff, bytes, call_.stream), kAction);
    return block;
  }

  void copy(void* to, const void* from, size_t bytes) const {
    cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, call_.stream), kAction);
    cuda::check(cudaStreamSynchronize(call_.stream), kAction);
  }

  void make_inputs() {
    for (HeadRows& rows : op_.operands) {
      if (rows) rows.data = allocate(op_.batch * rows.batch_stride * size_of(rows.dtype));
    }
    if (op_.offsets) {
      const std::vector<int32_t> offsets = trial_offsets(op_.seq);
      op_.offsets.data = allocate(offsets.size() * sizeof(int32_t));
      copy(op_.offsets.data, offsets.data(), offsets.size() * sizeof(int32_t));
    }
    for (const Operand operand : {kQ, kK, kV, kDy}) {
      if (op_[operand]) cuda::for_each_index(call_, op_.count_of(operand), Randomize{op_, operand});
    }
    if (!op_.is_backward) return;
    Attention forward = op_;
    forward.is_backward = false;
    for (const Operand operand : {kDy, kDq, kDk, kDv}) forward.operands[operand] = {};
    run_tiled(call_, forward);
  }

  std::array<std::vector<float>, kOperands.size()> take_outputs() {
    std::array<std::vector<float>, kOperands.size()> outputs;
    for (const Operand operand : kOperands) {
      if (!op_.writes(operand)) continue;
      outputs[operand].resize(op_.count_of(operand));
      const size_t bytes = op_.count_of(operand) * sizeof(float);
      auto* const values = static_cast<float*>(allocate(bytes));
      cuda::for_each_index(call_, op_.count_of(operand), TakeOut{op_, operand, values});
      copy(outputs[operand].data(), values, bytes);
    }
    return outputs;
  }

  Attention op_;
  CudaCall call_;
  std::vector<void*> blocks_;
};

}  // namespace

std::unique_ptr<CudnnKernel> trusted_kernel(const cuda::Device& device,
                                            cuda::GemmLibrary& gemm_library, const Attention& op) {
  check_case(op);
  const cuda::CurrentDevice current(device.number());
  auto kernel = std::make_unique<CudnnKernel>(compile_kernel(op));
  if (!kernel->needs_trial && device.limits().has_warpgroup_products) return kernel;
  try {
    Trial(device, gemm_library, op).run();
  } catch (const Error& error) {
    // The tiled kernels can still serve, unless a fault has left the GPU unusable.
    cudaGetLastError();
    if (cudaGetLastError() != cudaSuccess || error.cause().status == STEPFUSE_UNSUPPORTED) throw;
    fail(STEPFUSE_UNSUPPORTED, error.what());
  }
  kernel->description += ", checked against the tiled kernels";
  return kernel;
}

}  // namespace stepfuse::sdpa
