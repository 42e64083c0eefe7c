// Where each parameter lies.
//
// A group is the parameters that the model uses together: the embedding, one block, or the head.
// A unit is a flat buffer that is stored, updated and moved as a whole. Its parameters have one
// dtype, and are all trained or all frozen. A group has as few units as that allows.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/tensor.h"

namespace trainer {

// Elements of a unit, from `begin` up to `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  // The part of this range, perhaps empty, that lies in the other.
  [[nodiscard]] Range overlap(const Range& other) const {
    return {std::clamp(other.begin, begin, end), std::clamp(other.end, begin, end)};
  }
};

// A parameter's values in a model that is not pretrained.
enum class Initializer : uint8_t { kNormal, kOnes, kZeros, kUniform };

struct Parameter {
  std::string name;  // as transformers has it
  Shape shape;
  Initializer initializer = Initializer::kNormal;
  bool decays = true;
  bool trained = true;           // a frozen parameter has no gradient and no optimizer state
  std::optional<DType> dtype{};  // if it is not the model's
  int64_t offset = 0;            // in its unit; the layout sets it

  [[nodiscard]] Range range() const { return {offset, offset + element_count(shape)}; }
};

// Parameters that a layer uses as one tensor, such as q_proj, k_proj and v_proj. They are joined
// along their first dimension. An empty stack is a tensor that the model does not have.
using ParameterStack = std::vector<Parameter>;

struct Unit {
  std::vector<Parameter> parameters;
  bool trained = true;
  std::optional<DType> dtype{};  // if it is not the model's
  int64_t size = 0;
  int64_t decayed_size = 0;  // parameters that decay come first, so that they are one range
  int64_t first_index = 0;   // of its first element in the whole model; keys all random bits

  // Its heading in the memory report.
  [[nodiscard]] const char* purpose() const { return trained ? "weights" : "frozen weights"; }
};

struct Place {
  size_t unit = 0;
  int64_t offset = 0;
  Shape shape;
};

class ModelLayout {
 public:
  explicit ModelLayout(const std::vector<std::vector<Parameter>>& groups);

  [[nodiscard]] const std::vector<Unit>& units() const { return units_; }
  [[nodiscard]] const std::vector<size_t>& units_of(size_t group) const { return groups_[group]; }
  [[nodiscard]] size_t most_units_in_a_group() const;
  // Of the trained parameters.
  [[nodiscard]] int64_t parameter_count() const;
  [[nodiscard]] Place place_of(const ParameterStack& stack) const;

 private:
  void add_unit(std::vector<Parameter> parameters);

  std::vector<Unit> units_;
  std::vector<std::vector<size_t>> groups_;
  std::map<std::string, Place> places_;
};

}  // namespace trainer
