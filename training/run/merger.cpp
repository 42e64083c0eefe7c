#include "run/merger.h"

#include <algorithm>

#include "planner/recording_arena.h"
#include "run/exporter.h"

namespace trainer {
namespace {

Buffer upload_rows(Executor& executor, const StoredAdapter* adapter, const Parameter& factor,
                   const Range& rows) {
  const int64_t columns = factor.shape[1];
  Buffer buffer = executor.arena().allocate(kF32, {rows.size(), columns});
  if (adapter != nullptr) {
    executor.upload(&adapter->tensor(factor).bytes[byte_count(kF32, {rows.begin, columns})],
                    buffer);
  }
  return buffer;
}

}  // namespace

Merger::Merger(const StepSettings& settings, const InitialWeights& original, DType dtype)
    : backend_(settings.backend),
      dtype_(dtype),
      seed_(settings.seed),
      scaling_(settings.lora.value_or(LoraSpec()).scaling()),
      original_(original),
      layout_(ModelSpec(settings.model).layout()) {
  const ModelSpec spec = settings.spec();
  for (const BlockSpec& block : spec.blocks) {
    for (const LinearSpec* linear : linears_of(block)) {
      const AdapterSpec& adapters = linear->adapters;
      for (size_t layer = 0, target = 0; layer < linear->weight.size(); ++layer) {
        if ((adapters.unadapted & (int64_t{1} << layer)) != 0) continue;
        factors_[linear->weight[layer].name] = {adapters.a[target], adapters.b[target]};
        ++target;
      }
    }
  }
}

void Merger::plan(MemoryPlan& plan, size_t budget_bytes) {
  constexpr int64_t kLeastPieceElements = 1 << 10;
  const auto record = [&] {
    RecordingArena arena;
    Executor dry(backend_, arena);
    run(dry, /*adapter=*/nullptr, [](int64_t /*first*/, const Tensor& /*piece*/) {});
    return arena.plan();
  };
  MemoryPlan own = record();
  while (own.pass_bytes > plan.pass_bytes && piece_elements_ > kLeastPieceElements) {
    piece_elements_ /= 4;
    own = record();
  }
  plan.passes.merge(own.passes);
  plan.pass_bytes = std::max(plan.pass_bytes, own.pass_bytes);
  if (plan.total_bytes() <= budget_bytes) return;
  fail("--merge does not fit: it needs {} of memory, and has {}",
       byte_size_text(plan.total_bytes()), byte_size_text(budget_bytes));
}

Export Merger::merged_export(const ModelExtras& files, Executor& executor,
                             const StoredAdapter* adapter) const {
  const auto own_pieces = [this, &executor, adapter](const Export::Sink& sink) {
    if (adapter != nullptr) run(executor, adapter, sink);
  };
  return {files, trained_tensors(layout_, dtype_), own_pieces,
          adapter != nullptr ? adapter->identity() : ""};
}

void Merger::run(Executor& executor, const StoredAdapter* adapter, const Export::Sink& sink) const {
  for (const Unit& unit : layout_.units()) {
    for (const Parameter& parameter : unit.parameters) {
      executor.arena().run_pass("merging " + parameter.name,
                                [&] { run(executor, adapter, sink, unit, parameter); });
    }
  }
}

void Merger::run(Executor& executor, const StoredAdapter* adapter, const Export::Sink& sink,
                 const Unit& unit, const Parameter& parameter) const {
  const auto factors = factors_.find(parameter.name);
  Buffer a;
  if (factors != factors_.end())
    a = upload_rows(executor, adapter, factors->second.a, {0, factors->second.a.shape[0]});

  const int64_t all_rows = parameter.shape[0];
  const int64_t columns = element_count(parameter.shape) / all_rows;
  const int64_t piece_rows = std::max<int64_t>(piece_elements_ / columns, 1);
  for (int64_t row = 0; row < all_rows; row += piece_rows) {
    const Range rows{row, std::min(row + piece_rows, all_rows)};
    const int64_t first = parameter.offset + row * columns;
    const int64_t count = rows.size() * columns;
    const Buffer sum = executor.arena().allocate(kF32, {count});
    original_.write(executor, unit, {first, first + count}, sum);
    if (a.given()) {
      const Buffer b = upload_rows(executor, adapter, factors->second.b, rows);
      auto args = default_args<stepfuse_matmul_args>();
      args.a = b;
      args.b = a;
      args.alpha = scaling_;
      args.out = args.addend = sum.unflatten(0, {rows.size(), columns});
      executor.run_within(executor.workspace_bytes(args, /*share=*/0), args);
    }
    const Buffer rounded = executor.arena().allocate(dtype_, {count});
    round_for_export(executor, sum, rounded, seed_, unit.first_index + first);
    sink(unit.first_index + first, rounded);
  }
}

}  // namespace trainer
