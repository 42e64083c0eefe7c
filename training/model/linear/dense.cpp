// GEMMs in the weights' own dtype. An operand is the matrix itself, and its transpose is a view.
#include <utility>

#include "device/basic.h"
#include "model/linear/precision.h"
#include "model/linear/trained.h"

namespace trainer {
namespace {

class DenseLinear final : public TrainedLinear {
 public:
  using TrainedLinear::TrainedLinear;

 private:
  // The columnwise layout is needed for longer, so it is the one that owns the memory.
  [[nodiscard]] Operand operand(Role /*role*/, Buffer matrix, Layouts /*layouts*/) const override {
    const Tensor view = matrix;
    return {{borrowed(view)}, {std::move(matrix).viewed_as(transposed(view))}};
  }

  void multiply(Gemm /*gemm*/, const OperandLayout& a, const OperandLayout& b, const Tensor& addend,
                const Tensor& out) const override {
    matmul(executor(), a.values, transposed(b.values), out, addend);
  }
};

std::unique_ptr<Linear> make_dense_linear(const Linear::Setup& setup, const Tensor& /*state*/) {
  return std::make_unique<DenseLinear>(setup);
}

}  // namespace

// Keeping the results of norms and RoPE saves under 1% of the time, so it gets little memory.
const Precision kDense{.memory_share_for_norms = 0.03,
                       .make_linear = make_dense_linear,
                       .make_lora_linear = make_dense_lora_linear};

}  // namespace trainer
