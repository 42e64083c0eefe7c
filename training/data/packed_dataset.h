#pragma once

#include <memory>

#include "data/dataset.h"

namespace trainer {

// Packs these of the corpus's documents, of which there is at least one, into sequences.
std::unique_ptr<Dataset> pack_documents(const Corpus& corpus, Extent documents, int64_t seq_len,
                                        const Order& order);

}  // namespace trainer
