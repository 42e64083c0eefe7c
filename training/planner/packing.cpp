#include "planner/packing.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace trainer {
namespace {

// Buffers with the greater priority are placed first.
using Priority = std::pair<double, double> (*)(const Lifetime&);

double size_of(const Lifetime& lifetime) { return static_cast<double>(lifetime.bytes); }
double span_of(const Lifetime& lifetime) {
  return static_cast<double>(lifetime.end - lifetime.begin);
}

std::pair<double, double> largest_first(const Lifetime& lifetime) {
  return {size_of(lifetime), span_of(lifetime)};
}
std::pair<double, double> largest_area_first(const Lifetime& lifetime) {
  return {size_of(lifetime) * span_of(lifetime), 0};
}
// Nested lifetimes then stack with no gaps, as activations do.
std::pair<double, double> last_released_first(const Lifetime& lifetime) {
  return {static_cast<double>(lifetime.end), 0};
}

// Puts each buffer at the lowest offset where it meets none of those placed before it.
Packing pack_greedily(const std::vector<Lifetime>& lifetimes, Priority priority) {
  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t left, size_t right) {
    return priority(lifetimes[left]) > priority(lifetimes[right]);
  });

  struct Placed {
    size_t offset;
    Lifetime lifetime;
  };
  std::vector<Placed> by_offset;
  Packing packing{.offsets = std::vector<size_t>(lifetimes.size())};
  for (const size_t index : order) {
    const Lifetime& buffer = lifetimes[index];
    size_t offset = 0;
    for (const Placed& other : by_offset) {
      if (other.offset >= offset + buffer.bytes) break;
      if (other.lifetime.begin < buffer.end && buffer.begin < other.lifetime.end) {
        offset = std::max(offset, other.offset + other.lifetime.bytes);
      }
    }
    const auto above =
        std::partition_point(by_offset.begin(), by_offset.end(),
                             [&](const Placed& other) { return other.offset <= offset; });
    by_offset.insert(above, {offset, buffer});
    packing.offsets[index] = offset;
    packing.bytes = std::max(packing.bytes, offset + buffer.bytes);
  }
  return packing;
}

}  // namespace

Packing pack(const std::vector<Lifetime>& lifetimes) {
  Packing best = pack_greedily(lifetimes, largest_first);
  for (const Priority priority : {largest_area_first, last_released_first}) {
    Packing candidate = pack_greedily(lifetimes, priority);
    if (candidate.bytes < best.bytes) best = std::move(candidate);
  }
  return best;
}

}  // namespace trainer
