#pragma once

#include <stepfuse/embedding.h>

#include "core/arguments.h"
#include "core/call.h"
#include "core/move_rows.h"

namespace stepfuse {

struct EmbeddingForward : MoveRows {
  static stepfuse_embedding_forward_args defaults() { return {}; }
  static EmbeddingForward parse(const stepfuse_embedding_forward_args& args, Arguments& check);
};

// Sorting tokens by (id, position) gives each row of dweight one run to sum, in a fixed order and
// with no atomics.
struct EmbeddingBackward {
  int64_t tokens = 0;
  int64_t vocab = 0;
  int64_t width = 0;
  Rows dy;
  Values ids;
  int64_t padding_index = -1;
  Rows dweight;
  bool accumulate = false;

  static stepfuse_embedding_backward_args defaults();
  static EmbeddingBackward parse(const stepfuse_embedding_backward_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  // Tokens that add nothing take the id `vocab`, and so sort last.
  STEPFUSE_HOST_DEVICE uint64_t sort_key(int64_t token) const {
    const int64_t id = ids.get_integer(token);
    const bool counts = 0 <= id && id < vocab && id != padding_index;
    return static_cast<uint64_t>((counts ? id : vocab) << 32 | token);
  }
  static constexpr int64_t id_of(uint64_t key) { return static_cast<int64_t>(key >> 32); }
  static constexpr int64_t token_of(uint64_t key) { return static_cast<uint32_t>(key); }

  STEPFUSE_HOST_DEVICE bool starts_run(const uint64_t* sorted, int64_t place) const {
    const int64_t id = id_of(sorted[place]);
    return id < vocab && (place == 0 || id_of(sorted[place - 1]) != id);
  }
};

void run(CpuCall call, const EmbeddingBackward& op);
void run(CudaCall call, const EmbeddingBackward& op);

}  // namespace stepfuse
