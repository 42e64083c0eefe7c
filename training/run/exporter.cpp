#include "run/exporter.h"

#include <algorithm>

#include "common/hash.h"
#include "device/basic.h"
#include "planner/recording_arena.h"

namespace trainer {
namespace {

constexpr const char* kPassName = "converting the export";

}  // namespace

void round_for_export(Executor& executor, const Tensor& weights, const Tensor& out, uint64_t seed,
                      int64_t first) {
  if (out.dtype != kBF16) return copy(executor, weights, out);
  // A short run moves most weights by under half a bf16 ulp, which rounding to nearest would undo.
  auto args = default_args<stepfuse_scale_add_args>();
  args.x = weights;
  args.out = out;
  args.stochastic_rounding = 1;
  args.seed = seed_for(Randomness::kExportRounding, seed);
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
                                const ModelLayout& layout,
                                const std::vector<StateShard>& state) const {
  const auto own_pieces = [this, &executor, &layout, state](const Export::Sink& sink) {
    int64_t unit_start = 0;
    for (const StateShard& shard : state) {
      const Unit& unit = layout.units()[shard.unit];
      if (!unit.trained) continue;
      const int64_t first = unit_start + shard.first;
      if (shard.weights.dtype == dtype_) {
        sink(first, shard.weights);
      } else {
        convert(executor, shard.master.given() ? shard.master : shard.weights, first, sink);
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
