#include "api/entry.h"
#include "ops/lora/steps.h"
#include "ops/quantize/int8_arguments.h"

namespace stepfuse {
namespace {

constexpr int64_t kMaxRank = 4096;
// Beyond it, a position in a padded matrix would not fit the kernels' 32 bits.
constexpr int64_t kMaxRows = Tensor::kMaxWidth;

LayerMatrix parse_float(const Tensor& matrix) {
  if (!matrix) return {};
  if (matrix.size(0) > kMaxRows) {
    unsupported(Fault::kShape, matrix.name(), " has ", matrix.size(0), " rows, expected at most ",
                kMaxRows);
  }
  return {matrix.size(0), matrix.width(), matrix.matrix()};
}

LayerMatrix parse_quantized(const Tensor& q, const Tensor& scale, int64_t rows, int64_t width) {
  const Int8Rows operand = parse_int8_rows(q, scale, rows, width);
  LayerMatrix matrix = parse_float(q);
  matrix.scale = operand.scale;
  return matrix;
}

// The outputs of the layers that have an adapter. The last layer ends at `outputs`.
template <class Args>
RankGroups adapted_layers(const Args& args, int64_t rank, int64_t outputs) {
  const int64_t last = std::max<int64_t>(outputs - 1, 0);
  std::array<int64_t, kMaxAdapters + 1> starts{0,
                                               integer("second_start", args.second_start, 0, last),
                                               integer("third_start", args.third_start, 0, last)};
  if (starts[2] != 0 && (starts[1] == 0 || starts[2] <= starts[1])) {
    invalid(Fault::kValue, "third_start", " is ", starts[2],
            ", expected it to follow second_start, which is ", starts[1]);
  }
  const int layers = starts[2] != 0 ? 3 : starts[1] != 0 ? 2 : 1;
  starts[layers] = outputs;
  const int64_t unadapted = integer("unadapted", args.unadapted, 0, (1 << layers) - 1);
  RankGroups groups{rank};
  for (int layer = 0; layer < layers; ++layer) {
    if ((unadapted >> layer & 1) == 0)
      groups.columns[groups.count++] = {starts[layer], starts[layer + 1]};
  }
  return groups;
}

int64_t adapted_outputs(const RankGroups& groups) {
  int64_t count = 0;
  for (const Interval& span : groups.columns) count += span.size();
  return count;
}

struct AdapterTensors {
  Tensor a;
  Tensor b;

  template <class Args>
  AdapterTensors(const Args& args, Arguments& check)
      : a(float_matrix(check.input("a", args.a))), b(float_matrix(check.input("b", args.b))) {
    if (b.width() > kMaxRank)
      unsupported(Fault::kShape, "b", " has a rank of ", b.width(), ", expected at most ",
                  kMaxRank);
  }

  template <class Product, class Args>
  LoraPass<Product> pass(const Args& args, int64_t inputs, int64_t outputs,
                         DType thin_dtype) const {
    const RankGroups groups = adapted_layers(args, b.width(), outputs);
    a.shaped({groups.all_ranks(), inputs});
    b.shaped({adapted_outputs(groups), groups.ranks});
    return {
        {inputs, groups, a.rows(), b.rows()}, real("scaling", args.scaling), {}, thin_dtype, {}};
  }
};

template <class Product>
void parse_projected(LoraPass<Product>& op, const Tensor& projected, int64_t rows) {
  op.projected = projected.of({op.thin_dtype}).shaped({rows, op.adapters.ranks()}).matrix();
}

template <class Product, class Args>
void parse_projections(LoraForward<Product>& op, const Args& args, Arguments& check) {
  const Tensor projection = check.input("projection", args.projection);
  op.given_projection = projection.floating().shaped({op.x.rows, op.adapters.ranks()}).matrix();
  parse_projected(op, check.output("projected", args.projected).required(), op.x.rows);
}

// Returns da.
template <class Product, class Args>
Tensor parse_gradients(LoraBackward<Product>& op, const Args& args, Arguments& check,
                       const AdapterTensors& adapters) {
  const Tensor projected = check.input("projected", args.projected);
  parse_projected(op, projected, op.dy.rows);
  const Tensor da = check.output("da", args.da).like(adapters.a);
  op.gradients = op.adapters;
  op.gradients.a = da.matrix();
  op.gradients.b = check.output("db", args.db).needs(projected).like(adapters.b).matrix();
  const Tensor dprojected = check.output("dprojected", args.dprojected).of({op.thin_dtype});
  op.dprojected = dprojected.shaped({op.dy.rows, op.adapters.ranks()}).matrix();
  op.accumulate = flag("accumulate", args.accumulate);
  return da;
}

void parse_result(UpdatedGemm& gemm, const Tensor& out, const Tensor& addend) {
  gemm.out = {out.of({gemm.a.rows.dtype}).shaped({gemm.m, gemm.n}).matrix()};
  gemm.addend = {addend.needs(out).like(out).matrix()};
}

}  // namespace

LoraLinearForward LoraLinearForward::parse(const stepfuse_lora_linear_forward_args& args,
                                           Arguments& check) {
  const Tensor x = float_matrix(check.input("x", args.x));
  const Tensor weight = float_matrix(check.input("weight", args.weight)).of({x.dtype()});
  const int64_t outputs = weight.size(0);
  weight.shaped({outputs, x.width()});
  LoraForward<UpdatedGemm> op{
      AdapterTensors(args, check).pass<UpdatedGemm>(args, x.width(), outputs, x.dtype()),
      parse_float(x), check.input("bias", args.bias).of({x.dtype()}).shaped({outputs}).values()};
  op.product = {{.m = op.x.rows,
                 .n = outputs,
                 .k = x.width(),
                 .a = {op.x.values},
                 .b = {weight.matrix(), /*transposed=*/true}}};
  const Tensor addend = check.input("addend", args.addend);
  parse_result(op.product, check.output("y", args.y, {addend}).required(), addend);
  parse_projections(op, args, check);
  return {op};
}

LoraLinearBackward LoraLinearBackward::parse(const stepfuse_lora_linear_backward_args& args,
                                             Arguments& check) {
  const Tensor dy = float_matrix(check.input("dy", args.dy));
  const Tensor weight = float_matrix(check.input("weight", args.weight)).of({dy.dtype()});
  const int64_t inputs = weight.width();
  weight.shaped({dy.width(), inputs});
  const Tensor x = check.input("x", args.x).of({dy.dtype()}).shaped({dy.size(0), inputs});
  const AdapterTensors adapters(args, check);
  LoraBackward<UpdatedGemm> op{adapters.pass<UpdatedGemm>(args, inputs, dy.width(), dy.dtype()),
                               parse_float(dy),
                               parse_float(x),
                               {}};
  op.product = {
      {.m = op.dy.rows, .n = inputs, .k = dy.width(), .a = {op.dy.values}, .b = {weight.matrix()}}};
  const Tensor dsum = check.input("dsum", args.dsum);
  const Tensor dx = check.output("dx", args.dx, {dsum});
  parse_result(op.product, dx, dsum);
  op.wants_dx = static_cast<bool>(dx);
  parse_gradients(op, args, check, adapters).needs(x);
  return {op};
}

Int8LoraLinearForward Int8LoraLinearForward::parse(
    const stepfuse_int8_lora_linear_forward_args& args, Arguments& check) {
  const Tensor q = int8_matrix(check.input("q", args.q));
  const Tensor weight = int8_matrix(check.input("weight_q", args.weight_q));
  const AdapterTensors adapters(args, check);
  const int64_t inputs = adapters.a.width();
  Int8Gemm gemm{.m = q.size(0), .n = weight.size(0), .k = round_up(inputs, kRotatedRun)};
  LoraForward<Int8Gemm> op{adapters.pass<Int8Gemm>(args, inputs, gemm.n, DType::kBF16),
                           parse_quantized(q, check.input("scale", args.scale), gemm.m, gemm.k),
                           {}};
  gemm.a = {op.x.values, op.x.scale};
  gemm.b = parse_int8_rows(weight, check.input("weight_scale", args.weight_scale), gemm.n, gemm.k);
  const Tensor bias = check.input("bias", args.bias);
  const Tensor addend = check.input("addend", args.addend);
  parse_result(gemm, check.output("y", args.y, {addend}).required(), addend, bias);
  op.product = gemm;
  parse_projections(op, args, check);
  return {op};
}

Int8LoraLinearBackward Int8LoraLinearBackward::parse(
    const stepfuse_int8_lora_linear_backward_args& args, Arguments& check) {
  const Tensor q = int8_matrix(check.input("q", args.q));
  const AdapterTensors adapters(args, check);
  const int64_t inputs = adapters.a.width();
  // Only b can tell how much of the last layer is padding.
  const RankGroups padded = adapted_layers(args, 0, q.width());
  const bool ends_adapted = padded.count > 0 && padded.columns[padded.count - 1].end == q.width();
  const int64_t padding = std::clamp<int64_t>(adapted_outputs(padded) - adapters.b.size(0), 0,
                                              ends_adapted ? kRotatedRun - 1 : 0);
  const int64_t outputs = q.width() - padding;
  Int8Gemm gemm{.m = q.size(0), .n = inputs, .k = round_up(outputs, kRotatedRun)};
  LoraBackward<Int8Gemm> op{adapters.pass<Int8Gemm>(args, inputs, outputs, DType::kBF16),
                            parse_quantized(q, check.input("scale", args.scale), gemm.m, gemm.k),
                            {},
                            {}};
  const Tensor x_q = check.input("x_q", args.x_q);
  const Tensor x_scale = check.input("x_scale", args.x_scale);
  if (x_q) op.x = parse_quantized(x_q, x_scale, gemm.m, round_up(inputs, kRotatedRun));
  const Tensor weight = check.input("weight_transposed", args.weight_transposed);
  const Tensor weight_scale = check.input("weight_scale", args.weight_scale);
  gemm.a = {op.dy.values, op.dy.scale};
  if (weight) gemm.b = parse_int8_rows(weight, weight_scale, gemm.n, gemm.k);
  const Tensor dsum = check.input("dsum", args.dsum);
  const Tensor dx = check.output("dx", args.dx, {dsum}).needs(weight);
  parse_result(gemm, dx, dsum);
  op.product = gemm;
  op.wants_dx = static_cast<bool>(dx);
  parse_gradients(op, args, check, adapters).needs(x_q);
  return {op};
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_lora_linear_forward, LoraLinearForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_lora_linear_backward, LoraLinearBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_lora_linear_forward, Int8LoraLinearForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_int8_lora_linear_backward, Int8LoraLinearBackward)
