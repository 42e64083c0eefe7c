#include "gemm/cublaslt.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "cuda/shared_library.h"

namespace stepfuse::cuda {
namespace {

// Bounds the cache when shapes keep changing.
constexpr size_t kMaxPlans = 4096;
// Some of cuBLASLt's kernels put the batch in a 16-bit grid dimension.
constexpr int64_t kMaxBatches = 32768;

struct CublasLt {
  SharedLibrary library{"libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR),
                        "install that version of cuBLAS, from a CUDA toolkit or from PyPI"};
  STEPFUSE_IMPORT(cublasLtCreate);
  STEPFUSE_IMPORT(cublasLtDestroy);
  STEPFUSE_IMPORT(cublasLtGetStatusString);
  STEPFUSE_IMPORT(cublasLtMatmul);
  STEPFUSE_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  STEPFUSE_IMPORT(cublasLtMatmulDescInit_internal);
  STEPFUSE_IMPORT(cublasLtMatmulDescSetAttribute);
  STEPFUSE_IMPORT(cublasLtMatmulPreferenceInit_internal);
  STEPFUSE_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  STEPFUSE_IMPORT(cublasLtMatrixLayoutInit_internal);
  STEPFUSE_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

const CublasLt& lt() {
  static const CublasLt instance;
  return instance;
}

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(STEPFUSE_BACKEND_FAILURE, "cuBLASLt failed while ", action, ": ",
       lt().cublasLtGetStatusString(status));
}

template <class Setter, class Descriptor, class Attribute, class Value>
void set(Setter setter, Descriptor& descriptor, Attribute attribute, Value value) {
  check(setter(&descriptor, attribute, &value, sizeof value), "describing a product");
}

cudaDataType_t cuda_type(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  if (dtype == DType::kBF16) return CUDA_R_16BF;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_32F;
}

// The power of two, up to 256 bytes, on which every batch's matrix starts.
uint32_t alignment(const Matrix& matrix) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(matrix.rows.data) |
                         matrix.batch_stride * size_of(matrix.rows.dtype) | 256U;
  return static_cast<uint32_t>(bits & -bits);
}

// cuBLASLt is column-major, so it sees each stored matrix as its transpose and is asked for
// out^T = b^T a^T. Without an addend, `out` stands in for it and beta is 0.
std::array<Matrix, 4> operands(const Gemm& gemm) {
  return {gemm.b, gemm.a, gemm.addend.rows ? gemm.addend : gemm.out, gemm.out};
}

// To add in place with beta 1, some of cuBLASLt's Hopper kernels round the product to the output's
// dtype and add that in memory, which rounds twice. The next float after 1 rules that form out, and
// costs no more than one further rounding in fp32.
float beta_of(const Gemm& gemm) {
  if (!gemm.addend.rows) return 0;
  const bool in_place = gemm.addend.rows.data == gemm.out.rows.data;
  const bool would_round_twice = in_place && gemm.beta == 1 && gemm.out.rows.dtype != DType::kF32;
  return would_round_twice ? std::nextafter(1.0F, 2.0F) : gemm.beta;
}

void describe(cublasLtMatrixLayoutOpaque_t& layout, const Matrix& matrix, int64_t rows,
              int64_t columns, int64_t batches) {
  if (matrix.transposed) std::swap(rows, columns);
  check(lt().cublasLtMatrixLayoutInit_internal(&layout, sizeof layout, cuda_type(matrix.rows.dtype),
                                               columns, rows, matrix.rows.stride),
        "describing a matrix");
  const auto setter = lt().cublasLtMatrixLayoutSetAttribute;
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
  set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
}

// Not part of a plan, which calls share, since it holds the scales' addresses.
void describe(cublasLtMatmulDescOpaque_t& product, const Gemm& gemm) {
  check(lt().cublasLtMatmulDescInit_internal(&product, sizeof product, CUBLAS_COMPUTE_32F,
                                             CUDA_R_32F),
        "describing a product");
  const auto setter = lt().cublasLtMatmulDescSetAttribute;
  const auto operation = [](const Matrix& matrix) {
    return static_cast<int32_t>(matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  };
  set(setter, product, CUBLASLT_MATMUL_DESC_TRANSA, operation(gemm.b));
  set(setter, product, CUBLASLT_MATMUL_DESC_TRANSB, operation(gemm.a));
  if (!gemm.a_scale) return;
  set(setter, product, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.b_scale.data);
  set(setter, product, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.a_scale.data);
  set(setter, product, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
      static_cast<int8_t>(gemm.fast_accumulation));
}

}  // namespace

struct GemmLibrary::Plan {
  Plan(cublasLtHandle_t handle, const Gemm& gemm, size_t workspace_bytes) {
    const auto matrices = operands(gemm);
    cublasLtMatmulDescOpaque_t product{};
    describe(product, gemm);
    describe(layouts[0], matrices[0], gemm.k, gemm.n, gemm.batches);
    describe(layouts[1], matrices[1], gemm.m, gemm.k, gemm.batches);
    describe(layouts[2], matrices[2], gemm.m, gemm.n, gemm.batches);
    describe(layouts[3], matrices[3], gemm.m, gemm.n, gemm.batches);

    cublasLtMatmulPreferenceOpaque_t preference{};
    check(lt().cublasLtMatmulPreferenceInit_internal(&preference, sizeof preference),
          "describing a product");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      set(lt().cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
    // The other ways to join a split sum round the parts to the output's dtype.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(matrices[0]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(matrices[1]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(matrices[2]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(matrices[3]));

    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check(
        lt().cublasLtMatmulAlgoGetHeuristic(handle, &product, &layouts[0], &layouts[1], &layouts[2],
                                            &layouts[3], &preference, 1, &best, &found),
        "choosing an algorithm");
    if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED, "choosing an algorithm");
    algorithm = best.algo;
  }

  // cuBLASLt only reads these, but takes them by non-const pointer.
  mutable std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts{};
  cublasLtMatmulAlgo_t algorithm{};
};

GemmLibrary::GemmLibrary() { check(lt().cublasLtCreate(&handle_), "starting"); }

GemmLibrary::~GemmLibrary() { lt().cublasLtDestroy(handle_); }

std::shared_ptr<const GemmLibrary::Plan> GemmLibrary::plan_for(const Gemm& gemm,
                                                               size_t workspace_bytes) {
  Key key{gemm.m,
          gemm.n,
          gemm.k,
          gemm.batches,
          static_cast<int64_t>(workspace_bytes),
          gemm.fast_accumulation ? 1 : 0};
  auto* next = key.begin() + 6;
  for (const Matrix& matrix : operands(gemm)) {
    next = std::copy_n(
        std::array<int64_t, 5>{static_cast<int64_t>(matrix.rows.dtype), matrix.rows.stride,
                               matrix.batch_stride, matrix.transposed ? 1 : 0, alignment(matrix)}
            .begin(),
        5, next);
  }
  const std::scoped_lock lock(mutex_);
  if (const auto known = plans_.find(key); known != plans_.end()) return known->second;
  if (plans_.size() >= kMaxPlans) plans_.clear();
  return plans_.emplace(key, std::make_shared<const Plan>(handle_, gemm, workspace_bytes))
      .first->second;
}

void GemmLibrary::multiply(const Gemm& gemm, void* workspace, size_t workspace_bytes,
                           cudaStream_t stream) {
  const auto plan = plan_for(gemm, workspace_bytes);
  const auto [b, a, addend, out] = operands(gemm);
  const float beta = beta_of(gemm);
  cublasLtMatmulDescOpaque_t product{};
  describe(product, gemm);
  check(lt().cublasLtMatmul(handle_, &product, &gemm.alpha, b.rows.data, &plan->layouts[0],
                            a.rows.data, &plan->layouts[1], &beta, addend.rows.data,
                            &plan->layouts[2], out.rows.data, &plan->layouts[3], &plan->algorithm,
                            workspace, workspace_bytes, stream),
        "multiplying");
}

}  // namespace stepfuse::cuda

namespace stepfuse {

void run(CudaCall call, const Gemm& gemm) {
  const size_t bytes = std::min(call.workspace.left(), preferred_gemm_workspace(Backend::kCuda));
  void* workspace = call.workspace.take<char>(static_cast<int64_t>(bytes));
  for (int64_t first = 0; first < gemm.batches; first += cuda::kMaxBatches) {
    Gemm part = gemm;
    part.batches = std::min(cuda::kMaxBatches, gemm.batches - first);
    for (Matrix* matrix : {&part.a, &part.b, &part.addend, &part.out}) {
      *matrix = matrix->from_batch(first);
    }
    call.gemm_library.multiply(part, workspace, bytes, call.stream);
  }
}

}  // namespace stepfuse
