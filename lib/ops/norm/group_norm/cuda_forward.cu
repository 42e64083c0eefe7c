#include "cuda/sum.cuh"
#include "ops/norm/group_norm/on_chip.cuh"
#include "ops/norm/group_norm/tiles.cuh"

namespace stepfuse {
namespace {

using Moments = std::array<double, 2>;    // sums of d and d^2, d being x less its group's first
using Statistics = std::array<float, 2>;  // mean and rstd

// A thread sums its values in fp32 as distances from the mean of its first few, so that a large
// mean does not drown the variance. Threads' sums are joined in double, which has the digits to
// spare.
struct ThreadMoments {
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

  // The pivot is the group's first value.
  __device__ Moments sums(float pivot) const {
    const double offset = static_cast<double>(origin) - pivot;
    const double shifted = offset * count;
    return {shifted + sum, (shifted + 2.0 * sum) * offset + squares};
  }
};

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

  template <class Row>
  __device__ void operator()(Row& row) const {
    row.prefetch();
    const auto pivot = *cuda::element_at<typename Row::Element>(x_rows, row.index(), 0);
    const cuda::RowAffine<Row> affine(row, channels, op.weight, op.bias);
    ThreadMoments moments;
    row.for_each([&](const auto& slot) {
      const auto x = slot.input(0);
      if (moments.count == 0) {
        moments.origin =
            slot.sum(x) * fast_reciprocal(slot.sum(slot.map([](int) { return 1.0F; })));
      }
      slot.each([&](int i) { moments.add(x[i]); });
    });
    const Statistics group = statistics(widen(pivot), row.sum(moments.sums(widen(pivot))));
    if (row.leader()) save(row.index(), group);

    affine.template finish<true>(
        row, out, [&](float2 own) { return Channel::of(group, own.x, own.y); },
        [](const auto& slot) {
          return [x = slot.input(0)](const Channel& normalize, int i) { return normalize(x[i]); };
        });
  }
};

// A group's totals are the sums of d and d^2, d being x less the pivot. A segment is summed in fp32
// from an origin near its own mean, so that a large mean does not drown the variance. Segments are
// joined in double, which has the digits to spare.
struct TilePass : Normalizer {
  static constexpr int kInputs = 1;
  static constexpr bool kFindsOrigin = true;
  std::array<Rows, kInputs> inputs;
  Rows out;

  struct Channel {
    float origin;  // the pivot
    cuda::LateFloat weight;
    cuda::LateFloat bias;
  };

  __device__ Channel channel(int index, int /*group*/) const {
    return {0, {op.weight, index}, {op.bias, index}};
  }
  __device__ static void add(cuda::Floats<2>& sums, cuda::Floats<1> x, float origin) {
    const float distance = x[0] - origin;
    sums = {sums[0] + distance, sums[1] + distance * distance};
  }
  __device__ GroupTotals share(const Channel& own, const cuda::SegmentSums& found,
                               int count) const {
    const double offset = static_cast<double>(found.origin) - own.origin;
    const double sum = found.sums[0];
    return {offset * count + sum, (offset * count + 2 * sum) * offset + found.sums[1]};
  }
  __device__ void keep(unsigned, int, const Channel&, const cuda::Floats<2>&) const {}

  __device__ float4 coefficients(const Channel& own, const GroupTotals& totals) const {
    const auto [mean, rstd] = statistics(own.origin, totals);
    return {mean, rstd * own.weight.get_or(op.weight, 1), own.bias.get_or(op.bias, 0)};
  }
  __device__ void save(int group, const Channel& own, const GroupTotals& totals) const {
    Normalizer::save(group, statistics(own.origin, totals));
  }
  __device__ static float map(float4 by, cuda::Floats<1> x) { return (x[0] - by.x) * by.y + by.z; }
};

}  // namespace

void run(CudaCall call, const GroupNormForward& op) {
  const GroupShape& shape = op.shape;
  const Normalizer normalizer{op, 1 / static_cast<double>(shape.group_size())};
  const OnChip on_chip{normalizer, cuda::ColumnChannels(shape), cuda::group_rows(shape, op.x),
                       cuda::group_rows(shape, op.y)};
  if (cuda::run_on_chip(call, shape, on_chip)) return;

  if (shape.positions == 0) {
    return cuda::for_each_index(call, shape.batch * shape.groups, [=] __device__(int64_t group) {
      normalizer.save(group, {kNaN, kNaN});
    });
  }
  const GroupTiling tiling = op.tiling(cuda::tile_size_for(call.device));
  cuda::run_tiles(call, shape, tiling, tiling.take_scratch(shape, call.workspace),
                  TilePass{normalizer, {op.x}, op.y});
}

}  // namespace stepfuse
