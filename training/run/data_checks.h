// Checks for data on which training would succeed, but give a wrong model.
#pragma once

#include "run/job_data.h"

namespace trainer {

// Refuses data that the model would misread, or that teaches nothing.
void check_data_suits_model(const JobData& data, const ModelSource& model, const Options& options);

// Refuses chats that --seq-len would cut.
void check_chats_fit(const JobData& data, int64_t seq_len);

}  // namespace trainer
