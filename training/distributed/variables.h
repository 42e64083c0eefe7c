// Environment variables: what launchers tell a rank, and what a rank tells its libraries.
#pragma once

#include <optional>
#include <string>

namespace trainer {

// Nothing unless all of the text is a number from `least` to `most`.
std::optional<int> parse_integer(const std::string& text, int least, int most);

// An empty variable counts as unset.
std::optional<std::string> variable(const char* name);
// Fails if it is set to anything but such a number.
std::optional<int> integer_variable(const char* name, int least, int most);

void set_variable(const char* name, const std::string& value);
// Leaves the user's own setting alone.
void default_variable(const char* name, const std::string& value);

}  // namespace trainer
