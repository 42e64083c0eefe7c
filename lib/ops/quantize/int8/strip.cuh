// A block's rows of a strip of columns, transposed in shared memory. It holds them as lines: the
// strip's columns of each of the reader's matrices in turn.
#pragma once

#include "ops/quantize/int8/readers.cuh"
#include "ops/quantize/int8/strip_plan.h"

namespace stepfuse::cuda {

inline constexpr int kQuad = 4;  // the lines that a warp takes at once

template <class Reader, int kColumns>
class Strip {
 public:
  // In a round, a thread reads 8 columns of as many rows as its registers allow.
  static constexpr int kRows = Reader::kLoads == 1 ? 8 : Reader::kLoads == 2 ? 4 : 2;
  static constexpr int kAcross = kColumns / kHeld;
  static constexpr int kRoundRows = StripPlan::kThreads / kAcross * kRows;
  using Round = std::array<typename Reader::Loaded, kRows>;

  const int lines;
  const int top;
  const int runs;

  __device__ Strip(const Reader& reader, const StripPlan& plan, int rank, Packet* memory)
      : lines((Reader::kResults > 1 ? plan.results : 1) * kColumns),
        top(rank * plan.block_runs * kRotatedRun),
        runs(min(plan.block_runs, (static_cast<int>(reader.source.rows) - top - 1) / kRotatedRun + 1)),
        memory_(memory) {}

  // `first_row` counts from the block's first.
  __device__ __forceinline__ Round request(const Reader& reader, int first_row, int left) const {
    const int row = min(first_row + own_row(), runs * kRotatedRun - kRows);
    return reader.template load<kRows, 1, 0>(top + row, left + own_line());
  }

  __device__ __forceinline__ void put(const Reader& reader, int first_row, const Round& round) {
    using Word = std::conditional_t<kRows == 8, uint4, std::conditional_t<kRows == 4, uint2, uint32_t>>;
    const unsigned row = first_row + own_row();
    if (kRoundRows > kRotatedRun && row >= runs * kRotatedRun) return;
    std::array<std::array<Packet, Reader::kResults>, kRows> values;
    unrolled<kRows>([&](int i) { values[i] = reader.results(round[i]); });
    Packet* const packet = at(row / kRotatedRun, own_line(), row % kRotatedRun / kHeld);
    Word* const to = reinterpret_cast<Word*>(packet) + row % kHeld / kRows;
    unrolled<Reader::kResults>([&](int result) {
      if (result >= Reader::kParts && result * kColumns >= lines) return;
      unrolled<kHeld>([&](int column) {
        const auto word = [&](int i) {
          const Packet& from = values[i][result];
          return std::array{from.x, from.y, from.z, from.w}[column / 2];
        };
        std::array<uint32_t, kRows / 2> pairs;
        unrolled<kRows / 2>([&](int i) {
          pairs[i] = __byte_perm(word(2 * i), word(2 * i + 1), column % 2 == 0 ? 0x5410 : 0x7632);
        });
        to[(result * kColumns + column) * kRotatedRun / kRows] = bit_cast<Word>(pairs);
      });
    });
  }

  // Calls body(line) for the first line of each of this warp's quads.
  template <class Body>
  __device__ __forceinline__ void for_each_quad(const Body& body) const {
    constexpr int kStep = StripPlan::kThreads / kWarp * kQuad;
#pragma unroll 1
    for (int line = threadIdx.x / kWarp * kQuad; line < lines; line += kStep) body(line);
  }

  // For each run in turn, calls body(i, values) with the lane's rotated values in line + i.
  template <class Body>
  __device__ __forceinline__ void rotate_quad(const Rotator& rotate, int line, const Body& body) const {
    const Packet* from = at(0, line, place_in_run());
#pragma unroll 1
    for (int run = 0; run < runs; ++run, from += lines * kRunPackets) {
      std::array<Packet, kQuad> packets;
      unrolled<kQuad>([&](int i) { packets[i] = from[i * kRunPackets]; });
      unrolled<kQuad>([&](int i) { body(i, rotate(packets[i])); });
    }
  }

 private:
  static constexpr int kRunPackets = kRotatedRun / kHeld;

  __device__ __forceinline__ static int own_row() { return threadIdx.x / kAcross * kRows; }
  __device__ __forceinline__ static int own_line() { return threadIdx.x % kAcross * kHeld; }

  // Swizzled, so that the threads along a row write to different banks.
  __device__ __forceinline__ Packet* at(unsigned run, unsigned line, unsigned packet) const {
    const unsigned swizzle = line / kHeld * (8 / kAcross) % 8;
    return memory_ + (run * lines + line) * kRunPackets + (packet ^ swizzle);
  }

  Packet* memory_;
};

}  // namespace stepfuse::cuda
