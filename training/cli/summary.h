// What is printed before training starts.
#pragma once

#include <string>

#include "run/job.h"

namespace trainer {

void print_summary_row(const std::string& label, const std::string& text);

void print_inputs(const Job& job);
void print_memory(const Job& job, size_t budget_bytes);

}  // namespace trainer
