#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>

namespace trainer {

// A block's linear layers, by the names that transformers and PEFT use.
inline constexpr std::array kLoraTargets{"q_proj",    "k_proj",  "v_proj",   "o_proj",
                                         "gate_proj", "up_proj", "down_proj"};

// The model is frozen, and each target layer adds (alpha / rank) x A^T B^T to its result.
struct LoraSpec {
  int64_t rank = 0;
  double alpha = 0;
  std::set<std::string> targets{kLoraTargets.begin(), kLoraTargets.end()};

  [[nodiscard]] double scaling() const { return alpha / static_cast<double>(rank); }
  bool operator==(const LoraSpec&) const = default;
};

}  // namespace trainer
