#include <algorithm>

#include "cuda/sum.cuh"
#include "ops/norm/group_norm/channel_parts.cuh"
#include "ops/norm/group_norm/channel_tiles.cuh"
#include "ops/norm/group_norm/on_chip.cuh"

namespace stepfuse {
namespace {

using Pair = std::array<float, 2>;  // of a quantity, and of it times h
using Totals = std::array<double, 2>;

enum Input { kDy, kX };

// What one channel of one sample needs for dx.
struct Channel {
  float mean;
  float rstd;
  float weight;
  Pair means;  // the group's, of m

  __device__ float normalized(float x) const { return (x - mean) * rstd; }
  __device__ float dx(float dy, float x) const {
    return (rstd * weight) * dy - fmaf(rstd * (rstd * means[1]), x - mean, rstd * means[0]);
  }
};

__device__ Channel saved_statistics(const GroupNormBackward& op, int64_t group) {
  return {op.mean.at<float>(group), op.rstd.at<float>(group), 1, {}};
}

struct OnChip {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 4;
  GroupNormBackward op;
  cuda::ColumnChannels channels;
  cuda::ChannelParts parts;  // of dy
  Rows out;

  auto inputs() const {
    return std::array{cuda::group_rows(op.shape, op.dy), cuda::group_rows(op.shape, op.x)};
  }
  bool aligned() const { return cuda::is_aligned(out); }
  // Only whole gangs hold a run of adjacent columns.
  bool takes(const cuda::RowGrid& grid) const {
    return grid.aligned || channels.group_channels == 1 || parts.lanes >= grid.plan.gang_threads;
  }
  int least_team() const { return parts.lanes; }

  template <class Row>
  __device__ void operator()(Row& row) const {
    Channel group = saved_statistics(op, row.index());
    const cuda::RowAffine<Row> affine(row, channels, op.weight, {});
    const Pair sums = channels.group_channels == 1 ? sum_one_channel(row, affine, group)
                                                   : sum_channels(row, affine, group);
    const float inverse_size = fast_reciprocal(static_cast<float>(row.width()));
    group.means = {sums[0] * inverse_size, sums[1] * inverse_size};

    affine.finish(
        row, out,
        [&](float2 own) {
          return Channel{group.mean, group.rstd, own.x, group.means};
        },
        [](const auto& slot) {
          return [dy = slot.input(kDy), x = slot.input(kX)](const Channel& channel, int i) {
            return channel.dx(dy[i], x[i]);
          };
        });
  }

 private:
  // Of dy, over the slot's lanes for which counted(lane) holds.
  template <class Slot, class Counted>
  __device__ __forceinline__ static Pair slot_sums(const Slot& slot, const Channel& group,
                                                   const Counted& counted) {
    const auto dy = slot.input(kDy);
    const auto x = slot.input(kX);
    Pair sums{-0.0F, -0.0F};  // unlike 0, adding to it compiles to nothing
    slot.each([&](int i) {
      if (counted(i)) sums = {sums[0] + dy[i], sums[1] + dy[i] * (x[i] - group.mean)};
    });
    return {sums[0], sums[1] * group.rstd};
  }

  // These two return the row's sums of m, and write the parts.

  template <class Row>
  __device__ __forceinline__ Pair sum_one_channel(Row& row, const cuda::RowAffine<Row>& affine,
                                                  const Channel& group) const {
    const float weight = affine.of(0).x;
    Pair sums{};
    row.for_each([&](const auto& slot) {
      sums = cuda::Add{}(sums, slot_sums(slot, group, [](int) { return true; }));
    });
    sums = row.sum(sums);
    if (parts.sums != nullptr && row.leader()) parts.sums[row.index()] = sums;
    return {weight * sums[0], weight * sums[1]};
  }

  template <class Row>
  __device__ __forceinline__ Pair sum_channels(Row& row, const cuda::RowAffine<Row>& affine,
                                               const Channel& group) const {
    Pair sums{};
    parts.sum(row, channels, [&](const auto& slot, int channel, const auto& holds) {
      const Pair own = slot_sums(slot, group, holds);
      const float weight = affine.of(channel).x;
      sums = {sums[0] + weight * own[0], sums[1] + weight * own[1]};
      return own;
    });
    return row.sum(sums);
  }
};

struct SumPass {
  GroupNormBackward op;

  struct State {
    Channel channel;
    Pair totals;
    __device__ Pair sums() const { return totals; }
  };

  constexpr auto inputs() const { return std::array{op.dy, op.x}; }
  __device__ State channel(int64_t sample, int index) const {
    return {saved_statistics(op, op.shape.group_of(sample, index)), {}};
  }
  __device__ void add(State& state, cuda::Floats<2> values) const {
    state.totals[0] += values[kDy];
    state.totals[1] += values[kDy] * state.channel.normalized(values[kX]);
  }
};

struct DxPass {
  GroupNormBackward op;
  const Pair* group_means;

  constexpr auto inputs() const { return std::array{op.dy, op.x}; }
  __device__ Channel channel(int64_t sample, int index) const {
    const int64_t group = op.shape.group_of(sample, index);
    Channel state = saved_statistics(op, group);
    state.weight = op.weight.get_or(index, 1);
    state.means = group_means[group];
    return state;
  }
  __device__ float map(const Channel& state, cuda::Floats<2> values) const {
    return state.dx(values[kDy], values[kX]);
  }
};

// From sums [batch, channels, parts].
struct PartSums {
  GroupNormBackward op;
  const Pair* sums;
  int64_t parts;

  void write_group_means(const CudaCall& call, Pair* means) const {
    const GroupShape& shape = op.shape;
    cuda::sum_each<Totals>(
        call, shape.batch * shape.groups, shape.group_channels * parts,
        [*this] __device__(int64_t group, int64_t i) {
          const int64_t first_channel = group * op.shape.group_channels;
          const double weight = op.weight.get_or(first_channel % op.shape.channels + i / parts, 1);
          const Pair part = sums[first_channel * parts + i];
          return Totals{weight * part[0], weight * part[1]};
        },
        [means, size = shape.group_size()] __device__(int64_t group, const Totals& totals) {
          means[group] = {static_cast<float>(totals[0] / size),
                          static_cast<float>(totals[1] / size)};
        });
  }

  // With a block a channel, a few channels would leave the GPU idle, so each is summed in shares.
  void write_parameter_gradients(const CudaCall& call, Totals* share_sums) const {
    if (!op.wants_parameters()) return;
    constexpr int64_t kLeastShare = 4096;
    const int64_t channels = op.shape.channels;
    const int64_t count = op.shape.batch * parts;
    const int64_t shares = std::min(count / kLeastShare, GroupNormBackward::kMaxShares / channels);
    const auto write = [*this] __device__(int64_t channel, const Totals& totals) {
      if (op.dbias) op.dbias.write(channel, static_cast<float>(totals[0]));
      if (op.dweight) op.dweight.write(channel, static_cast<float>(totals[1]));
    };
    if (shares < 2) {
      return cuda::sum_each<Totals>(
          call, channels, count,
          [*this] __device__(int64_t channel, int64_t i) { return term(channel, i); }, write);
    }
    const int64_t share = ceil_div(count, shares);
    cuda::sum_each<Totals>(
        call, channels * shares, share,
        [*this, channels, count, share] __device__(int64_t item, int64_t i) {
          const int64_t index = item / channels * share + i;
          return index < count ? term(item % channels, index) : Totals{};
        },
        [share_sums] __device__(int64_t item, const Totals& totals) { share_sums[item] = totals; });
    cuda::sum_each<Totals>(
        call, channels, shares,
        [share_sums, channels] __device__(int64_t channel, int64_t i) {
          return share_sums[i * channels + channel];
        },
        write);
  }

  // A channel's index-th part, over the whole batch.
  __device__ Totals term(int64_t channel, int64_t index) const {
    const Pair part = sums[(index / parts * op.shape.channels + channel) * parts + index % parts];
    return {part[0], part[1]};
  }
};

}  // namespace

void run(CudaCall call, const GroupNormBackward& op) {
  if (!op.dx && !op.wants_parameters()) return;
  const GroupShape& shape = op.shape;
  const GroupNormBackward::CudaScratch scratch = op.take_scratch(call.workspace);
  const cuda::ChannelParts parts(op, op.wants_parameters() ? scratch.sums : nullptr);
  const OnChip on_chip{op, cuda::ColumnChannels(shape, op.x.dtype), parts,
                       cuda::group_rows(shape, op.dx)};
  if (parts.lanes > 0 && cuda::run_on_chip(call, shape, on_chip)) {
    return PartSums{op, scratch.sums, parts.count}.write_parameter_gradients(call, scratch.shares);
  }

  const cuda::ChannelTiles tiles(shape, {op.dy, op.x, op.dx});
  const PartSums part_sums{op, scratch.sums, tiles.parts};
  cuda::run_tiles(call, tiles, SumPass{op}, scratch.sums);
  part_sums.write_parameter_gradients(call, scratch.shares);
  if (!op.dx) return;
  part_sums.write_group_means(call, scratch.means);
  cuda::run_tiles(call, tiles, DxPass{op, scratch.means}, op.dx);
}

}  // namespace stepfuse
