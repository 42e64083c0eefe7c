// CPU operators load a row into floats, work on those and store the result, so their arithmetic is
// written once for every dtype, and an output may share an input's memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/views.h"

namespace stepfuse::cpu {

using Floats = std::vector<float>;

// All `absent` if the view was not given.
Floats load(const Values& from, int64_t count, float absent = 0);
void load(const Values& from, std::span<float> to);

// These do nothing if the view was not given.
void store(const Values& to, std::span<const float> values);
void store(const ParameterGradient& to, std::span<const double> sums);

// Stores value(i) for i in [0, count).
template <class Value>
void store(const Values& to, int64_t count, const Value& value) {
  if (!to) return;
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(value(i));
  store(to, values);
}

}  // namespace stepfuse::cpu
