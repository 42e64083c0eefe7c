#include <algorithm>
#include <array>

#include "api/entry.h"
#include "ops/tensor/matmul/op.h"

namespace stepfuse {
namespace {

// The stored rows, if dimension `along` of the last two has stride 1 and the other steps over it.
Rows stored_rows(const Tensor& tensor, int along) {
  const int across = along == -1 ? -2 : -1;
  const int64_t length = tensor.size(along);
  const int64_t stride = tensor.size(across) > 1 ? tensor.stride(across) : length;
  const bool fits = (length == 1 || tensor.stride(along) == 1) && stride >= length;
  if (!fits && tensor.count() > 0) return {};
  check_below_2_31(tensor, stride, "elements from row to row");
  return {tensor.data(), tensor.dtype(), stride};
}

Matrix parse_factor(const Tensor& tensor, bool transpose) {
  if (const Rows rows = stored_rows(tensor, -1)) return {rows, transpose};
  if (const Rows columns = stored_rows(tensor, -2)) return {columns, !transpose};
  unsupported(Fault::kLayout, tensor.name(), " has shape ", tensor.shape(), " and strides ",
              tensor.strides(),
              ", expected stride 1 in one of the last two dimensions and no overlap");
}

Matrix parse_result(const Tensor& tensor) {
  if (!tensor) return {};
  if (const Rows rows = stored_rows(tensor, -1)) return {rows};
  unsupported(Fault::kLayout, tensor.name(), " has shape ", tensor.shape(), " and strides ",
              tensor.strides(), ", expected stride 1 in the last dimension and no overlap");
}

// Checks that a tensor has the batch shape of `a`, then these two sizes.
void check_matrices(const Tensor& tensor, const Tensor& a, int64_t rows, int64_t columns) {
  std::array<int64_t, STEPFUSE_MAX_RANK> sizes{};
  std::copy_n(a.shape().sizes.begin(), a.rank(), sizes.begin());
  sizes[a.rank() - 2] = rows;
  sizes[a.rank() - 1] = columns;
  tensor.shaped(Shape{{sizes.data(), static_cast<size_t>(a.rank())}});
  check_below_2_31(tensor, std::max(rows, columns), "rows or columns");
}

}  // namespace

stepfuse_matmul_args Matmul::defaults() {
  stepfuse_matmul_args args{};
  args.alpha = args.beta = 1;
  return args;
}

Matmul Matmul::parse(const stepfuse_matmul_args& args, Arguments& check) {
  const Tensor a = check.input("a", args.a).required().floating().ranked(2);
  const Tensor b = check.input("b", args.b).required().of({a.dtype()}).ranked(a.rank(), a.rank());
  const Tensor addend = check.input("addend", args.addend);
  const Tensor out = check.output("out", args.out, {addend}).required().parameter_of(a);
  const bool transpose_a = flag("transpose_a", args.transpose_a);
  const bool transpose_b = flag("transpose_b", args.transpose_b);

  Gemm gemm;
  gemm.m = a.size(transpose_a ? -1 : -2);
  gemm.k = a.size(transpose_a ? -2 : -1);
  gemm.n = b.size(transpose_b ? -2 : -1);
  check_matrices(b, a, transpose_b ? gemm.n : gemm.k, transpose_b ? gemm.k : gemm.n);
  check_matrices(out, a, gemm.m, gemm.n);
  gemm.alpha = real("alpha", args.alpha);
  gemm.beta = real("beta", args.beta);
  gemm.a = parse_factor(a, transpose_a);
  gemm.b = parse_factor(b, transpose_b);
  gemm.out = parse_result(out);
  gemm.addend = parse_result(addend.like(out));
  if (gemm.beta == 0) gemm.addend = {};
  return {gemm, Layout<4>::of(a.first_sizes(a.rank() - 2), {a, b, addend, out})};
}

Gemm Matmul::gemm_from(int64_t batch) const {
  Gemm result = gemm;
  result.batches = batches.sizes[0];
  const std::array matrices{&result.a, &result.b, &result.addend, &result.out};
  const auto offsets = batches.offsets(batch);
  for (size_t i = 0; i < matrices.size(); ++i) {
    matrices[i]->rows = matrices[i]->rows.from(0, offsets[i]);
    matrices[i]->batch_stride = result.batches > 1 ? batches.strides[0][i] : 0;
  }
  return result;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_matmul, Matmul)
