// Formatting for messages and reports.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>

namespace trainer {

// Out of line, so that header-only fmt generates its code once.
std::string formatted_from(fmt::string_view pattern, fmt::format_args arguments);

template <class... Arguments>
std::string formatted(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return formatted_from(pattern, fmt::make_format_args(arguments...));
}

// "512 B", "1.50 MiB", "61.25 GiB".
std::string byte_size_text(size_t bytes);

// Reads "80GiB", "1.5 GB" or "4096B". The unit is required.
size_t parse_byte_size(const std::string& text);

// "42s", "3m05s", "2h10m".
std::string duration_text(double seconds);

// Writes a line to standard output and flushes it, so that piped logs stay current.
void print_line(const std::string& line);

// Prints a line of the run's summary, with the label in a column of its own.
void print_row(const char* label, const std::string& text);

}  // namespace trainer
