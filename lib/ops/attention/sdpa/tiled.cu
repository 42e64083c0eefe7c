// Attention with no cuDNN. One kernel makes any one of y, dq, dk and dv. A block owns some of the
// result's rows and meets the tokens on the other side a tile at a time, so nothing is summed
// across blocks.
//
//   Result  Early product  Late product  Weights                  Summed
//   y       q k^T                        softmax(s)               v
//   dv      k q^T                        softmax(s)^T             dy
//   dq      dy v^T         q k^T         the gradient of s        k
//   dk      v dy^T         k q^T         the gradient of s^T      q
//
// The late product and the sum read the same tile. Each of the two tiles is loaded while the other
// is in use.
//
// Before the gradients, the kernel also runs for kLse. Where a saved lse is coarse, it sums y's
// weights again, with no values, and writes the residual.
#include "core/log_sum_exp.h"
#include "cuda/lift_limits.cuh"
#include "cuda/reduce.cuh"
#include "ops/attention/sdpa/tiles.cuh"

namespace stepfuse::sdpa {
namespace {

constexpr int kMaxWarps = 4;
// The columns whose sums a warp can hold in registers. Wider heads take several blocks.
constexpr int kMostSummed = 256;

template <Operand kResult>
struct Roles {
  static constexpr bool kByKey = Attention::is_by_key(kResult);
  static constexpr bool kIsOnline = kResult == kY || kResult == kLse;
  static constexpr bool kHasLate = kResult == kDq || kResult == kDk;
  static constexpr Operand kOwnScored = kByKey ? kK : kQ;
  static constexpr Operand kOwnValued = kByKey ? kV : kDy;
  static constexpr Operand kMetScored = kByKey ? kQ : kK;
  static constexpr Operand kMetValued = kByKey ? kDy : kV;

  static constexpr Operand kOwnEarly = kHasLate ? kOwnValued : kOwnScored;
  static constexpr Operand kMetEarly = kHasLate ? kMetValued : kMetScored;
  static constexpr Operand kMetLate = kHasLate ? kMetScored : kMetValued;

  static constexpr int shared_rows(int own_rows) {
    return 2 * kMet + (kHasLate ? 2 : 1) * own_rows;
  }
};

// Turns a tile's scores into weights, and restates the sums where a row's maximum rises. Each lane
// keeps its own share of the two totals' sums.
template <int kMaxDim>
__device__ __forceinline__ void weigh_online(Sums<kMet>& scores, std::array<LogSumExp, 2>& totals,
                                             Sums<kMaxDim>& sums) {
  std::array maxima{totals[0].max, totals[1].max};
  for_each_sum<kMet>(
      [&](int block, int i) { maxima[i / 2] = fmaxf(maxima[i / 2], scores[block][i]); });
  const auto factors = cuda::generate<2>([&](int half) {
    const float earlier = totals[half].max;
    totals[half].raise_max(cuda::reduce_lanes(maxima[half], 4, cuda::MaxOrNaN{}));
    return fast_exp(earlier - totals[half].max);
  });
  for_each_sum<kMaxDim>([&](int block, int i) { sums[block][i] *= factors[i / 2]; });
  for_each_sum<kMet>([&](int block, int i) {
    totals[i / 2].sum += scores[block][i] = fast_exp(scores[block][i] - totals[i / 2].max);
  });
}

template <class T, int kMaxDim, Operand kResult>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    tiled_kernel(const __grid_constant__ Attention op, QueryTerms* terms) {
  using Role = Roles<kResult>;
  extern __shared__ Packet shared[];
  cuda::await_earlier_kernels();

  // Under a causal mask, the tiles with most to do start first.
  const int heads = op.heads_of(kResult);
  const int head = blockIdx.x % heads;
  const int batch = blockIdx.x / heads % op.batch;
  const int tile = (Role::kByKey ? blockIdx.x : gridDim.x - 1 - blockIdx.x) / heads / op.batch;
  const int first_column = blockIdx.y * kMaxDim;
  const int rows = blockDim.x / kWarp * kWarpRows;
  const Span own{tile * rows, min((tile + 1) * rows, op.length_of(kResult))};
  const int warp_row = threadIdx.x / kWarp * kWarpRows;
  const auto own_token = [&](int i) { return own.first + warp_row + row_of_sum(i); };
  const auto query_number = [&](int query_head, int token) {
    return (batch * op.heads + query_head) * op.seq + min(token, op.seq - 1);
  };
  const float* const lse = static_cast<const float*>(op[kLse].data);
  const auto owns_coarse = [&](int half) {
    return is_coarse(lse[query_number(head, own_token(2 * half))], op.dtype());
  };
  if (kResult == kLse && !__syncthreads_or(owns_coarse(0) || owns_coarse(1))) return;

  const auto met_by = [&](int token) {
    if (token >= own.end) return Span{};
    return Role::kByKey ? op.queries_of(token) : op.keys_of(token);
  };
  const std::array seen{met_by(own_token(0)), met_by(own_token(2))};
  const Span met{met_by(own.first).first, met_by(own.end - 1).end};
  // A key meets the queries of each head of its group in turn.
  const int met_tiles = ceil_div(met.size(), kMet);
  const int steps = met_tiles * (Role::kByKey ? op.group() : 1);
  const auto met_head = [&](int step) {
    return Role::kByKey ? head * op.group() + step / met_tiles : head / op.group();
  };
  const auto met_first = [&](int step) { return met.first + step % met_tiles * kMet; };

  const Tile<T, kMaxDim> met_early(reinterpret_cast<T*>(shared), op.head_dim);
  const auto met_late = met_early.from(kMet);
  const auto own_early = met_late.from(kMet);
  const auto own_late = own_early.from(rows);
  const auto load = [&](const auto& to, Operand operand, int step) {
    if (step >= steps) return;
    to.load(kMet, op[operand].of(batch, met_head(step)), {met_first(step), met.end});
  };
  if (steps > 0) {
    own_early.load(rows, op[Role::kOwnEarly].of(batch, head), own);
    if (Role::kHasLate) own_late.load(rows, op[Role::kOwnScored].of(batch, head), own);
  }
  load(met_early, Role::kMetEarly, 0);

  Sums<kMaxDim> sums{};
  std::array<LogSumExp, 2> totals{};
  for (int step = 0; step < steps; ++step) {
    cuda::await_copies();
    __syncthreads();
    if (kResult != kLse) load(met_late, Role::kMetLate, step);
    const Sums<kMet> early = own_early.from(warp_row).dots(met_early);
    cuda::await_copies();
    __syncthreads();
    load(met_early, Role::kMetEarly, step + 1);

    Sums<kMet> weights = Role::kHasLate ? own_late.from(warp_row).dots(met_late) : early;
    const int first = met_first(step);
    const int query_head = Role::kByKey ? met_head(step) : head;
    for_each_sum<kMet>([&](int block, int i) {
      const int other = first + column_of_sum(block, i);
      // Fused with the subtraction of lse, this would be another score than the forward pass had.
      float weight = __fmul_rn(op.scale, weights[block][i]);
      if constexpr (!Role::kIsOnline) {
        const int query = query_number(query_head, Role::kByKey ? other : own_token(i));
        const QueryTerms found = terms[query];
        weight = found.weight(weight, lse[query]);
        if constexpr (Role::kHasLate) weight *= early[block][i] - found.delta;
      }
      weights[block][i] = seen[i / 2].holds(other) ? weight : Role::kIsOnline ? -kInfinity : 0;
    });
    if constexpr (Role::kIsOnline) weigh_online<kMaxDim>(weights, totals, sums);
    if constexpr (kResult != kLse) met_late.add_weighted(weights, first_column, sums);
  }

  const auto factors = cuda::generate<2>([&](int half) {
    if constexpr (Role::kIsOnline) {
      LogSumExp& total = totals[half];
      total.sum = cuda::reduce_lanes(total.sum, 4, cuda::Add{});
      if (own_token(2 * half) < own.end && first_column + lane() % 4 == 0) {
        const int query = query_number(head, own_token(2 * half));
        if constexpr (kResult == kY) {
          static_cast<float*>(op[kLse].data)[query] = total.value();
        } else if (owns_coarse(half)) {
          terms[query].lse_residual = total.beyond(lse[query]);
        }
      }
      return total.sum == 0 ? 0 : 1 / total.sum;
    } else {
      return Role::kHasLate ? op.scale : 1;
    }
  });
  if (kResult == kLse) return;
  const Rows result = op[kResult].of(batch, head);
  for_each_sum<kMaxDim>([&](int block, int i) {
    const int column = first_column + column_of_sum(block, i);
    if (own_token(i) >= own.end || column >= op.head_dim) return;
    result.pointer<T>(own_token(i))[column] = narrow<T>(factors[i / 2] * sums[block][i]);
  });
}

template <class T, int kMaxDim, Operand kResult>
void launch_for(const CudaCall& call, const Attention& op, QueryTerms* terms) {
  const bool is_wanted = kResult == kLse ? op.is_backward : op.writes(kResult);
  if (!is_wanted || op.count_of(kResult) == 0) return;
  const auto shared_bytes = [&](int warps) {
    return sizeof(T) * Tile<T, kMaxDim>::stride_of(op.head_dim) *
           Roles<kResult>::shared_rows(warps * kWarpRows);
  };
  int warps = kMaxWarps;
  while (warps > 1 &&
         std::cmp_greater(shared_bytes(warps), call.device.limits().max_shared_bytes)) {
    warps /= 2;
  }
  const int tiles = ceil_div(op.length_of(kResult), warps * kWarpRows);
  constexpr auto kKernel = tiled_kernel<T, kMaxDim, kResult>;
  cuda::lift_limits<kKernel>(call.device, 0);
  cuda::launch(
      call, kKernel,
      {dim3(op.batch * op.heads_of(kResult) * tiles, ceil_div(op.width_of(kResult), kMaxDim)),
       dim3(warps * kWarp), shared_bytes(warps)},
      op, terms);
}

template <class T, int kMaxDim>
void launch_each(const CudaCall& call, const Attention& op, QueryTerms* terms) {
  launch_for<T, kMaxDim, kY>(call, op, terms);
  launch_for<T, kMaxDim, kLse>(call, op, terms);
  launch_for<T, kMaxDim, kDq>(call, op, terms);
  launch_for<T, kMaxDim, kDk>(call, op, terms);
  launch_for<T, kMaxDim, kDv>(call, op, terms);
}

struct StartTerms {
  Attention op;
  QueryTerms* terms;

  __device__ void operator()(int64_t query) const { terms[query] = op.first_terms(query); }
};

}  // namespace

void run_tiled(CudaCall call, const Attention& op) {
  const int rows =
      op.is_backward ? Roles<kDq>::shared_rows(kWarpRows) : Roles<kY>::shared_rows(kWarpRows);
  const int bytes = rows * (round_up(op.head_dim, 16) * size_of(op.dtype()) + sizeof(Packet));
  if (bytes > call.device.limits().max_shared_bytes) {
    unsupported(Fault::kShape, "q", " has heads of ", op.head_dim, " elements, whose tiles need ",
                bytes, " bytes of shared memory, more than this GPU has");
  }
  QueryTerms* const terms = op.take_terms(call.workspace);
  if (op.is_backward) cuda::for_each_index(call, op.query_count(), StartTerms{op, terms});
  dispatch_float(op.dtype(), [&]<class T>(T) {
    if (op.head_dim <= kMostSummed / 2) return launch_each<T, kMostSummed / 2>(call, op, terms);
    launch_each<T, kMostSummed>(call, op, terms);
  });
}

}  // namespace stepfuse::sdpa
