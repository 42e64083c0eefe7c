#include "data/best_fit.h"

#include <algorithm>
#include <set>
#include <utility>

namespace trainer {

BestFit::BestFit(const std::vector<Extent>& documents, int64_t seq_len) : seq_len_(seq_len) {
  std::vector<Extent> pieces;
  for (const Extent& document : documents) {
    const int64_t inputs = document.count - 1;
    const int64_t rest = inputs % seq_len;
    if (inputs > rest) whole_.push_back({document.first, inputs - rest});
    if (rest > 0) pieces.push_back({document.first + inputs - rest, rest});
    whole_sequences_ += inputs / seq_len;
  }
  std::stable_sort(pieces.begin(), pieces.end(),
                   [](const Extent& a, const Extent& b) { return a.count > b.count; });

  std::set<std::pair<int64_t, size_t>> rooms;  // a sequence's free space, and its index
  for (const Extent& piece : pieces) {
    auto room = rooms.lower_bound({piece.count, 0});
    if (room == rooms.end()) {
      room = rooms.emplace(seq_len, shared_.size()).first;
      shared_.emplace_back();
    }
    auto node = rooms.extract(room);
    shared_[node.value().second].push_back(piece);
    node.value().first -= piece.count;
    rooms.insert(std::move(node));
  }
}

std::vector<Extent> BestFit::sequence(int64_t index) const {
  for (const Extent& run : whole_) {
    if (index * seq_len_ < run.count) return {{run.first + index * seq_len_, seq_len_}};
    index -= run.count / seq_len_;
  }
  return shared_.at(index);
}

}  // namespace trainer
