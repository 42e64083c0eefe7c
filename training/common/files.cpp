#include "common/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "common/error.h"

namespace trainer {
namespace {

int open_folder(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to("open", folder, errno);
  return descriptor;
}

}  // namespace

void fail_to(std::string_view action, const Path& path, int error_number) {
  const std::string message = formatted("cannot {} {}: {}", action, path.string(),
                                        std::generic_category().message(error_number));
  if (error_number == ENOENT) throw Error(message);
  throw AccessError(message);
}

MappedFile::MappedFile(const Path& path) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) fail_to("read", path, error.value());
  if (!is_regular_file(status)) fail("cannot read {}: not a regular file", path.string());
  size_ = std::filesystem::file_size(path);
  if (size_ == 0) return;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_to("read", path, errno);
  mapping_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int map_error = errno;
  close(descriptor);
  if (mapping_ == MAP_FAILED) fail_to("map", path, map_error);
}

MappedFile::~MappedFile() {
  if (mapping_ != nullptr) munmap(mapping_, size_);
}

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = (value << 8U) | static_cast<uint8_t>(bytes[i]);
  return value;
}

std::string little_endian_bytes(uint64_t value, size_t count) {
  std::string bytes;
  for (size_t i = 0; i < count; ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

OutputFile::OutputFile(Path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("write", path_, errno);
}

OutputFile::OutputFile(Path path, size_t offset)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_to("write", path_, errno);
  seek(offset);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::seek(size_t offset) {
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0) fail_to("write", path_, errno);
}

void OutputFile::resize(size_t size) {
  if (ftruncate(descriptor_, static_cast<off_t>(size)) != 0) fail_to("write", path_, errno);
}

void OutputFile::write(std::string_view bytes) {
  constexpr size_t kMostUnsyncedBytes = size_t{1} << 30U;
  if (unsynced_bytes_ >= kMostUnsyncedBytes) sync();
  unsynced_bytes_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno != EINTR) {
      fail_to("write", path_, errno);
    }
  }
}

void OutputFile::sync() {
  if (fsync(descriptor_) != 0) fail_to("write", path_, errno);
  unsynced_bytes_ = 0;
}

void make_writable_folder(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail_to("create the folder", folder, error.value());
  if (access(folder.c_str(), W_OK | X_OK) != 0) fail_to("write in", folder, errno);
}

void write_file(const Path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.sync();
}

void sync_folder(const Path& folder) {
  const int descriptor = open_folder(folder);
  const int error_number = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // Some network file systems cannot sync a folder.
  if (error_number != 0 && error_number != EINVAL) fail_to("write", folder, error_number);
}

void publish_folder(const Path& finished, const Path& destination) {
  sync_folder(finished);
  std::filesystem::rename(finished, destination);
  sync_folder(destination.parent_path());
}

bool is_taken(const Path& path) {
  std::error_code absent;
  return exists(symlink_status(path, absent));
}

Path unused_path(const Path& path, std::string_view suffix) {
  Path unused = formatted("{}{}", path.string(), suffix);
  for (int number = 2; is_taken(unused); ++number) {
    unused = formatted("{}.{}{}", path.string(), number, suffix);
  }
  return unused;
}

Path set_aside(const Path& path, std::string_view suffix) {
  Path aside = unused_path(path, suffix);
  std::filesystem::rename(path, aside);
  return aside;
}

WriteLock::WriteLock(const Path& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_to("open", path, errno);
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    fail("another run is writing to {}", path.string());
  }
}

WriteLock::~WriteLock() { close(descriptor_); }

}  // namespace trainer
