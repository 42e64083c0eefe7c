#include "cuda/sum.cuh"
#include "ops/norm/group_norm/channel_tiles.cuh"
#include "ops/norm/group_norm/on_chip.cuh"

namespace stepfuse {
namespace {

using Moments = std::array<double, 2>;    // sums of d and d^2, d being x less its group's first
using Statistics = std::array<float, 2>;  // mean and rstd

// A thread sums its values in fp32 as distances from an origin among them, so that a large mean
// does not drown the variance. Threads' sums are joined in double, which has the digits to spare.
// An outlier as the origin costs as many ulps as there are values, so it serves at most 32, unless
// it is a mean of several.
struct ThreadMoments {
  float pivot = 0;  // the group's first value
  Moments settled{};
  float origin = 0;
  float sum = 0;
  float squares = 0;
  int count = 0;

  __device__ void add(float value) {
    const float distance = value - origin;
    sum += distance;
    squares += distance * distance;
    ++count;
  }

  __device__ Moments sums() const {
    const double offset = static_cast<double>(origin) - pivot;
    const double shifted = offset * count;
    return {settled[0] + shifted + sum, settled[1] + (shifted + 2.0 * sum) * offset + squares};
  }

  __device__ void settle() { *this = {pivot, sums()}; }
};

__device__ float pivot_of(const GroupNormForward& op, unsigned group) {
  const auto groups = static_cast<unsigned>(op.shape.groups);
  return op.shape.channel(op.x, group / groups, group % groups * op.shape.group_channels).get(0);
}

struct Normalizer {
  GroupNormForward op;
  double inverse_size;

  __device__ Statistics statistics(float pivot, const Moments& moments) const {
    const double mean = moments[0] * inverse_size;
    const auto variance = static_cast<float>(moments[1] * inverse_size - mean * mean);
    return {static_cast<float>(pivot + mean), rsqrtf((variance < 0 ? 0 : variance) + op.eps)};
  }

  __device__ void save(int64_t group, const Statistics& found) const {
    op.mean.set(group, found[0]);
    op.rstd.set(group, found[1]);
  }

  struct Channel {
    float mean;
    float scale;
    float bias;

    __device__ static Channel of(const Statistics& group, float weight, float bias) {
      return {group[0], group[1] * weight, bias};
    }
    __device__ float operator()(float x) const { return (x - mean) * scale + bias; }
  };
};

struct OnChip : Normalizer {
  static constexpr auto kPattern = cuda::RowPattern::kMultiPass;
  static constexpr int kSlots = 8;

  cuda::ColumnChannels channels;
  Rows x_rows;
  Rows out;

  auto inputs() const { return std::array{x_rows}; }
  bool aligned() const { return cuda::is_aligned(out); }
  bool takes(const cuda::RowGrid& /*grid*/) const { return true; }

  template <class Row>
  __device__ void operator()(Row& row) const {
    const cuda::RowAffine<Row> affine(row, channels, op.weight, op.bias);
    row.prefetch();
    ThreadMoments moments{widen(*cuda::element_at<typename Row::Element>(x_rows, row.index(), 0))};
    row.for_each([&](const auto& slot) {
      const auto x = slot.input(0);
      if (moments.count == 0) {
        moments.origin =
            slot.sum(x) * fast_reciprocal(slot.sum(slot.map([](int) { return 1.0F; })));
      }
      slot.each([&](int i) { moments.add(x[i]); });
    });
    const Statistics group = statistics(moments.pivot, row.sum(moments.sums()));
    if (row.leader()) save(row.index(), group);

    affine.finish(
        row, out, [&](float2 own) { return Channel::of(group, own.x, own.y); },
        [](const auto& slot) {
          return [x = slot.input(0)](const Channel& normalize, int i) { return normalize(x[i]); };
        });
  }
};

struct MeasurePass {
  GroupNormForward op;

  constexpr auto inputs() const { return std::array{op.x}; }
  __device__ ThreadMoments channel(int64_t sample, int index) const {
    return {pivot_of(op, op.shape.group_of(sample, index))};
  }
  __device__ void add(ThreadMoments& moments, cuda::Floats<1> value) const {
    if (moments.count == 0) moments.origin = value[0];
    moments.add(value[0]);
  }
};

struct NormalizePass : Normalizer {
  const Statistics* groups;

  constexpr auto inputs() const { return std::array{op.x}; }
  __device__ Channel channel(int64_t sample, int index) const {
    return Channel::of(groups[op.shape.group_of(sample, index)], op.weight.get_or(index, 1),
                       op.bias.get_or(index, 0));
  }
  __device__ float map(const Channel& normalize, cuda::Floats<1> x) const {
    return normalize(x[0]);
  }
};

}  // namespace

void run(CudaCall call, const GroupNormForward& op) {
  const GroupShape& shape = op.shape;
  const Normalizer normalizer{op, 1 / static_cast<double>(shape.group_size())};
  const OnChip on_chip{normalizer, cuda::ColumnChannels(shape, op.x.dtype),
                       cuda::group_rows(shape, op.x), cuda::group_rows(shape, op.y)};
  if (cuda::run_on_chip(call, shape, on_chip)) return;

  const GroupNormForward::CudaScratch scratch = op.take_scratch(call.workspace);
  const cuda::ChannelTiles tiles(shape, {op.x, op.y});
  const int64_t group_parts = shape.group_channels * tiles.parts;
  cuda::run_tiles(call, tiles, MeasurePass{op}, scratch.moments);
  cuda::sum_each<Moments>(
      call, shape.batch * shape.groups, group_parts,
      [=] __device__(int64_t group, int64_t i) { return scratch.moments[group * group_parts + i]; },
      [=] __device__(int64_t group, const Moments& moments) {
        const float pivot = group_parts > 0 ? pivot_of(normalizer.op, group) : 0;
        normalizer.save(group, scratch.statistics[group] = normalizer.statistics(pivot, moments));
      });
  cuda::run_tiles(call, tiles, NormalizePass{normalizer, scratch.statistics}, op.y);
}

}  // namespace stepfuse
