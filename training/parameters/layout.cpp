#include "parameters/layout.h"

#include <iterator>
#include <span>
#include <stdexcept>
#include <utility>

namespace trainer {

ModelLayout::ModelLayout(const std::vector<std::vector<Parameter>>& groups) {
  for (const std::vector<Parameter>& group : groups) {
    groups_.emplace_back();
    for (const bool trained : {false, true}) {
      std::vector<Parameter> parameters;
      std::copy_if(group.begin(), group.end(), std::back_inserter(parameters),
                   [&](const Parameter& parameter) { return parameter.trained == trained; });
      if (!parameters.empty()) add_unit(std::move(parameters));
    }
  }
}

void ModelLayout::add_unit(std::vector<Parameter> parameters) {
  // An element's index keys its stochastic rounding, so this order is part of a run's results.
  std::stable_sort(parameters.begin(), parameters.end(), [](const auto& a, const auto& b) {
    return std::pair(!a.decays, a.initializer) < std::pair(!b.decays, b.initializer);
  });
  Unit unit{.parameters = std::move(parameters), .first_index = parameter_count()};
  for (Parameter& parameter : unit.parameters) {
    parameter.offset = unit.size;
    places_[parameter.name] = {units_.size(), parameter.offset, parameter.shape};
    unit.trained = parameter.trained;
    unit.size += element_count(parameter.shape);
    if (parameter.decays) unit.decayed_size = unit.size;
  }
  groups_.back().push_back(units_.size());
  units_.push_back(std::move(unit));
}

int64_t ModelLayout::parameter_count() const {
  return units_.empty() ? 0 : units_.back().first_index + units_.back().size;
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
