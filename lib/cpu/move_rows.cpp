#include "core/move_rows.h"
#include "cpu/floats.h"
#include "cpu/loops.h"

namespace stepfuse {

void run(CpuCall /*call*/, const MoveRows& move) {
  if (move.width == 0) return;
  cpu::for_each_row(move.rows, move.width, [&](int64_t row) {
    const MoveRows::Origin origin = move.origin(row);
    if (origin.invalid) raise_counter(move.invalid_count);
    const auto values = cpu::load(origin.values, move.width, origin.constant);
    // Adding -0 changes nothing, not even the sign of a zero.
    const auto old = cpu::load(move.accumulate ? move.out[row] : Values{}, move.width, -0.0F);
    cpu::store(move.out[row], move.width,
               [&](int64_t i) { return move.scale * values[i] + old[i]; });
  });
}

}  // namespace stepfuse
