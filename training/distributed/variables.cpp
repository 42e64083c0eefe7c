#include "distributed/variables.h"

#include <charconv>
#include <cstdlib>

#include "common/error.h"

namespace trainer {

std::optional<int> parse_integer(const std::string& text, int least, int most) {
  int value = 0;
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || value < least || value > most) {
    return std::nullopt;
  }
  return value;
}

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> integer_variable(const char* name, int least, int most) {
  const std::optional<std::string> text = variable(name);
  if (!text) return std::nullopt;
  const std::optional<int> value = parse_integer(*text, least, most);
  if (!value) fail("{}={} is not a whole number from {} to {}", name, *text, least, most);
  return value;
}

void set_variable(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

void default_variable(const char* name, const std::string& value) {
  if (!variable(name)) set_variable(name, value);
}

}  // namespace trainer
