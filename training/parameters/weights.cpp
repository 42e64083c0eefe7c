#include "parameters/weights.h"

namespace trainer {

AcquiredGroups::AcquiredGroups(const ModelLayout& layout, ParameterStore& store)
    : layout_(layout),
      store_(store),
      weights_(layout.units().size()),
      gradients_(layout.units().size()) {}

void AcquiredGroups::acquire_weights(size_t group) {
  for (const size_t unit : layout_.units_of(group)) weights_[unit] = store_.acquire_weights(unit);
}

void AcquiredGroups::release_weights(size_t group) {
  for (const size_t unit : layout_.units_of(group)) {
    weights_[unit] = {};
    store_.release_weights(unit);
  }
}

void AcquiredGroups::acquire_gradients(size_t group) {
  for (const size_t unit : layout_.units_of(group)) {
    if (layout_.units()[unit].trained) gradients_[unit] = store_.acquire_gradients(unit);
  }
}

void AcquiredGroups::release_gradients(size_t group) {
  for (const size_t unit : layout_.units_of(group)) {
    gradients_[unit] = {};
    if (layout_.units()[unit].trained) store_.release_gradients(unit);
  }
}

Weight::Weight(const AcquiredGroups& groups, const ParameterStack& stack) : groups_(groups) {
  if (!stack.empty()) place_ = groups.layout_.place_of(stack);
}

Tensor Weight::value() const {
  return exists() ? view_in(groups_.weights_[place_->unit]) : Tensor();
}

Gradient Weight::gradient() const {
  if (!exists()) return {};
  const auto& [flat, accumulate] = groups_.gradients_[place_->unit];
  return {view_in(flat), accumulate};
}

Tensor Weight::place_for_gradient_norm() const {
  if (!exists()) return {};
  return groups_.store_.place_for_norm(
      place_->unit, {place_->offset, place_->offset + element_count(place_->shape)});
}

Tensor Weight::view_in(const Tensor& flat) const {
  if (!flat.given()) return flat;
  return flat.slice(0, place_->offset, element_count(place_->shape)).unflatten(0, place_->shape);
}

}  // namespace trainer
