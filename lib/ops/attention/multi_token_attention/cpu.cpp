#include <algorithm>
#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/attention/multi_token_attention/convolution.h"

namespace stepfuse {
namespace {

// A row as far as the diagonal, or nothing if the plane has no such row.
cpu::Floats visible_row(const Planes& planes, int64_t slab, int channel, int row) {
  if (!planes.holds(row, 0)) return {};
  return cpu::load(planes.plane(slab, channel)[row], row + 1);
}

// Calls body(output column, input column) wherever this tap joins two rows of these lengths.
template <class Body>
void for_each_pair(const Axis& axis, int tap, int64_t outputs, int64_t inputs, const Body& body) {
  const int64_t offset = axis.input(0, tap);
  const int64_t first = std::max<int64_t>(ceil_div(-offset, axis.stride), 0);
  const int64_t end = std::min(ceil_div(inputs - offset, axis.stride), outputs);
  for (int64_t column = first; column < end; ++column) body(column, column * axis.stride + offset);
}

// Stores each row of `planes`: the sums that fill(place, group, sums) leaves, then zeros.
template <class Fill>
void make_rows(const Convolution& op, const Planes& planes, const Fill& fill) {
  cpu::for_each_row(op.row_count(planes), planes.size * op.taps(), [&](int64_t index) {
    const Planes::Place place = planes.place(index);
    std::vector<double> sums(place.row + 1);
    fill(place, static_cast<int>(place.slab % op.groups), sums);
    sums.resize(planes.size);
    cpu::store(planes.rows[index], planes.size, [&](int64_t i) { return sums[i]; });
  });
}

}  // namespace

void run(CpuCall /*call*/, const ConvolutionForward& op) {
  make_rows(op, op.output, [&](Planes::Place at, int group, std::vector<double>& y) {
    std::fill(y.begin(), y.end(), op.bias.get_or(op.bias_index(group, at.channel), 0));
    for (int in = 0; in < op.input.channels; ++in) {
      for (int a = 0; a < op.vertical.taps; ++a) {
        const auto x = visible_row(op.input, at.slab, in, op.vertical.input(at.row, a));
        for (int b = 0; b < op.horizontal.taps; ++b) {
          const double weight = op.weight.get(op.weight_index(group, at.channel, in, a, b));
          for_each_pair(op.horizontal, b, std::ssize(y), std::ssize(x),
                        [&](int64_t j, int64_t i) { y[j] += weight * x[i]; });
        }
      }
    }
  });
}

void run(CpuCall /*call*/, const InputGradient& op) {
  make_rows(op, op.input, [&](Planes::Place at, int group, std::vector<double>& dx) {
    for (int out = 0; out < op.output.channels; ++out) {
      for (int a = 0; a < op.vertical.taps; ++a) {
        const auto dy = visible_row(op.output, at.slab, out, op.vertical.output(at.row, a));
        for (int b = 0; b < op.horizontal.taps; ++b) {
          const double weight = op.weight.get(op.weight_index(group, out, at.channel, a, b));
          for_each_pair(op.horizontal, b, std::ssize(dy), std::ssize(dx),
                        [&](int64_t j, int64_t i) { dx[i] += weight * dy[j]; });
        }
      }
    }
  });
}

void run(CpuCall /*call*/, const FilterGradients& op) {
  const auto add_row = [&](int64_t index, std::span<double> sums) {
    const Planes::Place at = op.output.place(index);
    const auto group = static_cast<int>(at.slab % op.groups);
    const auto dy = visible_row(op.output, at.slab, at.channel, at.row);
    if (op.dbias) {
      for (const float value : dy)
        sums[op.first_bias() + op.bias_index(group, at.channel)] += value;
    }
    if (!op.dweight) return;
    for (int in = 0; in < op.input.channels; ++in) {
      for (int a = 0; a < op.vertical.taps; ++a) {
        const auto x = visible_row(op.input, at.slab, in, op.vertical.input(at.row, a));
        for (int b = 0; b < op.horizontal.taps; ++b) {
          double& sum = sums[op.weight_index(group, at.channel, in, a, b)];
          for_each_pair(op.horizontal, b, std::ssize(dy), std::ssize(x),
                        [&](int64_t j, int64_t i) { sum += double{dy[j]} * x[i]; });
        }
      }
    }
  };
  const std::vector<double> sums =
      cpu::sum_over_rows(op.row_count(op.output), op.sum_count(), add_row);
  cpu::store(op.dweight, std::span(sums).first(op.first_bias()));
  cpu::store(op.dbias, std::span(sums).subspan(op.first_bias()));
}

}  // namespace stepfuse
