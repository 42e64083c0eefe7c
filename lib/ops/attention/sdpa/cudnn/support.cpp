#include "ops/attention/sdpa/cudnn/support.h"

#include "core/error.h"
#include "ops/attention/sdpa/cudnn/scratch.h"

namespace stepfuse::sdpa {
namespace {

constexpr int kMultiple = 8;  // elements in 16 bytes

void check_strides(const Attention& op, Operand operand) {
  const HeadRows& rows = op[operand];
  for (const int64_t stride : {rows.batch_stride, rows.token_stride, rows.head_stride}) {
    if (stride >= op.head_dim && stride % kMultiple == 0) continue;
    unsupported(Fault::kLayout, kNames[operand], " has a stride of ", stride,
                ", but cuDNN needs multiples of ", kMultiple, ", and heads that do not overlap");
  }
  if (!op.offsets) return;
  if (!rows.is_token_major()) {
    unsupported(Fault::kLayout, kNames[operand],
                " has its heads further apart than its tokens, which cuDNN refuses with offsets");
  }
  if (operand < kDq) return;
  // It would find the gradient's documents where the input's are, and say nothing.
  const Operand input = Attention::input_of(operand);
  if (op[input].token_stride != rows.token_stride || op[input].head_stride != rows.head_stride) {
    unsupported(Fault::kLayout, kNames[input], " has other strides than ", kNames[operand],
                ", which cuDNN refuses with offsets");
  }
}

}  // namespace

std::string version_text(size_t version) {
  return std::to_string(version / 10000) + '.' + std::to_string(version / 100 % 100) + '.' +
         std::to_string(version % 100);
}

void check_case(const Attention& op) {
  constexpr int kWidestHead = 256;
  constexpr int kMaxGridSize = 65535;
  if (op.dtype() == DType::kF32) {
    unsupported(Fault::kDtype, "q", " is F32, but cuDNN's attention takes only BF16 and F16");
  }
  if (op.head_dim % kMultiple != 0 || op.head_dim > kWidestHead) {
    unsupported(Fault::kShape, "q", " has heads of ", op.head_dim,
                " elements, but cuDNN needs a multiple of ", kMultiple, " up to ", kWidestHead);
  }
  if (std::max(op.batch, op.heads) > kMaxGridSize) {
    unsupported(Fault::kShape, "q", " has ", op.batch, " sequences of ", op.heads,
                " heads, but cuDNN takes at most ", kMaxGridSize, " of each");
  }
  if (op.documents > kMaxGridSize) {
    unsupported(Fault::kShape, "offsets", " has ", op.documents,
                " documents, but cuDNN takes at most ", kMaxGridSize);
  }
  // A flash kernel may take each row's maximum before it scales.
  if (op.scale <= 0) unsupported(Fault::kValue, "scale", " is not positive, as cuDNN needs it");
  // It would store the scores' gradient for every document at its longest: hundreds of GiB.
  if (op.deterministic && op.offsets) {
    unsupported(Fault::kCombination, "deterministic", " is not for packed documents in cuDNN");
  }
  for (const Operand operand : kOperands) {
    if (op[operand] && operand != kLse) check_strides(op, operand);
  }
}

void check_workspace(const Attention& op, size_t bytes) {
  constexpr size_t kMostAddedBytes = size_t{4} << 30;
  if (!op.offsets || bytes <= packed_sums_bytes(op) + kMostAddedBytes) return;
  unsupported(Fault::kValue, "longest", " is ", op.longest, ", for which cuDNN needs ", bytes >> 30,
              " GiB with ", op.documents, " documents");
}

bool needs_trial(int capability, size_t version) {
  constexpr int kHopper = 9;
  constexpr size_t kFirstTested = 91400;
  constexpr size_t kFirstUntested = 92000;
  return capability != kHopper || version < kFirstTested || version >= kFirstUntested;
}

void check_stack(const Attention& op, int capability, size_t version) {
  // Earlier ones give wrong gradients if dy and y have different strides.
  constexpr size_t kFirst = 90501;
  constexpr size_t kFirstToPackOnAmpere = 91801;
  if (version < kFirst) {
    fail(STEPFUSE_UNSUPPORTED, "cuDNN is ", version_text(version), ", expected ",
         version_text(kFirst), " or later");
  }
  // The frontend accepts this, Transformer Engine does not, and no one trial could settle it.
  if (op.deterministic && capability == 12) {
    unsupported(Fault::kCombination, "deterministic",
                " is not known to hold in cuDNN at compute capability 12");
  }
  if (op.offsets && has_ampere_kernels(capability) && version < kFirstToPackOnAmpere) {
    unsupported(Fault::kCombination, "offsets", " needs cuDNN ", version_text(kFirstToPackOnAmpere),
                " at compute capability ", capability, "; this is ", version_text(version));
  }
}

}  // namespace stepfuse::sdpa
