#include "cli/parse.h"

#include <fmt/ranges.h>
#include <CLI/CLI.hpp>
#include <toml.hpp>

#include <algorithm>
#include <map>
#include <sstream>

#include "cli/flags.h"
#include "common/files.h"
#include "formats/json.h"

namespace trainer {
namespace {

// With sorted keys, so that every run reports the same mistake first.
using Toml = toml::basic_value<toml::discard_comments, std::map>;

// Refuses a file that would crash the TOML parser, or that it would not explain.
void check_options_file(const std::string& path) {
  constexpr size_t kMaxBytes = 65536;
  // The parser recurses on brackets and on a key's dots, and no option needs many of them.
  constexpr int kMaxBrackets = 256;
  constexpr int kMaxDotsInALine = 256;
  if (path.empty()) throw UsageError("--config: must not be empty");
  const MappedFile file(path);
  const std::string_view text = file.bytes();
  if (text.size() > kMaxBytes ||
      std::ranges::count(text, '[') + std::ranges::count(text, '{') > kMaxBrackets) {
    throw UsageError("{} is too large for a file of options: the most is {}, with {} brackets",
                     path, byte_size_text(kMaxBytes), kMaxBrackets);
  }
  if (text.find('\0') != std::string_view::npos) {
    throw UsageError("{} is not UTF-8 text: it holds NUL bytes", path);
  }
  std::istringstream lines{std::string(text)};
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    if (!is_utf8(line)) {
      throw UsageError("{}, line {} is not UTF-8 text; save the file as UTF-8", path, number);
    }
    if (std::ranges::count(line, '.') > kMaxDotsInALine) {
      throw UsageError("{}, line {} has more than {} dots", path, number, kMaxDotsInALine);
    }
  }
}

// The value as the command line would give it.
std::string text_of(const Toml& value, const Flag& flag) {
  if (flag.value.type.empty() != value.is_boolean()) {
    fail("{} must {}be true or false", flag.key(), value.is_boolean() ? "not " : "");
  }
  if (value.is_boolean()) return formatted("{}", value.as_boolean());
  if (value.is_integer()) return formatted("{}", value.as_integer());
  if (value.is_floating()) return formatted("{}", value.as_floating());
  if (value.is_array() && flag.value.type == kListType) {
    std::string text;
    for (const Toml& item : value.as_array()) text += text_of(item, flag) + ",";
    return text;
  }
  if (!value.is_string()) fail("{} must be a string or a number", flag.key());
  return value.as_string();
}

// Whether the flag has been given so far, and is not a switch that was turned off.
bool is_on(const CLI::App& app, const Flag& flag) {
  const CLI::Option& option = *app.get_option(flag.name);
  return option.count() > 0 && (!flag.value.type.empty() || option.as<bool>());
}

// A flag that is on and cannot go with this one, or null. CLI11's own `excludes` would count
// --int8=false too.
const Flag* rival_of(const Flag& flag, const Flags& flags, const CLI::App& app) {
  const auto excludes = [](const Flag& one, const Flag& other) {
    return std::ranges::count(one.excludes, other.name) > 0;
  };
  const auto rival = std::ranges::find_if(flags, [&](const Flag& other) {
    return (excludes(flag, other) || excludes(other, flag)) && is_on(app, other);
  });
  return rival == flags.end() ? nullptr : &*rival;
}

// Reads --config with toml11. CLI11's own reader would cut a quoted string at a '#', leave escapes
// as they are, and accept lines that are not TOML.
class OptionsFile final : public CLI::ConfigTOML {
 public:
  explicit OptionsFile(const CLI::App& app) : app_(app) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    const auto path = app_.get_config_ptr()->as<std::string>();
    Toml entries;
    try {
      entries = toml::parse<toml::discard_comments, std::map>(file, path);
    } catch (const std::exception& error) {
      throw UsageError("{} is not valid TOML: {}", path, error.what());
    }

    Options checked;
    const Flags flags = flag_table(checked);
    std::vector<CLI::ConfigItem> result;
    for (const auto& [spelling, value] : entries.as_table()) {
      std::string key = spelling;
      std::ranges::replace(key, '_', '-');
      try {
        const auto flag = std::ranges::find(flags, key, &Flag::key);
        if (flag == flags.end()) fail("{} is not an option", spelling);
        if (!checked.given.insert(key).second) fail("{} is given twice, in two spellings", key);
        const std::string text = text_of(value, *flag);
        flag->set(text);
        const bool switched_off = value.is_boolean() && !value.as_boolean();
        // As --epochs on the command line overrides `steps` in the file.
        const bool overridden = rival_of(*flag, flags, app_) != nullptr;
        if (!switched_off && !overridden) result.push_back({{}, key, {text}});
      } catch (const Error& error) {
        throw UsageError("{}, line {}: {}", path, value.location().line(), error.what());
      }
    }
    return result;
  }

 private:
  const CLI::App& app_;
};

void declare(const Flag& flag, CLI::App& app) {
  CLI::Option* const option = app.add_option(flag.name, flag.help)->group(flag.heading);
  option->type_name(flag.value.type)->default_str(flag.default_text);
  if (flag.value.type.empty()) option->expected(0);
  // The trigger drops an earlier list, so that the last one counts, as with any flag.
  if (flag.value.type == kListType) option->allow_extra_args()->trigger_on_parse();
  if (!flag.needs.empty()) option->needs(flag.needs);
}

// Each value that the flag was given.
std::vector<std::string> values_of(const Flag& flag, const CLI::Option& option) {
  if (option.count() == 0) return {};
  if (flag.value.type.empty()) return {formatted("{}", option.as<bool>())};
  if (flag.value.type == kListType) return {formatted("{}", fmt::join(option.results(), ","))};
  return option.results();
}

}  // namespace

bool parse_options(int argc, const char* const* argv, const Flags& flags, Options& options) {
  CLI::App app("Trains a language model on stepfuse's kernels.", "stepfuse-train");
  app.set_version_flag("--version", formatted("stepfuse-train {}.{}.{}", STEPFUSE_VERSION_MAJOR,
                                              STEPFUSE_VERSION_MINOR, STEPFUSE_VERSION_PATCH));
  app.get_formatter()->column_width(38);
  app.option_defaults()->take_last();
  app.set_config("--config", "", "Read flags from a TOML file; the command line overrides them")
      ->type_name("FILE")
      ->each(check_options_file);
  app.config_formatter(std::make_shared<OptionsFile>(app));
  for (const Flag& flag : flags) declare(flag, app);

  try {
    app.parse(argc, argv);
    for (const Flag& flag : flags) {
      const Flag* const rival = is_on(app, flag) ? rival_of(flag, flags, app) : nullptr;
      if (rival != nullptr) throw UsageError("{} excludes {}", flag.name, rival->name);
      for (const std::string& text : values_of(flag, *app.get_option(flag.name))) {
        flag.set(text);
        options.given.insert(flag.name);
      }
    }
  } catch (const CLI::Success& request) {
    app.exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  options.complete();
  return true;
}

}  // namespace trainer
