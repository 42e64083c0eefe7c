#include "device/profile.h"

#include <algorithm>
#include <utility>

namespace trainer {

Profile::Profile(Device& device, Stream& stream) : device_(device), stream_(stream) { add("", 0); }

void Profile::add(std::string label, double flops) {
  pieces_.push_back({std::move(label), flops, device_.make_event()});
  stream_.record(*pieces_.back().end);
}

std::vector<Profile::Row> Profile::rows() const {
  pieces_.back().end->synchronize();
  std::vector<Row> rows;
  for (size_t i = 1; i < pieces_.size(); ++i) {
    const Piece& piece = pieces_[i];
    auto row = std::find_if(rows.begin(), rows.end(),
                            [&](const Row& known) { return known.label == piece.label; });
    if (row == rows.end()) row = rows.insert(row, Row{.label = piece.label});
    ++row->calls;
    row->milliseconds += piece.end->milliseconds_since(*pieces_[i - 1].end);
    row->flops += piece.flops;
  }
  std::stable_sort(rows.begin(), rows.end(),
                   [](const Row& a, const Row& b) { return a.milliseconds > b.milliseconds; });
  return rows;
}

}  // namespace trainer
