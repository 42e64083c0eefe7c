#include <algorithm>

#include "api/entry.h"
#include "cuda/scratch.h"
#include "ops/attention/multi_token_attention/op.h"
#include "ops/attention/multi_token_attention/tiling.h"

namespace stepfuse {
namespace {

// Keeps every coordinate within 32 bits.
constexpr int64_t kMaxStep = int64_t{1} << 24;

template <class Args>
Args with_unit_steps() {
  Args args{};
  args.groups = 1;
  args.stride_height = args.stride_width = 1;
  args.dilation_height = args.dilation_width = 1;
  return args;
}

int step(const char* name, int64_t value, int64_t least) {
  return static_cast<int>(integer(name, value, least, kMaxStep));
}

int64_t output_size(const Axis& axis, int64_t length) {
  const int64_t room = length + 2 * axis.padding - int64_t{axis.dilation} * (axis.taps - 1);
  return room > 0 ? ceil_div(room, axis.stride) : 0;
}

Rows dense_rows(const Tensor& tensor) {
  tensor.dense();
  return tensor.rows();
}

// Fills all of the convolution but its output's rows, and returns the weight.
template <class Args>
Tensor parse_convolution(const Args& args, Arguments& check, const Tensor& input, Convolution& op) {
  const int64_t length = input.ranked(4, 4).width();
  const int64_t channels = input.size(1);
  op.batch = input.size(0);
  op.input.rows = dense_rows(input.shaped({op.batch, channels, length, length}));

  const Tensor weight =
      check.input("weight", args.weight).required().parameter_of(input).ranked(4, 4);
  if (weight.count() == 0)
    invalid(Fault::kShape, "weight", " has shape ", weight.shape(), ", expected no size of 0");
  check_below_2_31(weight, weight.count(), "elements");
  const int64_t groups = integer("groups", args.groups, 1);
  if (channels % groups != 0 || weight.size(0) % groups != 0) {
    invalid(Fault::kValue, "groups", " is ", groups, ", expected it to divide the ", channels,
            " channels of ", input.name(), " and the ", weight.size(0),
            " output channels of weight");
  }
  op.weight =
      weight.shaped({weight.size(0), channels / groups, weight.size(2), weight.size(3)}).dense();
  op.groups = static_cast<int>(groups);
  op.vertical = {static_cast<int>(weight.size(2)), step("stride_height", args.stride_height, 1),
                 step("padding_height", args.padding_height, 0),
                 step("dilation_height", args.dilation_height, 1)};
  op.horizontal = {static_cast<int>(weight.size(3)), step("stride_width", args.stride_width, 1),
                   step("padding_width", args.padding_width, 0),
                   step("dilation_width", args.dilation_width, 1)};

  const int64_t height = output_size(op.vertical, length);
  const int64_t width = output_size(op.horizontal, length);
  if (height != width || width == 0) {
    invalid(Fault::kShape, "weight", " has shape ", weight.shape(), ", which gives an output of ",
            height, " by ", width, " from a length of ", length,
            ", expected a square of at least 1 (stride_height ", args.stride_height,
            ", stride_width ", args.stride_width, ", padding_height ", args.padding_height,
            ", padding_width ", args.padding_width, ", dilation_height ", args.dilation_height,
            ", dilation_width ", args.dilation_width, ")");
  }
  op.input.channels = static_cast<int>(weight.size(1));
  op.input.size = static_cast<int>(length);
  op.output.channels = static_cast<int>(weight.size(0) / groups);
  op.output.size = static_cast<int>(width);
  return weight;
}

Rows parse_output(const Tensor& tensor, const Tensor& input, const Convolution& op) {
  const int64_t size = op.output.size;
  return dense_rows(
      tensor.required().of({input.dtype()}).shaped({op.batch, op.bias_count(), size, size}));
}

void take_packed_filter(Workspace& workspace, Backend backend, const Convolution& op) {
  if (backend == Backend::kCuda && op.batch > 0) {
    workspace.take<float>(Tiling(op).packed_floats(op));
  }
}

}  // namespace

stepfuse_multi_token_attention_forward_args AttentionForward::defaults() {
  return with_unit_steps<stepfuse_multi_token_attention_forward_args>();
}

AttentionForward AttentionForward::parse(const stepfuse_multi_token_attention_forward_args& args,
                                         Arguments& check) {
  const Tensor scores = check.input("scores", args.scores).required().floating();
  AttentionForward op;
  ConvolutionForward& convolution = op.convolution;
  const Tensor weight = parse_convolution(args, check, scores, convolution);
  op.scores = convolution.input.rows;
  op.sparse = flag("sparse", args.sparse);
  convolution.bias =
      check.input("bias", args.bias).parameter_of(scores).shaped({weight.size(0)}).dense();
  convolution.output.rows = parse_output(check.output("y", args.y), scores, convolution);
  convolution.input.rows =
      dense_rows(check.output("probabilities", args.probabilities, {scores}).like(scores));
  return op;
}

Rows AttentionForward::take_probabilities(Workspace& workspace) const {
  const Planes& input = convolution.input;
  if (input.rows) return input.rows;
  const int64_t count = convolution.row_count(input) * input.size;
  return {workspace.take<char>(count * size_of(scores.dtype)), scores.dtype, input.size};
}

WorkspaceSize AttentionForward::workspace(Backend backend) const {
  Workspace counter;
  take_probabilities(counter);
  if (Tiling::serves(convolution)) take_packed_filter(counter, backend, convolution);
  return WorkspaceSize::exactly(counter.used());
}

stepfuse_multi_token_attention_backward_args AttentionBackward::defaults() {
  return with_unit_steps<stepfuse_multi_token_attention_backward_args>();
}

AttentionBackward AttentionBackward::parse(const stepfuse_multi_token_attention_backward_args& args,
                                           Arguments& check) {
  const Tensor probabilities =
      check.input("probabilities", args.probabilities).required().floating();
  AttentionBackward op;
  FilterGradients& filter = op.filter;
  const Tensor weight = parse_convolution(args, check, probabilities, filter);
  filter.output.rows = parse_output(check.input("dy", args.dy), probabilities, filter);
  op.sparse = flag("sparse", args.sparse);
  op.dscores = dense_rows(check.output("dscores", args.dscores).like(probabilities));
  filter.dweight = parameter_gradient(check.output("dweight", args.dweight), weight, probabilities,
                                      args.accumulate);
  const Tensor dbias = check.output("dbias", args.dbias).parameter_of(probabilities);
  filter.dbias = {dbias.shaped({weight.size(0)}).dense(), filter.dweight.accumulate};
  return op;
}

// The filter's gradients and the input's use the same scratch in turn.
WorkspaceSize AttentionBackward::workspace(Backend backend) const {
  if (backend != Backend::kCuda) return {};
  const WorkspaceSize sums =
      cuda::column_sum_workspace(filter.batch * filter.output.size, filter.sum_count());
  Workspace counter;
  if (dscores && Tiling::serves(filter)) take_packed_filter(counter, backend, reversed(filter));
  return {std::max(sums.least, counter.used()), std::max(sums.preferred, counter.used())};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_multi_token_attention_forward, AttentionForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_multi_token_attention_backward, AttentionBackward)
