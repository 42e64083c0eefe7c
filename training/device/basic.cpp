#include "device/basic.h"

#include <utility>

namespace trainer {

Tensor transposed(const Tensor& matrices) {
  Tensor view = matrices;
  std::swap(view.shape[view.rank - 2], view.shape[view.rank - 1]);
  std::swap(view.strides[view.rank - 2], view.strides[view.rank - 1]);
  return view;
}

void matmul(Executor& executor, const Tensor& a, const Tensor& b, const Tensor& out,
            const Tensor& addend) {
  auto args = default_args<stepfuse_matmul_args>();
  args.a = a;
  args.b = b;
  args.addend = addend;
  args.out = out;
  executor.run(args);
}

void copy(Executor& executor, const Tensor& source, const Tensor& destination) {
  auto args = default_args<stepfuse_copy_args>();
  args.x = source;
  args.out = destination;
  executor.run(args);
}

void fill(Executor& executor, const Tensor& tensor, double value) {
  auto args = default_args<stepfuse_fill_args>();
  args.out = tensor;
  args.shift = value;
  executor.run(args);
}

}  // namespace trainer
