// What is printed before training starts.
#pragma once

#include <string>

#include "optimizer/schedule.h"
#include "step/fit.h"

namespace trainer {

void print_summary_row(const std::string& label, const std::string& text);

void print_model(const std::string& name, const ModelConfig& config, bool pretrained);
void print_schedule(const BatchShape& batch, const Schedule& schedule);
void print_memory(const StepSettings& settings, const FittedStep& fitted, size_t budget_bytes);

}  // namespace trainer
