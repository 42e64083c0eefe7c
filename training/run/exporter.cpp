#include "run/exporter.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/hash.h"
#include "device/basic.h"
#include "planner/recording_arena.h"

namespace trainer {
namespace {

constexpr const char* kPassName = "converting the export";

// Gives one of the two nearest fp16 values, with odds that make `value` the mean.
uint16_t stochastic_fp16(float value, uint32_t random) {
  constexpr uint32_t kLargest = 0x7bff;
  constexpr uint32_t kInfinity = 0x7c00;
  constexpr uint32_t kNan = 0x7e00;
  constexpr uint32_t kDroppedBits = 13;
  constexpr uint32_t kBiasDifference = (127U - 15U) << 23U;
  const float magnitude = std::abs(value);
  uint32_t bits = std::isnan(value) ? kNan : kInfinity;
  if (magnitude < 0x1p-14F) {  // Subnormal, and so a multiple of 2^-24.
    bits = static_cast<uint32_t>(double{magnitude} * 0x1p24 + random * 0x1p-32);
  } else if (magnitude < 65520.0F) {  // From there on, rounding to nearest overflows too.
    const uint32_t rebiased = std::bit_cast<uint32_t>(magnitude) - kBiasDifference;
    bits = std::min((rebiased + (random >> (32U - kDroppedBits))) >> kDroppedBits, kLargest);
  }
  return static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000U : 0U));
}

// The library rounds stochastically only to bf16.
void round_to_fp16_on_host(Executor& executor, const Tensor& weights, const Tensor& out,
                           uint64_t seed, int64_t first) {
  executor.enqueue("rounding to fp16", 0, [&](const stepfuse_launch& /*launch*/) {
    Stream& stream = executor.stream();
    std::vector<float> values(weights.bytes() / sizeof(float));
    stream.copy(values.data(), weights.data, weights.bytes());
    stream.synchronize();
    std::vector<uint16_t> rounded(values.size());
    for (size_t index = 0; index < values.size(); ++index) {
      const uint64_t random = keyed_hash(seed, static_cast<uint64_t>(first) + index);
      rounded[index] = stochastic_fp16(values[index], static_cast<uint32_t>(random));
    }
    stream.copy(out.data, rounded.data(), out.bytes());
    stream.synchronize();
  });
}

}  // namespace

void round_for_export(Executor& executor, const Tensor& weights, const Tensor& out, uint64_t seed,
                      int64_t first) {
  if (weights.dtype != kF32 || out.dtype == kF32) return copy(executor, weights, out);
  // A short run moves most weights by under half an ulp, which rounding to nearest would undo.
  const uint64_t own_seed = seed_for(Randomness::kExportRounding, seed);
  if (out.dtype == kF16) return round_to_fp16_on_host(executor, weights, out, own_seed, first);
  auto args = default_args<stepfuse_scale_add_args>();
  args.x = weights;
  args.out = out;
  args.stochastic_rounding = 1;
  args.seed = own_seed;
  args.first_index = first;
  executor.run(args);
}

Exporter::Exporter(stepfuse_backend backend, DType dtype, uint64_t seed, MemoryPlan& plan)
    : dtype_(dtype),
      seed_(seed),
      piece_elements_(static_cast<int64_t>(std::min(plan.pass_bytes, kTransferChunkBytes) /
                                           byte_count(dtype, {1}))) {
  RecordingArena arena;
  Executor dry(backend, arena);
  convert(dry, Tensor(nullptr, kF32, {0}), 0, {});
  plan.passes[kPassName] = arena.plan().passes.at(kPassName);
  plan.pass_bytes = std::max(plan.pass_bytes, arena.plan().pass_bytes);
}

Export Exporter::trained_export(const ModelExtras& files, Executor& executor,
                                const ModelLayout& layout, const std::vector<StateShard>& state,
                                int64_t step) const {
  const auto own_pieces = [this, &executor, &layout, state, step](const Export::Sink& sink) {
    int64_t unit_start = 0;
    for (const StateShard& shard : state) {
      const Unit& unit = layout.units()[shard.unit];
      if (!unit.trained) continue;
      const int64_t first = unit_start + shard.first;
      // With no update to keep, the export is the model that a run in this dtype starts from.
      const bool as_loaded = step == 0 && shard.weights.dtype == dtype_;
      const Tensor& weights = shard.master.given() && !as_loaded ? shard.master : shard.weights;
      if (weights.dtype == dtype_) {
        sink(first, weights);
      } else {
        convert(executor, weights, first, sink);
      }
      unit_start += unit.size;
    }
  };
  return {files, trained_tensors(layout, dtype_), own_pieces};
}

void Exporter::convert(Executor& executor, const Tensor& weights, int64_t first,
                       const Export::Sink& sink) const {
  executor.arena().run_pass(kPassName, [&] {
    const Buffer buffer = executor.arena().allocate(dtype_, {piece_elements_});
    for (int64_t done = 0; done < weights.shape[0]; done += piece_elements_) {
      const int64_t count = std::min(piece_elements_, weights.shape[0] - done);
      const Tensor piece = buffer.slice(0, 0, count);
      round_for_export(executor, weights.slice(0, done, count), piece, seed_, first + done);
      sink(first + done, piece);
    }
  });
}

}  // namespace trainer
