#include <algorithm>

#include "cuda/sum.cuh"
#include "ops/norm/group_norm/channel_parts.cuh"
#include "ops/norm/group_norm/on_chip.cuh"
#include "ops/norm/group_norm/tiles.cuh"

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
  int least_team() const { return parts.lanes; }

  template <class Row>
  __device__ void operator()(Row& row) const {
    Channel group = saved_statistics(op, row.index());
    const cuda::RowAffine<Row> affine(row, channels, op.weight, {});
    affine.await();
    const Pair sums = channels.group_channels == 1 ? sum_one_channel(row, affine, group)
                                                   : sum_channels(row, affine, group);
    const float inverse_size = fast_reciprocal(static_cast<float>(row.width()));
    group.means = {sums[0] * inverse_size, sums[1] * inverse_size};

    // on_chip_parts() admits only channels of whole packets.
    affine.template finish<false>(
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
  // Of dy.
  template <class Slot>
  __device__ __forceinline__ static Pair slot_sums(const Slot& slot, const Channel& group) {
    const auto dy = slot.input(kDy);
    const auto x = slot.input(kX);
    Pair sums{-0.0F, -0.0F};  // unlike 0, adding to it compiles to nothing
    slot.each([&](int i) { sums = {sums[0] + dy[i], sums[1] + dy[i] * (x[i] - group.mean)}; });
    return {sums[0], sums[1] * group.rstd};
  }

  // These two return the row's sums of m, and write the parts.

  template <class Row>
  __device__ __forceinline__ Pair sum_one_channel(Row& row, const cuda::RowAffine<Row>& affine,
                                                  const Channel& group) const {
    const float weight = affine.of(0).x;
    Pair sums{};
    row.for_each([&](const auto& slot) { sums = cuda::Add{}(sums, slot_sums(slot, group)); });
    sums = row.sum(sums);
    if (parts.sums != nullptr && row.leader()) parts.sums[row.index()] = sums;
    return {weight * sums[0], weight * sums[1]};
  }

  template <class Row>
  __device__ __forceinline__ Pair sum_channels(Row& row, const cuda::RowAffine<Row>& affine,
                                               const Channel& group) const {
    Pair sums{};
    parts.sum(row, channels, [&](const auto& slot, int channel) {
      const Pair own = slot_sums(slot, group);
      const float weight = affine.of(channel).x;
      sums = {sums[0] + weight * own[0], sums[1] + weight * own[1]};
      return own;
    });
    return row.sum(sums);
  }
};

// A group's totals are the sums of m and m * h, m being dy times the weight.
struct TilePass {
  static constexpr int kInputs = 2;
  static constexpr bool kFindsOrigin = false;
  GroupNormBackward op;
  std::array<Rows, kInputs> inputs;
  Rows out;
  Rows segment_sums;  // optional
  double inverse_size;

  struct Channel {
    float origin;  // the mean
    float rstd;
    cuda::LateFloat weight;
  };

  __device__ Channel channel(int index, int group) const {
    return {op.mean.at<float>(group), op.rstd.at<float>(group), {op.weight, index}};
  }
  __device__ static void add(Pair& sums, cuda::Floats<2> values, float mean) {
    sums = {sums[0] + values[kDy], sums[1] + values[kDy] * (values[kX] - mean)};
  }
  __device__ GroupTotals share(const Channel& own, const cuda::SegmentSums& found,
                               int /*count*/) const {
    const float weight = own.weight.get_or(op.weight, 1);
    return {weight * found.sums[0], weight * (own.rstd * found.sums[1])};
  }
  __device__ void keep(unsigned part, int index, const Channel& own, const Pair& sums) const {
    if (!segment_sums) return;
    segment_sums.pointer<float>(part)[index] = sums[0];
    segment_sums.pointer<float>(part)[op.shape.channels + index] = own.rstd * sums[1];
  }

  __device__ float4 coefficients(const Channel& own, const GroupTotals& totals) const {
    const auto mean = [&](int i) {
      return own.rstd * static_cast<float>(totals[i] * inverse_size);
    };
    return {own.origin, own.rstd * own.weight.get_or(op.weight, 1), mean(0), own.rstd * mean(1)};
  }
  __device__ void save(int, const Channel&, const GroupTotals&) const {}
  __device__ static float map(float4 by, cuda::Floats<2> values) {
    return by.y * values[kDy] - fmaf(by.w, values[kX] - by.x, by.z);
  }
};

// Few channels would leave most of the GPU idle. So a long run of rows is first summed as rows
// that are kFoldedRows times as wide.
void write_parameter_gradients(const CudaCall& call, const GroupNormBackward& op, Rows sums,
                               int64_t rows) {
  constexpr int64_t kFold = GroupNormBackward::kFoldedRows;
  constexpr int64_t kMostRows = 1280;
  if (rows > kMostRows) {
    const int64_t width = kFold * sums.stride;
    cuda::finish_column_sums(call, width,
                             {{sums.data, sums.dtype, width}, rows / kFold, {sums[rows]}});
    sums = sums.from(rows - rows % kFold);
    rows = rows % kFold + kFold;
  }
  cuda::finish_column_sums(call, op.shape.channels, {sums, rows, op.dbias},
                           {sums.from(0, op.shape.channels), rows, op.dweight});
}

// From sums [batch, channels, parts].
struct PartSums {
  GroupNormBackward op;
  const Pair* sums;
  int64_t parts;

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
  const OnChip on_chip{op, cuda::ColumnChannels(shape), parts, cuda::group_rows(shape, op.dx)};
  if (parts.lanes > 0 && cuda::run_on_chip(call, shape, on_chip)) {
    return PartSums{op, scratch.sums, parts.count}.write_parameter_gradients(call, scratch.shares);
  }

  const GroupTiling tiling = op.tiling(cuda::tile_size_for(call.device));
  const GroupTiling::Scratch shared = tiling.take_scratch(shape, call.workspace);
  const Rows sums{op.take_segment_sums(tiling, call.workspace),
                  op.wants_parameters() ? DType::kF32 : DType::kNone, 2 * shape.channels};
  cuda::run_tiles(call, shape, tiling, shared,
                  TilePass{op, {op.dy, op.x}, op.dx, sums, 1.0 / shape.group_size()});
  if (sums)
    write_parameter_gradients(call, op, sums, shape.empty() ? 0 : shape.batch * tiling.parts);
}

}  // namespace stepfuse
