#include "formats/safetensors.h"

#include "helpers.h"

namespace trainer {
namespace {

std::string file_with(const std::string& header, size_t data_bytes) {
  return little_endian_bytes(header.size(), 8) + header + std::string(data_bytes, 'x');
}

std::string file_with_tensor(const char* dtype, const char* shape, const char* offsets) {
  return file_with(formatted(R"({{"w": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})",
                             dtype, shape, offsets),
                   8);
}

TEST(Safetensors, ReadsWhatItWrites) {
  const std::string header = safetensors_header({{"z", kBF16, {1, 2}}, {"a", kBF16, {3}}});
  EXPECT_EQ(header.size() % 8, 0);
  const SafetensorsFile file(TemporaryFile(header + "0123456789").path());

  ASSERT_EQ(file.tensors().size(), 2);
  EXPECT_EQ(file.tensors().at("z").dtype, kBF16);
  EXPECT_EQ(file.tensors().at("z").shape, (Shape{1, 2}));
  EXPECT_EQ(file.tensors().at("z").bytes, "0123");
  EXPECT_EQ(file.tensors().at("a").bytes, "456789");
}

// With a parse that is quadratic in the tensors, this alone would take minutes.
TEST(Safetensors, ReadsAHeaderOfManyTensors) {
  constexpr size_t kTensors = 100'000;
  std::vector<TensorEntry> entries(kTensors, {"", kBF16, {1}});
  for (size_t i = 0; i < kTensors; ++i) entries[i].name = formatted("[[\"{}", i);
  const TemporaryFile file(safetensors_header(entries) + std::string(2 * kTensors, 'x'));
  EXPECT_EQ(SafetensorsFile(file.path()).tensors().size(), kTensors);
}

TEST(Safetensors, NamesEachFault) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "truncated"},
      {little_endian_bytes(~uint64_t{0}, 8) + "{}", "claims a header of"},
      {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
      {file_with("{", 0), "not valid JSON"},
      {file_with("[]", 0), "must be a JSON object"},
      {file_with(std::string(1000, '['), 0), "nested"},
      {file_with("{}" + std::string(16 << 20, ' '), 0), "the most is 16.00 MiB"},
      {file_with(R"({"w": 3})", 0), "tensor w has dtype null"},
      {file_with_tensor("I8", "[8]", "[0, 8]"), R"(dtype "I8")"},
      {file_with_tensor("F32", "[-2]", "[0, 8]"), "not a list of sizes"},
      {file_with_tensor("F32", "[3]", "[0, 8]"), "do not match"},
      {file_with_tensor("F32", "[2]", "[8, 0]"), "do not match"},
      {file_with_tensor("F32", "[2]", "[8]"), "do not match"},
      {file_with_tensor("F32", "[4611686018427387906]", "[0, 8]"), "do not match"},
      {file_with_tensor("F32", "[2]", "[4, 12]"), "the file is truncated"},
      {file_with_tensor("F32", "[1]", "[0, 4]"), "is too long"},
      {file_with_tensor("F32", "[1]", "[4, 8]"), "tensor w starts at byte 4"},
      {file_with(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
                     "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
                 8),
       "tensor b starts at byte 4 of the data, but those before it end at 8"}};
  for (const auto& fault : cases) {
    const TemporaryFile file(fault.first);
    EXPECT_THAT([&] { SafetensorsFile{file.path()}; }, fails_with(fault.second));
  }
}

}  // namespace
}  // namespace trainer
