#include "step/advice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>

namespace trainer {
namespace {

constexpr int64_t kUsualRank = 16;

// A run whose flags are changed one after another, until it fits.
class Trial {
 public:
  Trial(const StepSettings& settings, const MemoryLimits& limits, const InitialWeights& weights)
      : settings_(settings), limits_(limits), weights_(weights), needed_bytes_(measure()) {}

  [[nodiscard]] bool fits() const { return needed_bytes_ <= limits_.budget_bytes; }
  [[nodiscard]] size_t needed_bytes() const { return needed_bytes_; }

  [[nodiscard]] std::string flags() const {
    std::vector<std::string> words;
    words.reserve(changes_.size());
    for (const auto& [flag, value] : changes_)
      words.push_back(value.empty() ? flag : formatted("{} {}", flag, value));
    return formatted("{}", fmt::join(words, " "));
  }

  // What trains the same parameters on the same batch, the least painful first.
  Trial& economize() {
    if (limits_.recompute) attempt("--recompute", "auto", [&] { limits_.recompute.reset(); });
    attempt("--keep-gathered", "off", [&] { limits_.keep_gathered = false; });
    attempt("--optimizer-state", "bf16", [&] { limits_.state_dtype = kBF16; });
    attempt("--dtype", "bf16", [&] { settings_.dtype = kBF16; });
    attempt("--grad-accum-dtype", "bf16", [&] { limits_.accumulator_dtype = kBF16; });
    return *this;
  }

  Trial& shrink_batch() {
    halve("--batch-size", &BatchShape::batch_size);
    attempt("--grad-accum", "1", [&] { settings_.batch.micro_batches = 1; });
    halve("--seq-len", &BatchShape::seq_len);
    return *this;
  }

  Trial& quantize_moments() {
    attempt("--optimizer-state", "int8", [&] { limits_.state_dtype = kI8; });
    return *this;
  }

  Trial& train_adapters() {
    if (!settings_.lora) {
      if (limits_.fixed_flags.contains("--lora-rank")) return *this;
      // LoRA refuses these.
      if (settings_.precision->make_lora_linear == nullptr) {
        changes_[formatted("{}=false", settings_.precision->flag)] = "";
        settings_.precision = &kDense;
      }
      if (limits_.state_dtype.value_or(kF32) != kF32) changes_["--optimizer-state"] = "auto";
      if (limits_.accumulator_dtype == kBF16) changes_["--grad-accum-dtype"] = "auto";
      if (settings_.reduce_dtype == kBF16) changes_["--reduce-dtype"] = "auto";
      // Not an attempt: where activations take most of the memory, it helps only with what follows.
      changes_["--lora-rank"] = std::to_string(kUsualRank);
      settings_.lora = LoraSpec{.rank = kUsualRank};
      needed_bytes_ = measure();
    }
    economize();
    attempt(kInt8.flag, "", [&] { settings_.precision = &kInt8; });
    return *this;
  }

  Trial& shrink_adapters() {
    const int64_t given = settings_.lora.value_or(LoraSpec()).rank;
    for (int64_t rank = given / 2; rank >= kUsualRank; rank /= 2)
      attempt("--lora-rank", std::to_string(rank), [&] { settings_.lora->rank = rank; });
    return *this;
  }

  Trial& add_ranks() {
    constexpr int kMostFactor = 64;
    const int first = settings_.ranks;
    for (int factor = 2; factor <= kMostFactor; factor *= 2)
      attempt("--ranks", std::to_string(first * factor), [&] { settings_.ranks = first * factor; });
    return *this;
  }

 private:
  [[nodiscard]] size_t measure() const {
    AttentionRequest request = settings_.attention_request();
    if (auto& bounds = request.shape.documents)
      bounds->longest = std::min(bounds->longest, request.shape.seq);
    return closest_fit(settings_, limits_, Attention(request), weights_).plan.total_bytes();
  }

  // Keeps a change only if it is needed and saves memory.
  void attempt(const std::string& flag, const std::string& value,
               const std::function<void()>& change) {
    if (fits() || limits_.fixed_flags.contains(flag)) return;
    const auto before = std::pair(settings_, limits_);
    change();
    if (const size_t bytes = measure(); bytes < needed_bytes_) {
      needed_bytes_ = bytes;
      changes_[flag] = value;
    } else {
      std::tie(settings_, limits_) = before;
    }
  }

  void halve(const std::string& flag, int64_t BatchShape::*field) {
    for (int64_t size = settings_.batch.*field / 2; size >= 1; size /= 2) {
      BatchShape smaller = settings_.batch;
      smaller.*field = size;
      if (smaller.micro_batch_tokens() % settings_.precision->size_multiple != 0) continue;
      attempt(flag, std::to_string(size), [&] { settings_.batch.*field = size; });
    }
  }

  StepSettings settings_;
  MemoryLimits limits_;
  const InitialWeights& weights_;
  size_t needed_bytes_;
  std::map<std::string, std::string> changes_;  // a switch has no value
};

}  // namespace

std::string advice_to_fit(const StepSettings& settings, const MemoryLimits& limits,
                          const InitialWeights& weights) {
  const Trial given(settings, limits, weights);
  // Only the real attention's workspace, above its bound, stands in the way.
  if (given.fits()) return "Lower --batch-size or --seq-len.";

  const Trial thrifty = Trial(given).economize();
  if (thrifty.fits()) return "It would fit with " + thrifty.flags();
  std::vector<std::string> ways;
  size_t least_bytes = given.needed_bytes();
  for (const Trial& trial :
       {Trial(thrifty).shrink_batch(), Trial(thrifty).quantize_moments().shrink_batch(),
        Trial(given).shrink_adapters().train_adapters().shrink_batch(),
        Trial(thrifty).add_ranks()}) {
    least_bytes = std::min(least_bytes, trial.needed_bytes());
    if (trial.fits() && std::ranges::find(ways, trial.flags()) == ways.end())
      ways.push_back(trial.flags());
  }
  if (!ways.empty()) return formatted("It would fit with {}", fmt::join(ways, " or with "));
  return formatted("No flag helps enough: this model takes {} even for the smallest step.",
                   byte_size_text(least_bytes));
}

}  // namespace trainer
