// The order of a LoRA layer's work, for both back ends.
//
// A quantised matrix is scale * rotate(q), row by row. The adapters multiply q itself, so the
// scale and the rotation are applied to the thin side of each product.
#pragma once

#include "ops/lora/op.h"

namespace stepfuse {

// Each adapter's b, in ranks of its own and at its layer's outputs.
inline void add_b(Repacks& repacks, const Adapters& adapters, float scaling, const Thin& to,
                  bool rotates) {
  const int64_t rank = adapters.groups.ranks;
  for (int i = 0; i < adapters.groups.count; ++i) {
    repacks.add({.from = adapters.b_view(i),
                 .to = to.slice(i * rank, rank),
                 .factor = scaling,
                 .rotates = rotates});
  }
}

inline Repack scaled(Repack job, const Values& first, const Values& second = {}) {
  job.position_factors = {first, second};
  return job;
}

template <class Call, class Product>
void run(Call call, const LoraForward<Product>& op) {
  const auto [projection, update] = op.take_scratch(call.workspace);
  const int64_t ranks = op.adapters.ranks();
  const int64_t used_ranks = ranks + (op.bias ? 1 : 0);
  const Interval rows{0, op.product.m};
  const Interval outputs{0, op.product.n};
  const Thin u = Thin::by_position(update.u, update.depth, rows);
  const Thin v = Thin::by_position(update.v, update.depth, outputs);

  Repacks before;
  before.add(
      {.from = op.adapters.a_view(), .to = projection.factors_view(), .rotates = op.kIsQuantized});
  add_b(before, op.adapters, op.scaling, v, /*rotates=*/false);
  if (op.bias) before.add({.from = {op.bias, 0, 1, outputs}, .to = v.slice(ranks, 1)});
  before.pad(v, used_ranks);
  run(call, before);

  const int parts = multiply(call, projection);

  Repacks after;
  for (const Thin& to : {Thin::by_position(op.projected, ranks, rows), u.slice(0, ranks)}) {
    after.add(op.given_projection ? Repack{Thin::by_position(op.given_projection, ranks, rows), to}
                                  : scaled(projection.sums_into(to, parts), op.x.scale));
  }
  if (op.bias) after.add({.from = {.ranks = 1, .span = rows}, .to = u.slice(ranks, 1)});
  after.pad(u, used_ranks);
  run(call, after);

  Product product = op.product;
  product.update = update;
  run(call, product);
}

template <class Call, class Product>
void run(Call call, const LoraBackward<Product>& op) {
  auto [dprojected, db, da, update] = op.take_scratch(call.workspace);
  const Adapters& adapters = op.adapters;
  const int64_t ranks = adapters.ranks();
  const Interval rows{0, op.dy.rows};
  const Thin u = Thin::by_position(update.u, update.depth, rows);
  const Thin v = Thin::by_position(update.v, update.depth, {0, adapters.inputs});
  const auto as_gradient = [&](Repack job, float factor) {
    job.factor = factor;
    job.rotates = op.kIsQuantized;
    job.accumulate = op.accumulate;
    return job;
  };

  Repacks before;
  if (!dprojected.is_empty())
    add_b(before, adapters, op.scaling, dprojected.factors_view(), op.kIsQuantized);
  before.add(
      scaled({Thin::by_position(op.projected, ranks, rows), db.factors_view()}, op.dy.scale));
  before.add({adapters.a_view(), v});
  run(call, before);

  const int parts = multiply(call, dprojected);

  Repacks between;
  for (const Thin& to : {u, Thin::by_position(op.dprojected, ranks, rows)})
    between.add(scaled(dprojected.sums_into(to, parts), op.dy.scale));
  between.add(scaled(dprojected.sums_into(da.factors_view(), parts), op.dy.scale, op.x.scale));
  run(call, between);

  Product product = op.product;
  product.update = update;
  run(call, product);

  // Its last tiles leave some multiprocessors idle, for long enough to hide most of these.
  if constexpr (Call::kBackend == Backend::kCuda)
    db.overlaps = da.overlaps =
        op.wants_dx && product.m > 0 && product.n > 0 && cuda::suits_hopper(call, product);
  const int db_parts = multiply(call, db);
  const int da_parts = multiply(call, da);

  Repacks after;
  for (int i = 0; i < db.groups.count; ++i)
    after.add(as_gradient(db.sums_into(op.gradients.b_view(i), db_parts, i), op.scaling));
  after.add(as_gradient(da.sums_into(op.gradients.a_view(), da_parts), 1));
  run(call, after);
}

}  // namespace stepfuse
