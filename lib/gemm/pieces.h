// What operators that cut their GEMMs to fit a workspace share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gemm/gemm.h"

namespace stepfuse {

inline constexpr int64_t kMaxRoundings = 8;  // of a 16-bit weight gradient
inline constexpr int64_t kLeastPiece = 64;   // rows or columns
inline constexpr int64_t kGemmTile = 128;    // pieces are multiples of it where they can be

// Rows start on 16 bytes for the kernels, and long ones on a cache line for the GEMMs.
inline int64_t padded_width(int64_t columns) { return round_up(columns, columns > 1024 ? 64 : 8); }

// When memory is short, large pieces are worth more than the GEMMs' own workspace.
inline size_t bytes_for_pieces(size_t bytes, WorkspaceSize size, Backend backend) {
  const size_t for_gemms = preferred_gemm_workspace(backend);
  return bytes -
         (bytes >= size.preferred ? for_gemms : std::min(for_gemms, (bytes - size.least) / 16));
}

// The largest size up to `most` for which fits(size) holds, as it does for `least`.
template <class Fits>
int64_t largest_fitting(int64_t least, int64_t most, const Fits& fits) {
  while (least < most) {
    const int64_t middle = (least + most + 1) / 2;
    if (fits(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

}  // namespace stepfuse
