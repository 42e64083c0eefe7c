#include "common/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "common/error.h"

namespace trainer {
namespace {

[[noreturn]] void fail_to(std::string_view action, const Path& path, int error_number) {
  fail("cannot {} {}: {}", action, path.string(), std::generic_category().message(error_number));
}

}  // namespace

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

OutputFile::OutputFile(Path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("write", path_, errno);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(std::string_view bytes) {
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
}

void make_writable_folder(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail_to("create the folder", folder, error.value());
  if (access(folder.c_str(), W_OK | X_OK) != 0) fail_to("write in", folder, errno);
}

}  // namespace trainer
