// The two ways in which the kernels read a source: eight adjacent elements of each of its matrices,
// in BF16. Loading is apart from the arithmetic, so that a thread can have many loads in flight.
#pragma once

#include "cuda/tensor_map.cuh"
#include "ops/quantize/int8/rotate.cuh"

namespace stepfuse::cuda {

// Products in BF16, with eight aligned factors. Every row reads those, so they are kept in L1.
__device__ __forceinline__ Packet times(const Held& values, const float* factors) {
  Held loaded;
  unrolled<2>([&](int half) {
    float* const four = &loaded[4 * half];
    asm volatile("ld.global.L1::evict_last.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                 : "l"(factors + 4 * half));
  });
  return pack<BF16>(generate<kHeld>([&](int i) { return values[i] * loaded[i]; }));
}

// For aligned inputs of one dtype. Each part, and any last result, is a matrix of its own.
template <class Formula, class T>
struct PacketReader {
  static constexpr int kParts = Formula::kParts;
  static constexpr int kResults = Formula::kResults;
  static constexpr bool kHasWholePackets = true;
  static constexpr bool kIsGated =
      !std::is_same_v<Formula, Unchanged> && !std::is_same_v<Formula, Gain>;
  static constexpr bool kCanScale = std::is_same_v<Formula, Unchanged>;
  static constexpr int kPackets = kHeld / kLanes<T>;
  static constexpr int kLoads = Formula::kInputs * kPackets;  // of 16 bytes, for each place

  struct Loaded {
    Packet packets[Formula::kInputs][kPackets];
    float row_factor;
  };

  Int8Source<Formula> source;

  __host__ __device__ int width() const { return source.part_width; }

  // SwiGLU's kernels have no registers to spare for a factor that they never have.
  __device__ __forceinline__ bool has_row_factor() const {
    return std::is_same_v<Formula, Gain> ||
           (std::is_same_v<Formula, Unchanged> && source.row_factor);
  }

  // From kCount places, each kDown rows and kAcross columns after the last. Zeros lie outside.
  template <int kCount, int kDown, int kAcross>
  __device__ __forceinline__ std::array<Loaded, kCount> load(int row, int column) const {
    const int rows_left = static_cast<int>(source.rows) - row;
    const int columns_left = width() - column;
    const auto is_inside = [&](int i) {
      return i * kDown < rows_left && i * kAcross < columns_left;
    };
    const auto load_one = [&](int i) {
      Loaded one{};
      unrolled<Formula::kInputs>([&](int input) {
        const T* from = pointer(input, row, column) + i * kAcross +
                        int64_t{i * kDown} * static_cast<int>(source.inputs[input].stride);
        unrolled<kPackets>([&](int j) {
          one.packets[input][j] = kIsGated ? stream_packet(from, j) : load_packet(from, j);
        });
      });
      if (has_row_factor())
        one.row_factor = static_cast<const float*>(source.row_factor.data)[row + i * kDown];
      return one;
    };
    std::array<Loaded, kCount> loaded;
    if (is_inside(kCount - 1)) {
      unrolled<kCount>([&](int i) { loaded[i] = load_one(i); });
    } else {
      unrolled<kCount>([&](int i) { loaded[i] = is_inside(i) ? load_one(i) : Loaded{}; });
    }
    return loaded;
  }

  // Needs Hopper. The first threads each bring one input's row into the L2 cache.
  __device__ __forceinline__ void prefetch_row(int64_t row) const {
    if (!kIsGated || threadIdx.x >= Formula::kInputs || row >= source.rows) return;
    prefetch_bytes(source.inputs[threadIdx.x].template pointer<T>(row), width() * sizeof(T));
  }

  __device__ __forceinline__ std::array<Packet, kResults> results(const Loaded& loaded) const {
    if constexpr (std::is_same_v<Formula, Unchanged> && std::is_same_v<T, BF16>) {
      if (!source.row_factor) return {loaded.packets[0][0]};
    }
    std::array<Held, Formula::kInputs> inputs;
    unrolled<Formula::kInputs>([&](int i) { inputs[i] = widened<T>(loaded.packets[i]); });
    if (has_row_factor()) {
      unrolled<kHeld>([&](int i) { inputs[0][i] *= loaded.row_factor; });
      if (source.product_dtype != DType::kF32) inputs[0] = rounded<T>(inputs[0]);
    }
    std::array<Held, kResults> values;
    unrolled<kHeld>([&](int i) {
      const auto each = source.formula.of(
          generate<Formula::kInputs>([&](int input) { return inputs[input][i]; }));
      unrolled<kResults>([&](int result) { values[result][i] = each[result]; });
    });
    std::array<Packet, kResults> packets;
    unrolled<kResults>([&](int result) { packets[result] = pack<BF16>(values[result]); });
    return packets;
  }

  // In place of results(), for a source with a column_factor. `column` lies within it.
  __device__ __forceinline__ Packet scaled(const Loaded& loaded, int column) const {
    return times(widened<T>(loaded.packets[0]),
                 static_cast<const float*>(source.column_factor.data) + column);
  }

 private:
  __device__ __forceinline__ const T* pointer(int input, int row, int column) const {
    const Rows& rows = source.inputs[input];
    return static_cast<const T*>(rows.data) + int64_t{row} * static_cast<int>(rows.stride) + column;
  }

  // SwiGLU's inputs would push the factors of its wide rows out of the L1 cache.
  __device__ __forceinline__ static Packet stream_packet(const void* from, int index) {
    Packet words;
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(static_cast<const Packet*>(from) + index));
    return words;
  }

  __device__ __forceinline__ static Packet load_packet(const void* from, int index) {
    return static_cast<const Packet*>(from)[index];
  }

  template <class Element>
  __device__ __forceinline__ static Held widened(const Packet (&packets)[sizeof(Element) / 2]) {
    return generate<kHeld>(
        [&](int i) { return unpack<Element>(packets[i / kLanes<Element>])[i % kLanes<Element>]; });
  }
};

// For anything else, an element at a time. The parts are one matrix.
template <class Formula>
struct ElementReader {
  static constexpr int kParts = 1;
  static constexpr int kResults = 1;
  static constexpr bool kHasWholePackets = false;
  static constexpr bool kCanScale = false;  // element() applies a column_factor
  static constexpr int kLoads = 2;          // as far as registers go
  using Loaded = Packet;

  Int8Source<Formula> source;

  __host__ __device__ int width() const { return source.width(); }

  template <int kCount, int kDown, int kAcross>
  __device__ __forceinline__ std::array<Loaded, kCount> load(int row, int column) const {
    std::array<Loaded, kCount> loaded;
    unrolled<kCount>(
        [&](int i) { loaded[i] = eight(int64_t{row} + i * kDown, column + i * kAcross); });
    return loaded;
  }

  __device__ void prefetch_row(int64_t /*row*/) const {}

  __device__ std::array<Packet, 1> results(const Loaded& loaded) const { return {loaded}; }

 private:
  __device__ __noinline__ Packet eight(int64_t row, int column) const {
    return pack<BF16>(generate<kHeld>([&](int i) {
      return row < source.rows && column + i < width() ? element(row, column + i) : 0;
    }));
  }

  __device__ __noinline__ float element(int64_t row, int column) const {
    const int part = Formula::kParts > 1 && column >= source.part_width ? 1 : 0;
    const auto values =
        source.results(row, column, generate<Formula::kInputs>([&](int input) {
                         return source.inputs[input][row].get(column - part * source.part_width);
                       }));
    return part == 0 ? values.front() : values[Formula::kParts - 1];
  }
};

template <class Formula>
bool suits_packets(const Int8Source<Formula>& source) {
  return source.part_width % kHeld == 0 && source.row_factor.stride == 1 &&
         is_aligned(source.column_factor) &&
         std::ranges::all_of(source.inputs, [&](const Rows& input) {
           return input.dtype == source.inputs[0].dtype && is_aligned(input);
         });
}

// Calls body(reader). Packets are read only if `allows_packets`, and of F32 only with no formula.
template <class Formula, class Body>
void dispatch_reader(const Int8Source<Formula>& source, bool allows_packets, const Body& body) {
  dispatch_float(source.inputs[0].dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2 || std::is_same_v<Formula, Unchanged>) {
      if (allows_packets && suits_packets(source)) return body(PacketReader<Formula, T>{source});
    }
    body(ElementReader<Formula>{source});
  });
}

}  // namespace stepfuse::cuda
