#include "cpu/loops.h"
#include "ops/rope/rope_table/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const RopeTable& op) {
  cpu::for_each_row(op.rows, op.pairs, [&](int64_t row) {
    for (int64_t pair = 0; pair < op.pairs; ++pair) op.write(row, pair);
  });
}

}  // namespace stepfuse
