// The work on either side of cuDNN's.
#include "ops/attention/sdpa/cudnn/kernel.h"

#include "cuda/launch.cuh"
#include "ops/attention/sdpa/offsets.cuh"

namespace stepfuse::sdpa {
namespace {

// In place of unsound offsets, cuDNN gets one document of one token.
__global__ void index_documents_kernel(const __grid_constant__ CudnnScratch scratch) {
  cuda::await_earlier_kernels();
  const Attention& op = scratch.op;
  const bool is_sound = has_sound_offsets(op);
  const auto start = [&](int document) {
    return is_sound ? op.offsets.get_integer(document) : min(document, 1);
  };
  for (int document = threadIdx.x; document <= op.documents; document += blockDim.x) {
    if (document < op.documents) scratch.lengths[document] = start(document + 1) - start(document);
    for (int operand = 0; operand <= kDv; ++operand) {
      if (int64_t* const starts = scratch.starts[operand]) {
        starts[document] = start(document) * op.operands[operand].token_stride;
      }
    }
  }
}

struct WriteLengths {
  CudnnScratch scratch;

  __device__ void operator()(int64_t member) const {
    scratch.lengths[member] = scratch.op.seq;
    scratch.key_lengths[member] = scratch.op.kv_seq;
  }
};

// Between lse and cuDNN's statistics, in the pass's direction. Their padding becomes 0.
struct MoveStatistic {
  CudnnScratch scratch;
  HeadRows lse;

  __device__ void operator()(int64_t i) const {
    const Attention& op = scratch.op;
    int64_t head = i % op.heads;
    int64_t token = i / op.heads;
    bool is_padding = token >= op.seq;
    if (scratch.starts[kLse] == nullptr) {
      const int length = member_length(op, kLse);
      const int64_t document = i / length / op.heads;
      head = i / length % op.heads;
      token = scratch.starts[kQ][document] / op[kQ].token_stride + i % length;
      is_padding = i % length >= scratch.lengths[document];
    }
    float& statistic = static_cast<float*>(op[kLse].data)[i];
    if (op.is_backward) {
      statistic = is_padding ? 0 : *lse.of(0, head).pointer<float>(token);
    } else if (!is_padding) {
      *lse.of(0, head).pointer<float>(token) = statistic;
    }
  }
};

void check_alignment(const Attention& op) {
  for (const Operand operand : kOperands) {
    if (reinterpret_cast<uintptr_t>(op[operand].data) % 16 == 0) continue;
    unsupported(Fault::kLayout, kNames[operand], " has data at ", op[operand].data,
                ", but cuDNN needs a multiple of 16");
  }
}

}  // namespace

void CudnnKernel::run(CudaCall call, const Attention& op) const {
  check_alignment(op);
  const CudnnScratch scratch(op, has_statistics_by_token, call.workspace);
  const auto move_statistics = [&] {
    cuda::for_each_index(call, scratch.statistics_count, MoveStatistic{scratch, op[kLse]});
  };
  if (op.offsets) {
    cuda::launch(call, index_documents_kernel, {1, 256}, scratch);
  } else if (takes_lengths) {
    cuda::for_each_index(call, op.batch, WriteLengths{scratch});
  }
  if (op.is_backward) move_statistics();
  execute(scratch, call.workspace.take<char>(workspace_bytes), call.stream);
  if (!op.is_backward) move_statistics();
}

}  // namespace stepfuse::sdpa
