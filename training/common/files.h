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

// Writes are not buffered, and a large file is synced as it grows, so that no one call takes long.
class OutputFile : Immovable {
 public:
  // Creates or truncates the file.
  explicit OutputFile(Path path);
  // Writes from `offset` on in a file that exists, and leaves its other bytes as they are.
  OutputFile(Path path, size_t offset);
  ~OutputFile();

  void seek(size_t offset);
  void write(std::string_view bytes);
  // Returns once all that was written is on the disk.
  void sync();

 private:
  Path path_;
  int descriptor_;
  size_t unsynced_bytes_ = 0;
};

// Creates the folder and its parents if need be, and checks that files can be made in it.
void make_writable_folder(const Path& folder);

// Returns once the file is on the disk.
void write_file(const Path& path, std::string_view bytes);

// Gives a folder of synced files its final name, in place of any folder that has it, and returns
// once that is on the disk.
void publish_folder(const Path& finished, const Path& destination);

// Refuses a folder that another process has locked, where the file system has such locks.
class FolderLock : Immovable {
 public:
  explicit FolderLock(const Path& folder);
  ~FolderLock();

 private:
  int descriptor_;
};

}  // namespace trainer
