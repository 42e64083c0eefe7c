#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace trainer {

using Json = nlohmann::json;

// Skips a byte-order mark. `origin` names the text in messages.
Json parse_json_object(std::string_view text, const std::string& origin);

// The value under `key`, or null if there is none or `object` is no object.
const Json& member(const Json& object, const std::string& key);

}  // namespace trainer
