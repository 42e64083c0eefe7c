#include "distributed/collectives.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace trainer {
namespace {

// Each piece costs a round trip. This much stays in cache, and splits even a tiny model's block.
constexpr size_t kScratchBytes = size_t{512} << 10U;

using BFloat16Bits = uint16_t;

float widened(float value) { return value; }
float widened(BFloat16Bits bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }

void store(float value, float& destination) { destination = value; }
// To nearest, ties to even.
void store(float value, BFloat16Bits& destination) {
  constexpr BFloat16Bits kNan = 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  destination = std::isnan(value) ? kNan : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
}

// In fp32 and in the order of the ranks, rounding once.
template <class Element>
void sum_parts(const std::vector<std::string>& parts, char* sums) {
  const size_t bytes = parts[0].size();
  for (size_t offset = 0; offset < bytes; offset += sizeof(Element)) {
    Element element{};
    float sum = 0;
    for (const std::string& part : parts) {
      std::memcpy(&element, &part[offset], sizeof element);
      sum += widened(element);
    }
    store(sum, element);
    std::memcpy(sums + offset, &element, sizeof element);
  }
}

char* bytes_of(const Tensor& tensor) { return static_cast<char*>(tensor.data); }

// CPU ranks' tensors go over the team's connections a piece at a time, which bounds scratch memory.
class HostCollectives final : public Collectives {
 public:
  explicit HostCollectives(Team& team)
      : team_(team),
        ranks_(team.placement().ranks),
        piece_bytes_(aligned_size(kScratchBytes / ranks_)) {}

  void all_gather(const Tensor& shard, const Tensor& whole, Stream& /*stream*/) override {
    for_each_piece(shard, [&](size_t offset, size_t bytes) {
      const std::vector<std::string> parts = team_.exchange({bytes_of(shard) + offset, bytes});
      for (size_t rank = 0; rank < ranks_; ++rank) {
        parts[rank].copy(bytes_of(whole) + rank * shard.bytes() + offset, bytes);
      }
    });
  }

  void reduce_scatter(const Tensor& whole, const Tensor& shard, Stream& /*stream*/) override {
    for_each_piece(shard, [&](size_t offset, size_t bytes) {
      std::string parts;
      for (size_t rank = 0; rank < ranks_; ++rank) {
        parts.append(bytes_of(whole) + rank * shard.bytes() + offset, bytes);
      }
      sum(team_.all_to_all(parts), shard, offset, bytes);
    });
  }

  void all_reduce(const Tensor& values, Stream& /*stream*/) override {
    for_each_piece(values, [&](size_t offset, size_t bytes) {
      sum(team_.exchange({bytes_of(values) + offset, bytes}), values, offset, bytes);
    });
  }

 private:
  template <class Visit>
  void for_each_piece(const Tensor& tensor, const Visit& visit) const {
    const size_t total = tensor.bytes();
    for (size_t offset = 0; offset < total; offset += piece_bytes_) {
      visit(offset, std::min(piece_bytes_, total - offset));
    }
  }

  static void sum(std::vector<std::string> parts, const Tensor& sums, size_t offset, size_t bytes) {
    // The parts come from the network, so their sizes are not trusted.
    for (std::string& part : parts) part.resize(bytes);
    const auto add = sums.dtype == kBF16 ? sum_parts<BFloat16Bits> : sum_parts<float>;
    add(parts, bytes_of(sums) + offset);
  }

  Team& team_;
  size_t ranks_;
  size_t piece_bytes_;
};

// Plays rank 0. Every part of a result is a copy of real values, so the step's numbers stay finite
// and the optimizer does its work, though they mean nothing.
class ProjectedCollectives final : public Collectives {
 public:
  void all_gather(const Tensor& shard, const Tensor& whole, Stream& stream) override {
    for (size_t offset = 0; offset < whole.bytes(); offset += shard.bytes()) {
      copy(static_cast<char*>(whole.data) + offset, shard.data, shard.bytes(), stream);
    }
  }
  void reduce_scatter(const Tensor& whole, const Tensor& shard, Stream& stream) override {
    for (size_t end = whole.bytes(); end > 0; end -= shard.bytes()) {
      copy(shard.data, static_cast<char*>(whole.data) + end - shard.bytes(), shard.bytes(), stream);
    }
  }
  void all_reduce(const Tensor& /*values*/, Stream& /*stream*/) override {}

 private:
  // A shard may be a part of its whole.
  static void copy(void* destination, const void* source, size_t bytes, Stream& stream) {
    if (destination != source) stream.copy(destination, source, bytes);
  }
};

}  // namespace

std::unique_ptr<Collectives> open_collectives(Team& team, stepfuse_backend backend) {
  if (backend == STEPFUSE_BACKEND_CUDA) return open_nccl_collectives(team);
  return std::make_unique<HostCollectives>(team);
}

std::unique_ptr<Collectives> projected_collectives() {
  return std::make_unique<ProjectedCollectives>();
}

}  // namespace trainer
