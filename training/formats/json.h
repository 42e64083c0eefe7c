#pragma once

#include <nlohmann/json.hpp>

#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/error.h"

namespace trainer {

using Json = nlohmann::json;

// Parsed JSON can take 20 times the memory of its text, so each kind of file has a limit.
inline constexpr size_t kMaxConfigBytes = size_t{1} << 20U;
inline constexpr size_t kMaxTensorListBytes = size_t{16} << 20U;

// Skips a byte-order mark. `origin` names the text in messages.
Json parse_json_object(std::string_view text, const std::string& origin,
                       size_t max_bytes = kMaxConfigBytes);

bool is_utf8(const std::string& text);

// The value under `key`, or null if there is none or `object` is no object.
const Json& member(const Json& object, const std::string& key);

// Checked access to one object of a file. A key that holds null counts as absent.
class Section {
 public:
  Section(const Json& json, std::string prefix) : json_(json), prefix_(std::move(prefix)) {}

  [[nodiscard]] bool empty() const { return json_.empty(); }
  [[nodiscard]] bool has(const char* key) const { return !member(json_, key).is_null(); }

  [[nodiscard]] Section section(const char* key) const {
    if (has(key) && !member(json_, key).is_object()) reject(key, "an object");
    return {member(json_, key), formatted("{}{}.", prefix_, key)};
  }

  // Null, which has no elements, if it is absent.
  [[nodiscard]] const Json& list(const char* key) const {
    if (has(key) && !member(json_, key).is_array()) reject(key, "a list");
    return member(json_, key);
  }

  [[nodiscard]] int64_t integer(const char* key, int64_t least, int64_t most) const {
    const Json& value = member(json_, key);
    if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
        value.get<double>() > static_cast<double>(most)) {
      reject(key, formatted("a whole number from {} to {}", least, most));
    }
    return value.get<int64_t>();
  }

  [[nodiscard]] double number(const char* key) const {
    if (!member(json_, key).is_number()) reject(key, "a number");
    return member(json_, key).get<double>();
  }

  [[nodiscard]] double positive_number(const char* key, double fallback) const {
    return has(key) ? positive_number(key) : fallback;
  }

  [[nodiscard]] double positive_number(const char* key) const {
    const Json& value = member(json_, key);
    if (!value.is_number() || value.get<double>() <= 0) reject(key, "a positive number");
    return value.get<double>();
  }

  [[nodiscard]] std::string text(const char* key) const {
    if (!member(json_, key).is_string()) reject(key, "a string");
    return member(json_, key).get<std::string>();
  }

  [[nodiscard]] bool flag(const char* key) const {
    if (has(key) && !member(json_, key).is_boolean()) reject(key, "true or false");
    return member(json_, key) == true;
  }

  // Which of the names the value is.
  [[nodiscard]] int64_t choice(const char* key, const std::vector<std::string>& names) const;

  void allow_only_keys(const std::set<std::string>& known) const;

  void allow_only(const char* key, const Json& supported) const {
    if (!has(key) || member(json_, key) == supported) return;
    fail("{}{} is {}, which is not supported; only {} is", prefix_, key, member(json_, key).dump(),
         supported.dump());
  }

  [[noreturn]] void reject(const char* key, const std::string& expected) const {
    fail("{}{} is {}, but must be {}", prefix_, key,
         has(key) ? member(json_, key).dump() : "missing", expected);
  }

  [[noreturn]] void refuse(const std::string& reason) const { fail("{}{}", prefix_, reason); }

 private:
  const Json& json_;
  std::string prefix_;
};

}  // namespace trainer
