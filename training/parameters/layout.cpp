#include "parameters/layout.h"

#include <span>
#include <stdexcept>
#include <utility>

namespace trainer {

ModelLayout::ModelLayout(const std::vector<std::vector<Parameter>>& groups) {
  for (const std::vector<Parameter>& group : groups) {
    groups_.emplace_back();
    std::map<std::pair<bool, std::optional<DType>>, std::vector<Parameter>> kinds;
    for (const Parameter& parameter : group)
      kinds[{parameter.trained, parameter.dtype}].push_back(parameter);
    for (auto& kind : kinds) add_unit(std::move(kind.second));
  }
}

void ModelLayout::add_unit(std::vector<Parameter> parameters) {
  // An element's index keys its stochastic rounding, so this order is part of a run's results.
  std::stable_sort(parameters.begin(), parameters.end(), [](const auto& a, const auto& b) {
    return std::pair(!a.decays, a.initializer) < std::pair(!b.decays, b.initializer);
  });
  Unit unit{.parameters = std::move(parameters)};
  if (!units_.empty()) unit.first_index = units_.back().first_index + units_.back().size;
  for (Parameter& parameter : unit.parameters) {
    parameter.offset = unit.size;
    places_[parameter.name] = {units_.size(), parameter.offset, parameter.shape};
    unit.trained = parameter.trained;
    unit.dtype = parameter.dtype;
    unit.size += element_count(parameter.shape);
    if (parameter.decays) unit.decayed_size = unit.size;
  }
  groups_.back().push_back(units_.size());
  units_.push_back(std::move(unit));
}

size_t ModelLayout::most_units_in_a_group() const {
  return std::ranges::max(groups_, {}, &std::vector<size_t>::size).size();
}

int64_t ModelLayout::parameter_count() const {
  int64_t count = 0;
  for (const Unit& unit : units_) count += unit.trained ? unit.size : 0;
  return count;
}

Place ModelLayout::place_of(const ParameterStack& stack) const {
  Place joined = places_.at(stack.front().name);
  for (const Parameter& parameter : std::span(stack).subspan(1)) {
    const Place& next = places_.at(parameter.name);
    if (next.unit != joined.unit || next.offset != joined.offset + element_count(joined.shape))
      throw std::logic_error(parameter.name + " does not lie beside the rest of its stack");
    joined.shape[0] += next.shape[0];
  }
  return joined;
}

}  // namespace trainer
