// Collectives for CPU ranks. MPI only moves bytes, since it has no BF16 and promises no order for
// its sums. They go a piece at a time, which bounds the scratch memory and keeps counts in an int.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "distributed/backends.h"
#include "distributed/world.h"

namespace trainer {
namespace {

// Small enough to stay in cache, and for even the tiny model's blocks to take several pieces.
constexpr size_t kScratchBytes = size_t{256} << 10U;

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
void sum_parts(const char* parts, size_t ranks, size_t part_bytes, char* sums) {
  for (size_t offset = 0; offset < part_bytes; offset += sizeof(Element)) {
    Element element{};
    float sum = 0;
    for (size_t rank = 0; rank < ranks; ++rank) {
      std::memcpy(&element, parts + rank * part_bytes + offset, sizeof element);
      sum += widened(element);
    }
    store(sum, element);
    std::memcpy(sums + offset, &element, sizeof element);
  }
}

char* bytes_of(const Tensor& tensor) { return static_cast<char*>(tensor.data); }

class HostCollectives final : public Collectives {
 public:
  explicit HostCollectives(Team& team)
      : world_(team.world()),
        ranks_(team.placement().ranks),
        piece_bytes_(aligned_size(kScratchBytes / ranks_)),
        outgoing_(ranks_ * piece_bytes_),
        incoming_(ranks_ * piece_bytes_) {}

  void all_gather(const Tensor& shard, const Tensor& whole, Stream& /*stream*/) override {
    for_each_piece(shard, [&](size_t offset, size_t bytes) {
      world_.all_gather(bytes_of(shard) + offset, incoming_.data(), bytes);
      for (size_t rank = 0; rank < ranks_; ++rank) {
        std::memcpy(bytes_of(whole) + rank * shard.bytes() + offset, &incoming_[rank * bytes],
                    bytes);
      }
    });
  }

  void reduce_scatter(const Tensor& whole, const Tensor& shard, Stream& /*stream*/) override {
    for_each_piece(shard, [&](size_t offset, size_t bytes) {
      for (size_t rank = 0; rank < ranks_; ++rank) {
        std::memcpy(&outgoing_[rank * bytes], bytes_of(whole) + rank * shard.bytes() + offset,
                    bytes);
      }
      world_.all_to_all(outgoing_.data(), incoming_.data(), bytes);
      sum_incoming(shard, offset, bytes);
    });
  }

  void all_reduce(const Tensor& values, Stream& /*stream*/) override {
    for_each_piece(values, [&](size_t offset, size_t bytes) {
      world_.all_gather(bytes_of(values) + offset, incoming_.data(), bytes);
      sum_incoming(values, offset, bytes);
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

  void sum_incoming(const Tensor& sums, size_t offset, size_t bytes) const {
    const auto sum = sums.dtype == kBF16 ? sum_parts<BFloat16Bits> : sum_parts<float>;
    sum(incoming_.data(), ranks_, bytes, bytes_of(sums) + offset);
  }

  World& world_;
  size_t ranks_;
  size_t piece_bytes_;
  std::vector<char> outgoing_;
  std::vector<char> incoming_;
};

}  // namespace

std::unique_ptr<Collectives> open_host_collectives(Team& team) {
  return std::make_unique<HostCollectives>(team);
}

}  // namespace trainer
