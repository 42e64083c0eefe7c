// Files whose every failure is an Error that names the path and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>

#include "common/immovable.h"

namespace trainer {

using Path = std::filesystem::path;

// A whole file, mapped read-only. It may be larger than memory.
class MappedFile : Immovable {
 public:
  explicit MappedFile(const Path& path);
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return {static_cast<char*>(mapping_), size_}; }

 private:
  void* mapping_ = nullptr;
  size_t size_ = 0;
};

// The unsigned number that up to 8 bytes of a file hold.
uint64_t little_endian(std::string_view bytes);

// Creates or truncates a file. Writes are not buffered.
class OutputFile : Immovable {
 public:
  explicit OutputFile(Path path);
  ~OutputFile();

  void write(std::string_view bytes);
  // Returns once all that was written is on the disk.
  void sync();

 private:
  Path path_;
  int descriptor_;
};

// Creates the folder and its parents if need be, and checks that files can be made in it.
void make_writable_folder(const Path& folder);

}  // namespace trainer
