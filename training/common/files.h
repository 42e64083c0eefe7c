// Files whose every failure is an Error that names the path and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "common/immovable.h"

namespace trainer {

using Path = std::filesystem::path;

// An AccessError, unless the file is missing.
[[noreturn]] void fail_to(std::string_view action, const Path& path, int error_number);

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
// The reverse.
std::string little_endian_bytes(uint64_t value, size_t count);

// Writes are not buffered, and a large file is synced as it grows, so that no one call takes long.
class OutputFile : Immovable {
 public:
  // Creates or truncates the file.
  explicit OutputFile(Path path);
  // Writes from `offset` on in a file that exists, and leaves its other bytes as they are.
  OutputFile(Path path, size_t offset);
  ~OutputFile();

  void seek(size_t offset);
  void resize(size_t size);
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

// Returns once the folder's list of names is on the disk.
void sync_folder(const Path& folder);

// Gives a folder of synced files its final name, and returns once that is on the disk. It replaces
// nothing but an empty folder.
void publish_folder(const Path& finished, const Path& destination);

// Whether anything has this name, a broken link included.
bool is_taken(const Path& path);

// The path with the suffix, and with a number between them if that name is taken.
Path unused_path(const Path& path, std::string_view suffix);

// Renames a file or a folder to such a name, and returns it.
Path set_aside(const Path& path, std::string_view suffix);

// Refuses a file or a folder that another process has locked, where the file system has such locks.
class WriteLock : Immovable {
 public:
  explicit WriteLock(const Path& path);
  ~WriteLock();

 private:
  int descriptor_;
};

}  // namespace trainer
