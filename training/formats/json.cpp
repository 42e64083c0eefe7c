#include "formats/json.h"

#include <algorithm>

#include "common/error.h"

namespace trainer {

namespace {

// Counted here, since the parser's own callback takes time that is quadratic in an object's size.
bool is_nested_beyond(std::string_view text, int most) {
  int depth = 0;
  bool quoted = false;
  for (size_t place = 0; place < text.size() && depth <= most; ++place) {
    const char letter = text[place];
    if (letter == '"') quoted = !quoted;
    if (quoted && letter == '\\') ++place;
    if (!quoted && (letter == '[' || letter == '{')) ++depth;
    if (!quoted && (letter == ']' || letter == '}')) --depth;
  }
  return depth > most;
}

}  // namespace

Json parse_json_object(std::string_view text, const std::string& origin, size_t max_bytes) {
  // Copying or printing a value recurses.
  constexpr int kMaxDepth = 64;
  if (text.size() > max_bytes) {
    fail("{} is too large: it has {}, and the most is {}", origin, byte_size_text(text.size()),
         byte_size_text(max_bytes));
  }
  if (is_nested_beyond(text, kMaxDepth)) fail("{} is nested more than {} deep", origin, kMaxDepth);

  Json parsed;
  try {
    parsed = Json::parse(text);
  } catch (const Json::exception& error) {
    fail("{} is not valid JSON: {}", origin, error.what());
  }
  if (!parsed.is_object()) fail("{} must be a JSON object, not {}", origin, parsed.type_name());
  return parsed;
}

bool is_utf8(const std::string& text) {
  using Handler = Json::error_handler_t;
  const Json json(text);
  return json.dump(-1, ' ', false, Handler::ignore) == json.dump(-1, ' ', false, Handler::replace);
}

const Json& member(const Json& object, const std::string& key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

int64_t Section::choice(const char* key, const std::vector<std::string>& names) const {
  const auto found = std::find(names.begin(), names.end(), text(key));
  if (found != names.end()) return found - names.begin();
  fail("{}{} is {}, which is not supported; only {} are", prefix_, key, member(json_, key).dump(),
       Json(names).dump());
}

void Section::allow_only_keys(const std::set<std::string>& known) const {
  for (const auto& item : json_.items()) {
    if (item.value().is_null() || known.contains(item.key())) continue;
    fail("{}{} is {}, an option that is not supported", prefix_, item.key(), item.value().dump());
  }
}

}  // namespace trainer
