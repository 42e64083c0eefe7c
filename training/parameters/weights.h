// Parameters as layers see them, with nothing of how they are stored or sharded.
#pragma once

#include <optional>
#include <vector>

#include "parameters/parameter_store.h"

namespace trainer {

// The groups that the model has acquired from the store.
class AcquiredGroups : Immovable {
 public:
  AcquiredGroups(const ModelLayout& layout, ParameterStore& store);

  void acquire_weights(size_t group);
  void release_weights(size_t group);
  void acquire_gradients(size_t group);
  void release_gradients(size_t group);

 private:
  friend class Weight;

  const ModelLayout& layout_;
  ParameterStore& store_;
  std::vector<Tensor> weights_;  // by unit
  std::vector<Gradient> gradients_;
};

// One of a layer's tensors. Its address may change each time that its group is acquired, so a
// layer asks for it at every use.
class Weight {
 public:
  Weight(const AcquiredGroups& groups, const ParameterStack& stack);

  // Whether the model has this tensor. If not, neither its value nor its gradient is given.
  [[nodiscard]] bool exists() const { return place_.has_value(); }
  [[nodiscard]] Tensor value() const;
  // Its tensor is not given if the weight is frozen, or in a pass that makes no gradients.
  [[nodiscard]] Gradient gradient() const;
  // See ParameterStore::place_for_norm.
  [[nodiscard]] Tensor place_for_gradient_norm() const;

 private:
  [[nodiscard]] Tensor view_in(const Tensor& flat) const;

  const AcquiredGroups& groups_;
  std::optional<Place> place_;
};

}  // namespace trainer
