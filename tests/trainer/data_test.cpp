#include <set>

#include "data/batch.h"
#include "data/shuffle.h"
#include "data/token_file.h"
#include "helpers.h"

namespace trainer {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<int64_t>;

constexpr uint64_t kShortMagic = 20240520;
constexpr uint64_t kLongMagic = 20240801;

std::string token_file_header(uint64_t magic, uint64_t version, uint64_t count) {
  std::string header;
  for (const uint64_t word : {magic, version, count}) header += little_endian_bytes(word, 4);
  header.resize(1024);
  return header;
}

Tokens tokens_in(const std::string& contents) {
  const TokenFile file("tokens.bin", contents);
  Tokens tokens(file.size());
  file.read(0, tokens);
  return tokens;
}

TEST(TokenFile, ReadsTextAsUnsignedBytes) {
  EXPECT_THAT(tokens_in("a\xc3\xa9"), ElementsAre(97, 0xc3, 0xa9));
}

TEST(TokenFile, ReadsBothWidthsUnsigned) {
  EXPECT_THAT(tokens_in(token_file_header(kShortMagic, 1, 2) + "\x01\x02\xff\xff"),
              ElementsAre(0x0201, 0xffff));
  EXPECT_THAT(tokens_in(token_file_header(kLongMagic, 7, 1) + "\x9c\xff\xff\xff"),
              ElementsAre(0xffffff9c));
}

TEST(TokenFile, NamesEachFault) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {token_file_header(kShortMagic, 1, 0).substr(0, 100), "header alone"},
      {token_file_header(kShortMagic, 7, 0), "must have version 1"},
      {token_file_header(kLongMagic, 7, 0xffffffff), "truncated"},
      {token_file_header(kShortMagic, 1, 1) + "abcd", "too long"},
      {token_file_header(1234, 1, 0), "neither text"}};
  for (const auto& fault : cases) {
    EXPECT_THAT([&] { tokens_in(fault.first); }, fails_with(fault.second));
  }
}

TEST(Shuffle, IsAPermutationOfAnyCount) {
  for (const uint64_t count : {1, 2, 3, 4, 5, 16, 17, 1000}) {
    std::set<uint64_t> seen;
    for (uint64_t index = 0; index < count; ++index) seen.insert(shuffled_index(index, count, 7));
    EXPECT_EQ(seen.size(), count);
    EXPECT_EQ(*seen.rbegin(), count - 1);
  }
}

class DatasetTest : public testing::Test {
 protected:
  // Returns the inputs of the given steps, and checks that each target is its input's successor.
  Tokens inputs_of(const BatchShape& shape, std::initializer_list<int64_t> steps, bool shuffle,
                   uint64_t seed = 0) {
    const auto dataset = open_dataset(corpus_, shape.seq_len, {shuffle, seed});
    Tokens all;
    for (const int64_t step : steps) {
      Tokens inputs(shape.step_tokens());
      Tokens targets(shape.step_tokens());
      Tokens positions(shape.step_tokens());
      Batch batch{inputs, targets, positions};
      batch.read(*dataset, shape, {.first_sequence = (step - 1) * shape.step_sequences()});
      EXPECT_EQ(batch.kept_targets, shape.step_tokens());
      for (size_t i = 0; i < inputs.size(); ++i) EXPECT_EQ(targets[i], inputs[i] + 1);
      all.insert(all.end(), inputs.begin(), inputs.end());
    }
    return all;
  }

  TemporaryFile alphabet_{"abcdefghijklmnopqrstuvwxyz"};
  Corpus corpus_{alphabet_.path()};
};

TEST_F(DatasetTest, InOrderItWrapsAfterTheLastWholeSequence) {
  const Tokens inputs = inputs_of({.seq_len = 2, .batch_size = 5}, {3}, /*shuffle=*/false);
  EXPECT_EQ(std::string(inputs.begin(), inputs.end()), "uvwxabcdef");
}

TEST_F(DatasetTest, EachEpochAndSeedHasItsOwnOrderOfEverySequence) {
  const BatchShape epoch{.seq_len = 2, .batch_size = 12};
  const Tokens first = inputs_of(epoch, {1}, /*shuffle=*/true);
  EXPECT_THAT(first, testing::UnorderedElementsAreArray(inputs_of(epoch, {1}, /*shuffle=*/false)));
  EXPECT_NE(first, inputs_of(epoch, {2}, /*shuffle=*/true));
  EXPECT_NE(first, inputs_of(epoch, {1}, /*shuffle=*/true, /*seed=*/1));
}

TEST_F(DatasetTest, TheOrderDoesNotDependOnTheBatchShape) {
  EXPECT_EQ(inputs_of({.seq_len = 2, .batch_size = 5, .micro_batches = 3}, {1}, /*shuffle=*/true),
            inputs_of({.seq_len = 2, .batch_size = 5}, {1, 2, 3}, /*shuffle=*/true));
}

TEST_F(DatasetTest, ASequenceNeedsOneTokenMoreThanItsLength) {
  EXPECT_EQ(inputs_of({.seq_len = 25, .batch_size = 1}, {1}, /*shuffle=*/true).size(), 25);
  EXPECT_THAT([&] { open_dataset(corpus_, 26); }, fails_with("too short"));
}

}  // namespace
}  // namespace trainer
