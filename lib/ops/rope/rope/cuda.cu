#include "ops/rope/angles.cuh"
#include "ops/rope/rope/op.h"

namespace stepfuse {
namespace {

using cuda::HeadGroups;
using cuda::HeadTeams;
using cuda::TableForm;

template <class Lane, TableForm kForm>
__global__ void __launch_bounds__(cuda::kHeadThreads)
    rope_kernel(const __grid_constant__ Rope op, const __grid_constant__ HeadTeams teams,
                const __grid_constant__ HeadGroups groups) {
  cuda::await_earlier_kernels();
  constexpr int kHeads = Lane::kInFlight;
  const auto group = groups[teams.team_in(blockIdx.x)];
  if (group.heads == 0) return;
  const Rope::Side& side = op.sides[group.side];
  const Token token = teams.token(group.token);
  for (int base = 0; base < op.rotary.head_dim / 2; base += cuda::kWarp * cuda::kLanePairs) {
    const Lane lane(teams, base);
    std::array<typename Lane::Raw, kHeads> heads;
    cuda::unrolled<kHeads>([&](int i) {
      heads[i] = lane.load(side.in, token, group.first_head + i, i < group.heads);
    });
    const auto angles = cuda::read_angles<kForm>(lane, token, op.direction);
    cuda::unrolled<kHeads>([&](int i) {
      if (i >= group.heads) return;
      lane.store(side.out, token, group.first_head + i,
                 lane.rotate(Lane::floats(heads[i]), angles));
    });
  }
}

}  // namespace

void run(CudaCall call, const Rope& op) {
  const auto& [q, k] = op.sides;
  if (op.rotary.tokens() == 0 || q.out.count + k.out.count == 0) return;
  const HeadTeams teams(op.rotary);
  const bool aligned = cuda::heads_aligned(q.in, q.out, k.in, k.out);
  cuda::dispatch_heads(
      teams, aligned, [&]<class T, bool kAligned>(T, std::bool_constant<kAligned>) {
        using Lane = cuda::HeadLane<T, kAligned>;
        const HeadGroups groups(Lane::kInFlight, op.rotary.tokens(), op.sides[0].out.count,
                                op.sides[1].out.count);
        auto* kernel = rope_kernel<Lane, TableForm::kPlain>;
        if (op.rotary.cos.plane_stride != 0 || op.rotary.sin.plane_stride != 0 ||
            teams.tables == cuda::TableAccess::kComplex) {
          kernel = rope_kernel<Lane, TableForm::kPairs>;
        }
        if (op.rotary.full_width) kernel = rope_kernel<Lane, TableForm::kFullWidth>;
        if constexpr (kAligned) {
          if (op.rotary.full_width && teams.tables == cuda::TableAccess::kPackets &&
              op.rotary.cos.first.dtype != DType::kF32) {
            kernel = rope_kernel<Lane, TableForm::kFullWidth16Bit>;
          }
        }
        cuda::launch(call, kernel, {teams.blocks_for(groups.count), cuda::kHeadThreads}, op, teams,
                     groups);
      });
}

}  // namespace stepfuse
