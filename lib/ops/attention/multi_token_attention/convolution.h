// A grouped convolution between causal planes, and its gradients.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/views.h"

namespace stepfuse {

// Dense [batch, groups, channels, size, size]. Where column > row, a plane is read as 0.
struct Planes {
  Rows rows;
  int channels = 0;  // in each group
  int size = 0;

  // A slab is the planes of one group of one sample.
  STEPFUSE_HOST_DEVICE Rows plane(int64_t slab, int channel) const {
    return rows.from((slab * channels + channel) * size);
  }
  template <class T>
  STEPFUSE_HOST_DEVICE T* plane(int64_t slab, int channel) const {
    return rows.pointer<T>((slab * channels + channel) * size);
  }

  struct Place {
    int64_t slab;
    int channel;
    int row;
  };
  // Where the index-th of all rows is.
  STEPFUSE_HOST_DEVICE Place place(int64_t index) const {
    const int64_t plane = index / size;
    return {plane / channels, static_cast<int>(plane % channels), static_cast<int>(index % size)};
  }

  STEPFUSE_HOST_DEVICE bool holds(int row, int column) const {
    return 0 <= column && column <= row && row < size;
  }
};

// The geometry along rows, or along columns.
struct Axis {
  int taps = 1;
  int stride = 1;
  int padding = 0;
  int dilation = 1;

  // The input that a tap of an output reads, which may be in the padding.
  STEPFUSE_HOST_DEVICE int input(int output, int tap) const {
    return output * stride + tap * dilation - padding;
  }
  // The output whose tap reads an input. Negative or past the end if there is none.
  STEPFUSE_HOST_DEVICE int output(int input, int tap) const {
    const int distance = input + padding - tap * dilation;
    return distance % stride == 0 ? distance / stride : -1;
  }
};

struct Convolution {
  int64_t batch = 0;
  int groups = 1;
  Axis vertical;
  Axis horizontal;
  Planes input;
  Planes output;
  Values weight;

  constexpr int64_t row_count(const Planes& planes) const {
    return batch * groups * planes.channels * planes.size;
  }
  constexpr int64_t taps() const { return int64_t{vertical.taps} * horizontal.taps; }
  constexpr int64_t bias_count() const { return int64_t{groups} * output.channels; }
  constexpr int64_t weight_count() const { return bias_count() * input.channels * taps(); }

  // These take channels that are counted within their group.
  constexpr int64_t bias_index(int group, int out) const {
    return int64_t{group} * output.channels + out;
  }
  constexpr int64_t weight_index(int group, int out, int in, int tap_row, int tap_column) const {
    return (bias_index(group, out) * input.channels + in) * taps() +
           int64_t{tap_row} * horizontal.taps + tap_column;
  }
};

// Writes the output, with 0 where column > row.
struct ConvolutionForward : Convolution {
  Values bias;
};

// `output` is the output's gradient, and the input's is written to `input`. Where column > row it
// may be left as it was.
struct InputGradient : Convolution {};

// `output` is the output's gradient.
struct FilterGradients : Convolution {
  ParameterGradient dweight;
  ParameterGradient dbias;

  // Both are summed in one row: the weights that are asked for, then the biases.
  constexpr int64_t first_bias() const { return dweight ? weight_count() : 0; }
  constexpr int64_t sum_count() const { return first_bias() + (dbias ? bias_count() : 0); }
};

void run(CpuCall call, const ConvolutionForward& op);
void run(CpuCall call, const InputGradient& op);
void run(CpuCall call, const FilterGradients& op);
void run(CudaCall call, const ConvolutionForward& op);
void run(CudaCall call, const InputGradient& op);
void run(CudaCall call, const FilterGradients& op);

}  // namespace stepfuse
