// A sample's scale and shift, applied to a row engine's slots.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/reduce.cuh"
#include "ops/norm/modulation.h"

namespace stepfuse::cuda {

inline bool is_aligned(const Modulation& modulation) {
  return is_aligned(modulation.scale) && is_aligned(modulation.shift);
}

// What a kernel knows, when it is compiled, of an optional factor and term. Asking at each slot
// costs the usual forms a sixth of their speed, so those have kernels of their own.
enum class Given {
  kUnknown,
  kNeither,
  kFactor,  // of the rows' dtype
  kTerm,    // likewise
  kBoth,    // likewise
};

template <class View>
Given given(const View& factor, const View& term, DType dtype) {
  if ((factor && factor.dtype != dtype) || (term && term.dtype != dtype)) return Given::kUnknown;
  if (!factor) return term ? Given::kTerm : Given::kNeither;
  return term ? Given::kBoth : Given::kFactor;
}

// Takes a slot's values to values * (offset + factor) + term, leaving out what was not given.
template <Given kGiven, class Columns>
class Affine {
 public:
  using T = typename Columns::Element;
  using Lanes = typename Columns::Lanes;

  // Loads return in order, so even one that the cache serves takes as long as the rows ahead of it.
  // Parameters that are known to be there are therefore all asked for before any is used.
  __device__ __forceinline__ Affine(const Columns& columns, const Values& factor, float offset,
                                    const Values& term)
      : columns_(columns), sources_{factor, term}, offset_(offset) {
    if constexpr (kGiven == Given::kFactor || kGiven == Given::kBoth) request(kFactor);
    if constexpr (kGiven == Given::kTerm || kGiven == Given::kBoth) request(kTerm);
  }

  __device__ __forceinline__ Lanes operator()(const Lanes& values) const {
    if (!has(kFactor)) return has(kTerm) ? Add{}(values, get(kTerm)) : values;
    Lanes factors = get(kFactor);
    if (offset_ != 0) factors = Columns::map([&](int i) { return factors[i] + offset_; });
    if (!has(kTerm)) return Columns::map([&](int i) { return values[i] * factors[i]; });
    const Lanes terms = get(kTerm);
    return Columns::map([&](int i) { return values[i] * factors[i] + terms[i]; });
  }

 private:
  enum Part { kFactor, kTerm };

  __device__ __forceinline__ bool has(Part part) const {
    if (kGiven == Given::kUnknown) return static_cast<bool>(sources_[part]);
    return kGiven == Given::kBoth || kGiven == (part == kFactor ? Given::kFactor : Given::kTerm);
  }
  __device__ __forceinline__ void request(Part part) {
    packets_[part] = columns_.load(static_cast<const T*>(sources_[part].data) +
                                   static_cast<unsigned>(columns_.first));
  }
  __device__ __forceinline__ Lanes get(Part part) const {
    return kGiven == Given::kUnknown ? columns_.parameter(sources_[part])
                                     : unpack<T>(packets_[part]);
  }

  const Columns& columns_;
  std::array<Values, 2> sources_;
  std::array<Packet, 2> packets_{};
  float offset_;
};

template <Given kGiven = Given::kUnknown, class Columns>
__device__ __forceinline__ Affine<kGiven, Columns> affine(const Columns& columns,
                                                          const Values& factor, float offset,
                                                          const Values& term = {}) {
  return {columns, factor, offset, term};
}

// Finds a row's scale and shift in three multiplications: a thread may have only a few packets.
class SampleRows {
 public:
  explicit SampleRows(const Modulation& modulation)
      : strides_{byte_stride(modulation.scale), byte_stride(modulation.shift)} {
    const auto divisor = static_cast<uint64_t>(std::max<int64_t>(modulation.sample_rows, 1));
    shift_ = 31 + static_cast<int>(std::bit_width(divisor - 1));
    reciprocal_ = static_cast<unsigned>(ceil_div(uint64_t{1} << shift_, divisor));
  }

  // In bytes. The quotient is exact for any row below 2^31.
  __device__ __forceinline__ std::array<uint64_t, 2> offsets(unsigned row) const {
    const auto sample = static_cast<unsigned>(uint64_t{row} * reciprocal_ >> shift_);
    return {sample * strides_[0], sample * strides_[1]};
  }

 private:
  static uint64_t byte_stride(const Rows& rows) { return rows.stride * size_of(rows.dtype); }

  std::array<uint64_t, 2> strides_;
  unsigned reciprocal_;
  int shift_;
};

// One row's scale and shift.
template <Given kGiven>
class RowModulation {
 public:
  __device__ __forceinline__ RowModulation(const Modulation& modulation, const SampleRows& samples,
                                           unsigned row)
      : modulation_(modulation) {
    const auto [scale, shift] = samples.offsets(row);
    scale_ = static_cast<char*>(modulation.scale.data) + scale;
    shift_ = static_cast<char*>(modulation.shift.data) + shift;
  }

  template <class Slot>
  __device__ __forceinline__ auto at(const Slot& slot) const {
    return affine<kGiven>(slot, {scale_, modulation_.scale.dtype}, modulation_.scale_offset,
                          {shift_, modulation_.shift.dtype});
  }

 private:
  const Modulation& modulation_;
  void* scale_;
  void* shift_;
};

}  // namespace stepfuse::cuda
