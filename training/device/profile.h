#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/device.h"

namespace trainer {

// Where a stretch of a stream's time goes. One event follows each piece of work, so a piece is also
// charged with any wait before it.
class Profile {
 public:
  struct Row {
    std::string label;
    int64_t calls = 0;
    double milliseconds = 0;
    double flops = 0;  // 0 where they are not counted
  };

  // Starts at this point of the stream.
  Profile(Device& device, Stream& stream);

  // Call it straight after queueing the piece.
  void add(std::string label, double flops);

  // Waits for the work. Pieces of one label are added up, and the slowest comes first.
  [[nodiscard]] std::vector<Row> rows() const;

 private:
  struct Piece {
    std::string label;
    double flops;
    std::unique_ptr<Event> end;
  };

  Device& device_;
  Stream& stream_;
  std::vector<Piece> pieces_;  // the first is only the start
};

}  // namespace trainer
