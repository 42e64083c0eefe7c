#include "cli/options_file.h"

#include <toml.hpp>

#include <algorithm>
#include <map>
#include <sstream>

#include "cli/options.h"
#include "formats/json.h"

namespace trainer {
namespace {

toml::value parse_toml(const Path& path) {
  constexpr size_t kMaxBytes = 65536;
  // The parser recurses on brackets and on a key's dots, and no option is a list or a table.
  constexpr int kMaxBrackets = 256;
  constexpr int kMaxDotsInALine = 256;
  const MappedFile file(path);
  const std::string_view text = file.bytes();
  const auto is_bracket = [](char letter) { return letter == '[' || letter == '{'; };
  if (text.size() > kMaxBytes ||
      std::count_if(text.begin(), text.end(), is_bracket) > kMaxBrackets) {
    throw UsageError(
        formatted("{} is too large for a file of options: the most is {}, with {} brackets",
                  path.string(), byte_size_text(kMaxBytes), kMaxBrackets));
  }
  if (text.find('\0') != std::string_view::npos) {
    throw UsageError(formatted("{} is not UTF-8 text: it holds NUL bytes", path.string()));
  }
  std::istringstream lines{std::string(text)};
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    const std::string place = formatted("{}, line {}", path.string(), number);
    if (!is_utf8(line)) throw UsageError(place + " is not UTF-8 text; save the file as UTF-8");
    if (std::count(line.begin(), line.end(), '.') > kMaxDotsInALine) {
      throw UsageError(formatted("{} has more than {} dots", place, kMaxDotsInALine));
    }
  }
  std::istringstream stream{std::string(text) + "\n"};
  try {
    return toml::parse(stream, path.string());
  } catch (const std::exception& error) {
    throw UsageError(formatted("{} is not valid TOML: {}", path.string(), error.what()));
  }
}

FileOption option_of(std::string key, const toml::value& value, const Path& path) {
  FileOption option{.place = formatted("{}, line {}", path.string(), value.location().line())};
  if (value.is_string()) {
    option.value = toml::get<std::string>(value);
  } else if (value.is_integer()) {
    option.value = std::to_string(value.as_integer());
  } else if (value.is_floating()) {
    option.value = formatted("{}", value.as_floating());
  } else if (value.is_boolean()) {
    option.truth = value.as_boolean();
  } else {
    throw UsageError(
        formatted("{}: {} must be a string, a number, true or false", option.place, key));
  }
  std::replace(key.begin(), key.end(), '_', '-');
  option.flag = "--" + key;
  return option;
}

}  // namespace

std::vector<FileOption> read_options_file(const Path& path) {
  const toml::value file = parse_toml(path);
  // Sorted, so that every run reports the same fault first.
  const std::map<std::string, toml::value> entries(file.as_table().begin(), file.as_table().end());
  std::vector<FileOption> options;
  for (const auto& [key, value] : entries) {
    FileOption option = option_of(key, value, path);
    for (const FileOption& earlier : options) {
      if (earlier.flag != option.flag) continue;
      throw UsageError(formatted("{}: {} is given twice, in two spellings", option.place, key));
    }
    options.push_back(std::move(option));
  }
  return options;
}

}  // namespace trainer
