#include "common/text.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "common/error.h"

namespace trainer {
namespace {

struct SizeUnit {
  std::string_view name;
  double bytes;
};

constexpr std::array<SizeUnit, 4> kBinaryUnits{
    {{"TiB", 0x1p40}, {"GiB", 0x1p30}, {"MiB", 0x1p20}, {"KiB", 0x1p10}}};
constexpr std::array<SizeUnit, 4> kDecimalUnits{{{"GB", 1e9}, {"MB", 1e6}, {"kB", 1e3}, {"B", 1}}};

}  // namespace

std::string formatted_from(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string byte_size_text(size_t bytes) {
  for (const SizeUnit& unit : kBinaryUnits) {
    const double count = static_cast<double>(bytes) / unit.bytes;
    if (count >= 1) return formatted("{:.2f} {}", count, unit.name);
  }
  return formatted("{} B", bytes);
}

size_t parse_byte_size(const std::string& text) {
  char* number_end = nullptr;
  const double count = std::strtod(text.c_str(), &number_end);
  std::string_view unit_name = number_end;
  if (unit_name.starts_with(' ')) unit_name.remove_prefix(1);
  for (const auto& units : {kBinaryUnits, kDecimalUnits}) {
    for (const SizeUnit& unit : units) {
      const double bytes = count * unit.bytes;
      if (unit.name == unit_name && bytes >= 1 && bytes < 0x1p63) return static_cast<size_t>(bytes);
    }
  }
  fail("'{}' is not a size; write a positive number and a unit, as in 80GiB or 512MB", text);
}

std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return formatted("{}s", whole);
  if (whole < 3600) return formatted("{}m{:02}s", whole / 60, whole % 60);
  return formatted("{}h{:02}m", whole / 3600, whole % 3600 / 60);
}

void print_line(const std::string& line) {
  // A closed terminal is no reason to lose a training run.
  static_cast<void>(std::puts(line.c_str()));
  static_cast<void>(std::fflush(stdout));
}

void print_row(const char* label, const std::string& text) {
  print_line(formatted("{:<11}{}", label, text));
}

}  // namespace trainer
