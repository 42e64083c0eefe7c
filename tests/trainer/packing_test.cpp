#include <random>

#include "data/best_fit.h"
#include "helpers.h"
#include "model/attention/document_index.h"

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

TEST(DocumentIndex, GivesSpareMembersNoTokens) {
  const DocumentIndex layout({.batch = 2,
                              .seq = 3,
                              .heads = 2,
                              .kv_heads = 1,
                              .head_dim = 4,
                              .documents = DocumentBounds{.per_sequence = 2, .longest = 3}});
  std::vector<int64_t> index(layout.size(), -1);
  layout.write(std::vector<int64_t>{0, 0, 1, 0, 1, 2}, index);

  const auto parts = layout.parts(Tensor(index.data(), kI64, {layout.size()}));
  const auto starts = [](const Tensor& part) {
    return std::span(static_cast<int64_t*>(part.data), 5);
  };
  const auto values = [](auto span) { return std::vector<int64_t>(span.begin(), span.end()); };
  EXPECT_THAT(values(starts(parts.packed_starts)), ElementsAre(0, 16, 48, 96, 96));
  EXPECT_THAT(values(starts(parts.statistics_starts)), ElementsAre(0, 2, 6, 12, 12));
  EXPECT_THAT(values(starts(parts.out_starts)), ElementsAre(0, 8, 24, 48, 48));
  EXPECT_THAT(values(std::span(static_cast<int32_t*>(parts.lengths.data), 4)),
              ElementsAre(1, 2, 3, 0));
}

}  // namespace
}  // namespace trainer
