#include "model/lora_weights.h"

#include <cmath>

#include "common/hash.h"
#include "model/linear/int8_operand.h"

namespace trainer {

LoraWeights::LoraWeights(const InitialWeights& base, const ModelConfig& config,
                         const ModelSpec& spec, uint64_t seed)
    : base_(base),
      base_layout_(ModelSpec(config).layout()),
      seed_(seed_for(Randomness::kAdapters, seed)) {
  for (const BlockSpec& block : spec.blocks) {
    for (const LinearSpec* linear : linears_of(block)) {
      if (!linear->quantized.empty()) quantized_[linear->quantized.front().name] = *linear;
    }
  }
}

void LoraWeights::write(Executor& executor, const Unit& unit, const Range& range,
                        const Tensor& flat) const {
  for (const Parameter& parameter : unit.parameters) {
    const Range wanted = range.overlap(parameter.range());
    if (wanted.size() == 0) continue;
    const Range within{wanted.begin - parameter.offset, wanted.end - parameter.offset};
    const Tensor out = flat.slice(0, wanted.begin - range.begin, wanted.size());
    if (parameter.trained) {
      write_adapter(executor, parameter, within, out);
    } else if (quantized_.contains(parameter.name)) {
      write_quantized(executor, quantized_.at(parameter.name), within, out);
    } else {
      write_base(executor, {parameter}, within, out);
    }
  }
}

void LoraWeights::write_base(Executor& executor, const ParameterStack& stack, const Range& range,
                             const Tensor& flat) const {
  const Place place = base_layout_.place_of(stack);
  base_.write(executor, base_layout_.units()[place.unit],
              {place.offset + range.begin, place.offset + range.end}, flat);
}

// A few rows at a time, so that the device never holds the matrix unquantised.
void LoraWeights::write_quantized(Executor& executor, const LinearSpec& linear, const Range& range,
                                  const Tensor& flat) const {
  constexpr int64_t kChunkElements = int64_t{1} << 22;
  const QuantizedMatrix matrix{linear.outputs(), linear.inputs()};
  const int64_t chunk_rows = std::max<int64_t>(kChunkElements / matrix.columns, 1);
  const auto keep = [&](const Tensor& made, const Range& place) {
    const Range wanted = range.overlap(place);
    if (wanted.size() == 0) return;
    const Tensor bytes(made.data, kI8, {place.size()});
    executor.upload(bytes.slice(0, wanted.begin - place.begin, wanted.size()).data,
                    flat.slice(0, wanted.begin - range.begin, wanted.size()));
  };
  for (int64_t first = 0; first < matrix.rows; first += chunk_rows) {
    const Range rows{first, std::min(first + chunk_rows, matrix.rows)};
    const Range values = matrix.values_of(rows);
    const Range scales = matrix.scales_of(rows);
    if (range.overlap(values).size() + range.overlap(scales).size() == 0) continue;
    const Buffer original = executor.arena().allocate(kBF16, {rows.size() * matrix.columns});
    write_base(executor, linear.weight, {rows.begin * matrix.columns, rows.end * matrix.columns},
               original);
    const Operand made =
        Int8Quantizer(executor, Balance::kOff)
            .of(original.unflatten(0, {rows.size(), matrix.columns}), Layouts::kRowwise);
    keep(made.rowwise.values, values);
    keep(made.rowwise.scale, scales);
  }
}

// Keyed by name, so that an adapter starts alike whatever else is adapted or quantised.
void LoraWeights::write_adapter(Executor& executor, const Parameter& parameter, const Range& range,
                                const Tensor& flat) const {
  auto args = default_args<stepfuse_fill_args>();
  args.out = flat;
  if (parameter.initializer == Initializer::kUniform) {
    const double bound = 1 / std::sqrt(static_cast<double>(parameter.shape[1]));
    args.distribution = STEPFUSE_DISTRIBUTION_UNIFORM;
    args.shift = -bound;
    args.scale = 2 * bound;
    args.seed = seed_;
    for (const char letter : parameter.name) args.seed = keyed_hash(args.seed, letter);
    args.first_index = range.begin;
  }
  executor.run(args);
}

}  // namespace trainer
