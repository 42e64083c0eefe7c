// A file that is read throughout a run, and that someone else may change meanwhile.
#pragma once

#include <sys/stat.h>

#include <csignal>
#include <functional>
#include <string_view>

#include "common/checksum.h"
#include "common/files.h"

namespace trainer {

class DataFile : Immovable {
 public:
  // Called from several threads, with a block's place in the file and its bytes.
  using Visitor = std::function<void(size_t, std::string_view)>;

  explicit DataFile(const Path& path);
  ~DataFile();

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] std::string_view bytes() const { return mapping_.bytes(); }

  // A scan reads every nth block, to keep start-up short. n is 1 for a file of up to 4 GiB.
  [[nodiscard]] size_t scan_stride() const;
  // Call it once, before read(). `on_progress` is called between parts of a large file.
  void scan(const Visitor& visit, const std::function<void()>& on_progress);
  // Of the blocks that the scan read.
  [[nodiscard]] const Checksum& checksum() const { return checksum_; }

  // Runs `work`, which reads bytes(). Throws an Error if they are no longer those of the scan.
  void read(const std::function<void()>& work) const;

 private:
  static void on_bus_error(int number, siginfo_t* cause, void* context);

  Checksum checksum_of_blocks(const Visitor& visit, const std::function<void()>& on_progress) const;
  void check_unchanged() const;

  Path path_;
  MappedFile mapping_;
  int descriptor_;
  Checksum checksum_;
  mutable timespec modified_{};
  mutable volatile std::sig_atomic_t unreadable_ = 0;
};

}  // namespace trainer
