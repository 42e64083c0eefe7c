// The order of the passes, for both back ends.
#pragma once

#include "core/move_rows.h"
#include "ops/quantize/int8/op.h"

namespace stepfuse {

template <class Call>
void fill_values(const Call& call, const Values& values, int64_t count, float value) {
  if (!values || count == 0) return;
  run(call, MoveRows::fill({values.data, values.dtype, values.stride}, count, 1, value));
}

// A row or column with no elements has the scale of one of zeros.

template <class Call, class Formula>
void run(Call call, const QuantizeRows<Formula>& op) {
  if (!op.out || op.source.rows == 0) return;
  if (op.source.part_width > 0) return quantize(call, op);
  fill_values(call, op.out.scale, op.source.rows, int8_scale(0));
}

template <class Call, class Formula>
void run(Call call, const QuantizeColumns<Formula>& op) {
  if (!(op.out || op.balance || op.last_result) || op.source.part_width == 0) return;
  if (op.source.rows > 0) return quantize(call, op);
  fill_values(call, op.out.scale, op.source.width(), int8_scale(0));
  fill_values(call, op.balance, op.source.width(), balance_for(int8_scale(0)));
  fill_values(call, op.last_result.scale, op.source.part_width, int8_scale(0));
}

template <class Call, class Formula>
void run(Call call, const Int8Map<Formula>& op) {
  run(call, op.columns);
  run(call, QuantizeRows<Formula>{op.columns.source, op.rowwise, op.columns.balance});
}

template <class Call>
void run(Call call, const Int8RmsNorm& op) {
  if (op.norm.rows > 0) run(call, op.norm);
  run(call, static_cast<const Int8Map<Gain>&>(op));
}

}  // namespace stepfuse
