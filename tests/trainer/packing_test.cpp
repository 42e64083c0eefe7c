#include <random>

#include "data/batch.h"
#include "data/best_fit.h"
#include "helpers.h"

namespace trainer {
namespace {

using testing::ElementsAre;

std::vector<Extent> draw_documents(uint64_t seed, int count, int64_t least, int64_t most) {
  std::mt19937_64 random(seed);
  std::vector<Extent> documents;
  for (int64_t first = 0; std::ssize(documents) < count; first += documents.back().count) {
    documents.push_back({first, least + static_cast<int64_t>(random() % (most - least + 1))});
  }
  return documents;
}

TEST(BestFit, PlacesEveryInputOnceAndOverfillsNoSequence) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const auto seq_len = static_cast<int64_t>(1 + seed % 23);
    const auto documents = draw_documents(seed, static_cast<int>(1 + seed % 17), 2, 40);
    // Each document's last token is no input, so it starts as placed.
    std::vector<int> placings(documents.back().first + documents.back().count);
    for (const Extent& document : documents) placings[document.first + document.count - 1] = 1;

    const BestFit packed(documents, seq_len);
    for (int64_t index = 0; index < packed.sequences(); ++index) {
      int64_t filled = 0;
      for (const Extent& piece : packed.sequence(index)) {
        for (int64_t i = 0; i < piece.count; ++i) ++placings.at(piece.first + i);
        filled += piece.count;
      }
      EXPECT_THAT(filled, testing::AllOf(testing::Gt(0), testing::Le(seq_len))) << "seed " << seed;
    }
    EXPECT_THAT(placings, testing::Each(1)) << "seed " << seed;
  }
}

TEST(BestFit, LeavesLittlePadding) {
  constexpr int64_t kSeqLen = 4096;
  const auto documents = draw_documents(1, 512, 250, 750);
  const int64_t inputs = documents.back().first + documents.back().count - 512;
  EXPECT_LE(BestFit(documents, kSeqLen).sequences() * kSeqLen, inputs * 103 / 100);
}

TEST(Batch, GivesSpareDocumentsNoTokens) {
  std::vector<int64_t> positions{0, 0, 1, 0, 1, 2, /* the second micro-batch: */ 0, 1, 2, 0, 1, 2};
  std::vector<int64_t> offsets(10, -1);
  const Batch batch{.inputs = {}, .targets = {}, .positions = positions, .offsets = offsets};
  batch.write_offsets({.seq_len = 3, .batch_size = 2, .micro_batches = 2});
  EXPECT_THAT(offsets, ElementsAre(0, 1, 3, 6, 6, 0, 3, 6, 6, 6));
}

}  // namespace
}  // namespace trainer
