#include "common/checksum.h"

#include <zlib.h>

#include <algorithm>
#include <vector>

#include "common/text.h"

namespace trainer {

Checksum& Checksum::add(std::string_view bytes) {
  // To zlib, a null pointer means "start again".
  if (bytes.empty()) return *this;
  const void* const data = bytes.data();
  value_ = static_cast<uint32_t>(crc32_z(value_, static_cast<const Bytef*>(data), bytes.size()));
  return *this;
}

Checksum& Checksum::add_in_parallel(std::string_view bytes) {
  constexpr size_t kPartBytes = size_t{1} << 20U;
  const auto part = [&](size_t index) { return bytes.substr(index * kPartBytes, kPartBytes); };
  std::vector<Checksum> parts((bytes.size() + kPartBytes - 1) / kPartBytes);
#pragma omp parallel for if (parts.size() > 1)
  for (size_t index = 0; index < parts.size(); ++index) parts[index].add(part(index));
  for (size_t index = 0; index < parts.size(); ++index) add(parts[index], part(index).size());
  return *this;
}

Checksum& Checksum::add(const Checksum& part, size_t size) {
  value_ = static_cast<uint32_t>(crc32_combine(value_, part.value_, static_cast<z_off_t>(size)));
  return *this;
}

std::string Checksum::text() const { return formatted("{:08x}", value_); }

std::string fingerprint(std::string_view bytes) {
  constexpr size_t kSamples = 64;
  constexpr size_t kSampleBytes = size_t{64} << 10U;
  const size_t stride = std::max(kSampleBytes, bytes.size() / kSamples);
  Checksum checksum;
  for (size_t offset = 0; offset < bytes.size(); offset += stride) {
    checksum.add(bytes.substr(offset, kSampleBytes));
  }
  return formatted("{} bytes with fingerprint {}", bytes.size(), checksum.text());
}

}  // namespace trainer
