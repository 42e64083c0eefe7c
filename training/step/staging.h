#pragma once

#include "data/batch.h"
#include "device/device.h"
#include "step/step.h"

namespace trainer {

// Pinned host memory for a batch on its way to the device, and for the result on its way back.
class Staging {
 public:
  Staging(Device& device, const StepSettings& settings, const BatchShape& shape,
          const Dataset& dataset);

  // Takes this rank's share of the sequences from `first_sequence` on. If the data fails, it asks
  // for a stop and leaves a batch of padding, since the other ranks are waiting for this one.
  const Batch& read(int64_t first_sequence, int64_t end_sequence = BatchSource().end_sequence);
  void fetch_result(Stream& stream, const TrainingStep& step);

  [[nodiscard]] const Batch& batch() const { return batch_; }
  // The fetch must have finished.
  [[nodiscard]] const StepResult& result() const;

 private:
  void check_tokens() const;
  void fill_with_padding();

  BatchShape shape_;
  int64_t vocab_;
  int64_t longest_document_;
  const Dataset& dataset_;
  BatchSource source_;
  Allocation batch_memory_;
  Allocation result_memory_;
  Batch batch_;
};

}  // namespace trainer
