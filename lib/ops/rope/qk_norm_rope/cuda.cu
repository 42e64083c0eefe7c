#include "cuda/column_sums.h"
#include "cuda/reduce.cuh"
#include "cuda/scratch.h"
#include "ops/rope/angles.cuh"
#include "ops/rope/qk_norm_rope/op.h"

namespace stepfuse {
namespace {

using cuda::Channels;
using cuda::HeadGroups;
using cuda::HeadTeams;
using cuda::kHeadThreads;
using cuda::kLaneChannels;
using cuda::TableForm;

static_assert(kMaxNormedHeadDim == cuda::kWarp * kLaneChannels);

template <class Value>
__device__ __forceinline__ Channels channels(const Value& value) {
  return cuda::generate<kLaneChannels>(value);
}

template <class Lane>
__device__ __forceinline__ Channels load_gain(const Lane& lane, const RmsGain& gain) {
  if (!gain.weight) return channels([](int) { return 1.0F; });
  const Channels weight = lane.parameter(gain.weight);
  return channels([&](int i) { return weight[i] + gain.offset; });
}

// The mean over a head of a * b. The whole warp must call; channels that do not exist hold 0.
__device__ __forceinline__ float head_mean(const HeadTeams& teams, const Channels& a,
                                           const Channels& b) {
  float sum = 0;
  cuda::unrolled<kLaneChannels>([&](int i) { sum += a[i] * b[i]; });
  return cuda::reduce_lanes(sum, teams.lanes, cuda::Add{}) *
         fast_reciprocal(static_cast<float>(static_cast<int>(teams.rotary.head_dim)));
}

template <class T, class Lane, TableForm kForm>
__global__ void __launch_bounds__(kHeadThreads)
    forward_kernel(const __grid_constant__ QkNormRopeForward op,
                   const __grid_constant__ HeadTeams teams,
                   const __grid_constant__ HeadGroups groups) {
  cuda::await_earlier_kernels();
  constexpr int kHeads = Lane::kInFlight;
  const auto group = groups[teams.team_in(blockIdx.x)];
  const auto& side = op.sides[group.side];
  const Token token = teams.token(group.token);
  const Lane lane(teams);
  std::array<typename Lane::Raw, kHeads> heads;
  cuda::unrolled<kHeads>(
      [&](int i) { heads[i] = lane.load(side.x, token, group.first_head + i, i < group.heads); });
  const auto angles = cuda::read_angles<kForm>(lane, token, Direction::kForward);
  const Channels gain = load_gain(lane, side.gain);
  const bool llama = op.sides[0].gain.llama_rounding;

  cuda::unrolled<kHeads>([&](int head) {
    Channels y = Lane::floats(heads[head]);
    const float rstd = rsqrtf(head_mean(teams, y, y) + op.eps);
    y = channels([&](int i) { return y[i] * rstd; });
    if (llama) y = cuda::rounded<T>(y);
    y = channels([&](int i) { return y[i] * gain[i]; });
    if (llama) y = cuda::rounded<T>(y);
    if (head < group.heads)
      lane.store(side.y, token, group.first_head + head, lane.rotate(y, angles));
  });
}

// A block works on q or on k alone, so each thread keeps one set of weight-gradient sums.
struct BackwardSide {
  HeadGroups groups;
  unsigned first_block;
  unsigned blocks;
};

// Adds up the block's teams, in order, into its row of partial sums.
template <class Lane>
__device__ void flush_sums(const HeadTeams& teams, const Lane& lane, const Channels& sums,
                           float* partial_row) {
  __shared__ float by_team[kHeadThreads * kLaneChannels];
  const int head_dim = static_cast<int>(teams.rotary.head_dim);
  cuda::unrolled<kLaneChannels>([&](int i) {
    if (lane.has(i)) by_team[teams.team_in(0) * head_dim + lane.channel(i)] = sums[i];
  });
  __syncthreads();
  for (int channel = threadIdx.x; channel < head_dim; channel += kHeadThreads) {
    float total = 0;
    for (int team = 0; team < teams.per_block(); ++team)
      total += by_team[team * head_dim + channel];
    partial_row[channel] = total;
  }
}

// Four blocks on a multiprocessor leave enough registers only while heads are held in 16 bits
// and a pair has one angle.
template <class T, class Lane, TableForm kForm>
__global__ void __launch_bounds__(kHeadThreads,
                                  Lane::kInFlight >= 4 && kForm == TableForm::kPlain ? 4 : 3)
    backward_kernel(const __grid_constant__ QkNormRopeBackward op,
                    const __grid_constant__ HeadTeams teams,
                    const __grid_constant__ std::array<BackwardSide, 2> work, float* partials) {
  cuda::await_earlier_kernels();
  const int which = blockIdx.x >= work[1].first_block ? 1 : 0;
  const auto& side = op.sides[which];
  const auto& [groups, first_block, blocks] = work[which];
  const Lane lane(teams);
  const Channels gain = load_gain(lane, side.gain);
  Channels sums{};

  const int64_t needed = ceil_div(int64_t{groups.count}, teams.per_block());
  for (unsigned block = blockIdx.x - first_block; block < needed; block += blocks) {
    const auto group = groups[teams.team_in(block)];
    const Token token = teams.token(group.token);
    const auto load = [&](const Heads& heads, int head) {
      return lane.load(heads, token, group.first_head + head, head < group.heads);
    };
    const auto prefetch = [&](int head) {
      if (head >= group.heads) return;
      lane.prefetch(side.x, token, group.first_head + head);
      lane.prefetch(side.dy, token, group.first_head + head);
    };
    auto next_x = load(side.x, 0);
    auto next_dy = load(side.dy, 0);
    prefetch(1);
    const auto angles = cuda::read_angles<kForm>(lane, token, Direction::kBackward);

#pragma unroll 1
    for (int head = 0; head < groups.size; ++head) {
      // While this head is worked on, the next is on its way to registers and another to the cache.
      Channels h = Lane::floats(next_x);
      const Channels dy = Lane::floats(next_dy);
      next_x = load(side.x, head + 1);
      next_dy = load(side.dy, head + 1);
      prefetch(head + 2);
      const float rstd = rsqrtf(head_mean(teams, h, h) + op.eps);
      h = channels([&](int i) { return h[i] * rstd; });
      Channels m = lane.rotate(dy, angles);
      const bool live = head < group.heads;
      if (live && side.dweight) {
        const Channels saved = side.gain.llama_rounding ? cuda::rounded<T>(h) : h;
        cuda::unrolled<kLaneChannels>([&](int i) { sums[i] += m[i] * saved[i]; });
      }
      m = channels([&](int i) { return m[i] * gain[i]; });
      const float mean = head_mean(teams, m, h);
      if (live && side.dx) {
        lane.store(side.dx, token, group.first_head + head,
                   channels([&](int i) { return rstd * (m[i] - h[i] * mean); }));
      }
    }
  }
  if (side.dweight) flush_sums(teams, lane, sums, partials + blockIdx.x * teams.rotary.head_dim);
}

template <class T, class Lane, TableForm kForm>
void run_backward(CudaCall call, const QkNormRopeBackward& op, const HeadTeams& teams) {
  const auto kernel = backward_kernel<T, Lane, kForm>;
  const auto& [q, k] = op.sides;
  const int64_t head_dim = op.rotary.head_dim;
  const int64_t resident =
      std::max<int64_t>(cuda::resident_count(call, kernel, {1, kHeadThreads}), 2);
  // Long groups share their set-up among more heads, but each team needs several for an even
  // finish.
  const int64_t heads = op.rotary.tokens() * (q.heads_to_visit() + k.heads_to_visit());
  const int64_t team_heads = heads / (resident * teams.per_block());
  const auto groups_of = [&](const QkNormRopeBackward::Side& side) {
    const int64_t size =
        std::min<int64_t>(team_heads >= 64 ? 8 : 4, std::max<int64_t>(side.x.count, 1));
    return HeadGroups(size, op.rotary.tokens(), side.heads_to_visit(), 0);
  };
  const HeadGroups q_groups = groups_of(q);
  const HeadGroups k_groups = groups_of(k);
  unsigned q_blocks = teams.blocks_for(q_groups.count);
  unsigned k_blocks = teams.blocks_for(k_groups.count);

  float* partials = nullptr;
  if (q.dweight || k.dweight) {
    // Blocks stay for the whole kernel, shared out between q and k by their work.
    const int64_t needed = int64_t{q_blocks} + k_blocks;
    const auto room = static_cast<int64_t>(call.workspace.left() / sizeof(float)) / head_dim;
    if (const int64_t most = std::min({room, resident, cuda::kMaxPartialRows}); needed > most) {
      k_blocks = std::min(ceil_div(most * k_blocks, needed), most - (q_blocks > 0 ? 1 : 0));
      q_blocks = most - k_blocks;
    }
    partials = call.workspace.take<float>((q_blocks + k_blocks) * head_dim);
  }
  if (q_blocks + k_blocks > 0) {
    const std::array<BackwardSide, 2> work{
        {{q_groups, 0, q_blocks}, {k_groups, q_blocks, k_blocks}}};
    cuda::launch(call, kernel, {q_blocks + k_blocks, kHeadThreads}, op, teams, work, partials);
  }
  const Rows sums{partials, DType::kF32, head_dim};
  cuda::finish_column_sums(call, head_dim, {sums, q_blocks, q.dweight},
                           {sums.from(q_blocks), k_blocks, k.dweight});
}

}  // namespace

void run(CudaCall call, const QkNormRopeForward& op) {
  const auto& [q, k] = op.sides;
  if (op.rotary.tokens() == 0 || q.x.count + k.x.count == 0) return;
  const HeadTeams teams(op.rotary);
  const bool aligned = cuda::heads_aligned(q.x, q.y, k.x, k.y, q.gain.weight, k.gain.weight);
  cuda::dispatch_heads(teams, aligned,
                       [&]<class T, bool kAligned>(T, std::bool_constant<kAligned>) {
                         using Lane = cuda::HeadLane<T, kAligned>;
                         const HeadGroups groups(Lane::kInFlight, op.rotary.tokens(),
                                                 op.sides[0].x.count, op.sides[1].x.count);
                         auto* kernel = forward_kernel<T, Lane, TableForm::kPlain>;
                         if (op.rotary.full_width)
                           kernel = forward_kernel<T, Lane, TableForm::kFullWidth>;
                         cuda::launch(call, kernel, {teams.blocks_for(groups.count), kHeadThreads},
                                      op, teams, groups);
                       });
}

void run(CudaCall call, const QkNormRopeBackward& op) {
  const auto& [q, k] = op.sides;
  const HeadTeams teams(op.rotary);
  const bool aligned =
      cuda::heads_aligned(q.x, q.dy, q.dx, k.x, k.dy, k.dx, q.gain.weight, k.gain.weight);
  cuda::dispatch_heads(teams, aligned,
                       [&]<class T, bool kAligned>(T, std::bool_constant<kAligned>) {
                         using Lane = cuda::HeadLane<T, kAligned>;
                         if (op.rotary.full_width)
                           return run_backward<T, Lane, TableForm::kFullWidth>(call, op, teams);
                         run_backward<T, Lane, TableForm::kPlain>(call, op, teams);
                       });
}

}  // namespace stepfuse
