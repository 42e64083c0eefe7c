#include "cuda/sum.cuh"
#include "ops/group_norm/channel_tiles.cuh"
#include "ops/group_norm/on_chip.cuh"

namespace stepfuse {
namespace {

using Moments = std::array<double, 2>;    // sums of x and x^2
using Statistics = std::array<float, 2>;  // mean and rstd

// A thread sums its values in fp32 as distances from an origin among them, so that a large mean
// does not drown the variance. Threads' sums are joined in double, which has the digits to spare.
// An outlier as the origin costs as many ulps as there are values, so it serves at most 32, unless
// it is a mean of several.
struct ThreadMoments {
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
    const double shifted = static_cast<double>(origin) * count;
    return {settled[0] + shifted + sum, settled[1] + (shifted + 2.0 * sum) * origin + squares};
  }

  __device__ void settle() { *this = {sums()}; }
};

struct Normalizer {
  GroupNormForward op;
  double inverse_size;

  __device__ Statistics statistics(const Moments& moments) const {
    const double mean = moments[0] * inverse_size;
    const auto variance = static_cast<float>(moments[1] * inverse_size - mean * mean);
    return {static_cast<float>(mean), rsqrtf((variance < 0 ? 0 : variance) + op.eps)};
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
  static constexpr bool kAlignedOnly = false;
  cuda::ColumnChannels channels;
  Rows out;

  auto inputs() const { return std::array{cuda::group_rows(op.shape, op.x)}; }
  // The aligned path also needs each slot within one channel.
  bool aligned() const {
    return cuda::all_aligned(out, Rows{nullptr, out.dtype, op.shape.positions});
  }

  template <class Row>
  __device__ void operator()(Row& row) const {
    ThreadMoments moments;
    row.for_each([&](const auto& slot) {
      const auto x = slot.input(0);
      if (moments.count == 0) {
        moments.origin =
            slot.sum(x) * fast_reciprocal(slot.sum(slot.map([](int) { return 1.0F; })));
      }
      slot.each([&](int i) { moments.add(x[i]); });
    });
    const Statistics group = statistics(row.sum(moments.sums()));
    if (row.leader()) save(row.index(), group);

    const int first_channel = channels.first_of(row.index());
    row.finish([&](const auto& slot) {
      auto y = slot.input(0);
      Channel channel;
      slot.each([&](int i) {
        if (i == 0 || !Row::kIsAligned) {
          const int index = first_channel + channels.within(slot.column(i));
          channel = Channel::of(group, slot.parameter_at(op.weight, index, 1),
                                slot.parameter_at(op.bias, index, 0));
        }
        y[i] = channel(y[i]);
      });
      slot.store(out, y);
    });
  }
};

struct MeasurePass {
  Rows x;

  constexpr auto inputs() const { return std::array{x}; }
  __device__ ThreadMoments channel(int64_t /*sample*/, int /*index*/) const { return {}; }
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
  const OnChip on_chip{normalizer, cuda::ColumnChannels(shape), cuda::group_rows(shape, op.y)};
  if (cuda::run_on_chip(call, shape, on_chip)) return;

  const GroupNormForward::CudaScratch scratch = op.take_scratch(call.workspace);
  const cuda::ChannelTiles tiles(shape, {op.x, op.y});
  const int64_t group_parts = shape.group_channels * tiles.parts;
  cuda::run_tiles(call, tiles, MeasurePass{op.x}, scratch.moments);
  cuda::sum_each<Moments>(
      call, shape.batch * shape.groups, group_parts,
      [=] __device__(int64_t group, int64_t i) { return scratch.moments[group * group_parts + i]; },
      [=] __device__(int64_t group, const Moments& moments) {
        normalizer.save(group, scratch.statistics[group] = normalizer.statistics(moments));
      });
  cuda::run_tiles(call, tiles, NormalizePass{normalizer, scratch.statistics}, op.y);
}

}  // namespace stepfuse
