#include <cmath>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/norm/group_norm/op.h"

namespace stepfuse {
namespace {

// One group of one sample, held channel by channel whatever the tensor's layout.
class Group {
 public:
  Group(const GroupShape& shape, int64_t index)
      : shape_(shape),
        sample_(index / shape.groups),
        first_channel_(index % shape.groups * shape.group_channels) {}

  cpu::Floats load(const Rows& tensor) const {
    cpu::Floats values(shape_.group_size());
    for (int64_t c = 0; c < shape_.group_channels; ++c) {
      cpu::load(shape_.channel(tensor, sample_, first_channel_ + c),
                std::span(values).subspan(c * shape_.positions, shape_.positions));
    }
    return values;
  }

  // Calls body(i, channel) for each element.
  template <class Body>
  void each(const Body& body) const {
    for (int64_t c = 0; c < shape_.group_channels; ++c) {
      for (int64_t p = 0; p < shape_.positions; ++p)
        body(c * shape_.positions + p, first_channel_ + c);
    }
  }

  // Stores value(i, channel) for each element.
  template <class Value>
  void store(const Rows& tensor, const Value& value) const {
    for (int64_t c = 0; c < shape_.group_channels; ++c) {
      cpu::store(shape_.channel(tensor, sample_, first_channel_ + c), shape_.positions,
                 [&](int64_t p) { return value(c * shape_.positions + p, first_channel_ + c); });
    }
  }

 private:
  const GroupShape& shape_;
  int64_t sample_;
  int64_t first_channel_;
};

}  // namespace

void run(CpuCall /*call*/, const GroupNormForward& op) {
  const GroupShape& shape = op.shape;
  const auto size = static_cast<double>(shape.group_size());
  const auto weight = cpu::load(op.weight, shape.channels, 1);
  const auto bias = cpu::load(op.bias, shape.channels, 0);
  cpu::for_each_row(shape.batch * shape.groups, shape.group_size(), [&](int64_t index) {
    const Group group(shape, index);
    const auto x = group.load(op.x);
    double sum = 0;
    for (const float value : x) sum += value;
    const double mean = sum / size;
    double squares = 0;
    for (const float value : x) squares += (value - mean) * (value - mean);
    const double rstd = 1 / std::sqrt(squares / size + op.eps);
    op.mean.set(index, static_cast<float>(mean));
    op.rstd.set(index, static_cast<float>(rstd));
    group.store(op.y,
                [&](int64_t i, int64_t c) { return (x[i] - mean) * rstd * weight[c] + bias[c]; });
  });
}

void run(CpuCall /*call*/, const GroupNormBackward& op) {
  if (!op.dx && !op.wants_parameters()) return;
  const GroupShape& shape = op.shape;
  const auto size = static_cast<double>(shape.group_size());
  const auto weight = cpu::load(op.weight, shape.channels, 1);
  const auto backward_group = [&](int64_t index, std::span<double> sums) {
    const Group group(shape, index);
    const float mean = op.mean.get(index);
    const float rstd = op.rstd.get(index);
    const auto dy = group.load(op.dy);
    auto h = group.load(op.x);
    for (float& value : h) value = (value - mean) * rstd;
    double sum_m = 0;
    double sum_mh = 0;
    group.each([&](int64_t i, int64_t c) {
      sum_m += dy[i] * weight[c];
      sum_mh += dy[i] * weight[c] * h[i];
      sums[c] += dy[i] * h[i];
      sums[shape.channels + c] += dy[i];
    });
    group.store(op.dx, [&](int64_t i, int64_t c) {
      return rstd * (dy[i] * weight[c] - sum_m / size - h[i] * (sum_mh / size));
    });
  };
  const auto sums =
      cpu::sum_over_rows(shape.batch * shape.groups, 2 * shape.channels, backward_group);
  cpu::store(op.dweight, std::span(sums).first(shape.channels));
  cpu::store(op.dbias, std::span(sums).last(shape.channels));
}

}  // namespace stepfuse
