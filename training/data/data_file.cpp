#include "data/data_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <exception>
#include <vector>

#include "common/error.h"

namespace trainer {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 20U;
constexpr size_t kMostBlocksReadWhole = 4096;
constexpr size_t kSampledBlocks = 1024;
constexpr size_t kBlocksBetweenProgress = 256;

thread_local const DataFile* being_read = nullptr;

size_t divide_up(size_t count, size_t size) { return (count + size - 1) / size; }

}  // namespace

DataFile::DataFile(const Path& path)
    : path_(path), mapping_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) fail_to("read", path, errno);
  modified_ = status.st_mtim;

  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

DataFile::~DataFile() { close(descriptor_); }

// Touching a mapped page that the file no longer has, or that the disk cannot give, raises SIGBUS.
// Zeros take the mapping's place, so that read() gets far enough to report it.
void DataFile::on_bus_error(int number, siginfo_t* cause, void* /*context*/) {
  const std::string_view bytes = being_read != nullptr ? being_read->bytes() : std::string_view();
  const auto* const address = static_cast<const char*>(cause->si_addr);
  if (address >= bytes.begin() && address < bytes.end() &&
      mmap(const_cast<char*>(bytes.data()), bytes.size(), PROT_READ,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED) {
    being_read->unreadable_ = 1;
    return;
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

size_t DataFile::scan_stride() const {
  const size_t blocks = divide_up(bytes().size(), kBlockBytes);
  return blocks <= kMostBlocksReadWhole ? 1 : divide_up(blocks, kSampledBlocks);
}

void DataFile::scan(const Visitor& visit, const std::function<void()>& on_progress) {
  checksum_ = checksum_of_blocks(visit, on_progress);
}

// With pread, since pages that were read through the mapping would stay resident.
Checksum DataFile::checksum_of_blocks(const Visitor& visit,
                                      const std::function<void()>& on_progress) const {
  const size_t spacing = scan_stride() * kBlockBytes;
  const auto size_of = [&](size_t block) {
    return std::min(kBlockBytes, bytes().size() - block * spacing);
  };
  std::vector<Checksum> blocks(divide_up(bytes().size(), spacing));
  std::atomic<bool> whole = true;
  for (size_t first = 0; first < blocks.size() && whole; first += kBlocksBetweenProgress) {
    if (first > 0) on_progress();
    const size_t end = std::min(first + kBlocksBetweenProgress, blocks.size());
#pragma omp parallel for schedule(dynamic) if (end - first > 1)
    for (size_t block = first; block < end; ++block) {
      std::string contents(size_of(block), '\0');
      const auto offset = static_cast<off_t>(block * spacing);
      if (pread(descriptor_, contents.data(), contents.size(), offset) != std::ssize(contents)) {
        whole = false;
      }
      blocks[block].add(contents);
      visit(offset, contents);
    }
  }
  if (!whole) fail("{} was cut short or could not be read while it was in use", path_.string());

  Checksum checksum;
  for (size_t block = 0; block < blocks.size(); ++block)
    checksum.add(blocks[block], size_of(block));
  return checksum;
}

void DataFile::read(const std::function<void()>& work) const {
  std::exception_ptr fault;
  being_read = this;
  try {
    work();
  } catch (...) {
    fault = std::current_exception();
  }
  being_read = nullptr;
  // First, since a change would explain the fault.
  check_unchanged();
  if (fault) std::rethrow_exception(fault);
}

void DataFile::check_unchanged() const {
  struct stat status = {};
  if (unreadable_ != 0 || fstat(descriptor_, &status) != 0 ||
      status.st_size < std::ssize(bytes())) {
    fail("{} was cut short or could not be read while it was in use", path_.string());
  }
  if (status.st_mtim.tv_sec == modified_.tv_sec && status.st_mtim.tv_nsec == modified_.tv_nsec) {
    return;
  }
  // A new time alone is no change: on clusters, users touch files to keep them from being purged.
  if (checksum_of_blocks([](size_t, std::string_view) {}, [] {}).value() != checksum_.value()) {
    fail("{} was changed while it was in use", path_.string());
  }
  modified_ = status.st_mtim;
}

}  // namespace trainer
