// Reading the cosines and sines of a lane's pairs from the tables.
#pragma once

#include "ops/rope/rotary.cuh"

namespace stepfuse::cuda {

enum class TableForm {
  kPlain,           // a column a pair and no sections, for kernels with no register to spare
  kPairs,           // a column a pair
  kFullWidth,       // a column a channel
  kFullWidth16Bit,  // the same in aligned packets of BF16 or F16, as transformers has them
};

template <TableForm kForm, class T, bool kAligned>
class AngleReader {
 public:
  __device__ __forceinline__ AngleReader(const HeadLane<T, kAligned>& lane, Token token)
      : lane_(lane), rotary_(lane.teams().rotary), token_(token), row_(rotary_.table_row(token)) {}

  __device__ __forceinline__ Angles of_pairs(Direction direction) const {
    Angles angles = read([&](int i) { return lane_.pair(i); });
    if (direction == Direction::kBackward) angles.sin = negated(angles.sin);
    return angles;
  }

  __device__ __forceinline__ ChannelAngles of_channels(Direction direction) const {
    // Adjacent channels come by the packet, in which case they are sorted into pairs afterwards.
    const bool mixed = kAligned && rotary_.interleaved && has_packets();
    const auto column = [&](int half, int i) {
      if (mixed) return lane_.channel(half * kLanePairs + i);
      return rotary_.interleaved ? 2 * lane_.pair(i) + half
                                 : lane_.pair(i) + half * lane_.rotary_pairs();
    };
    const auto side = [&](int half) { return read([&](int i) { return column(half, i); }); };
    ChannelAngles angles = kForm == TableForm::kFullWidth16Bit
                               ? read_packets(column(0, 0), column(1, 0))
                               : ChannelAngles{side(0), side(1)};
    if (mixed) {
      unzip(angles.u.cos, angles.v.cos);
      unzip(angles.u.sin, angles.v.sin);
    }
    if (direction == Direction::kForward) return angles;
    return {{angles.u.cos, negated(angles.v.sin)}, {angles.v.cos, negated(angles.u.sin)}};
  }

 private:
  using Run = Floats<kLanePairs>;

  __device__ bool has_packets() const {
    return kAligned && (lane_.teams().tables == TableAccess::kPackets || is_complex());
  }
  __device__ bool is_defined() const { return row_ >= 0 && lane_.turns(0); }
  __device__ bool is_complex() const {
    return kForm == TableForm::kPairs && lane_.teams().tables == TableAccess::kComplex;
  }

  __device__ __forceinline__ static Angles undefined() {
    const auto values = generate<kLanePairs>([](int) { return kNaN; });
    return {values, values};
  }

  __device__ __forceinline__ static Run negated(const Run& values) {
    return generate<kLanePairs>([&](int i) { return -values[i]; });
  }

  // Makes the first run hold the even places of the two, and the second the odd.
  __device__ __forceinline__ static void unzip(Run& first, Run& second) {
    const std::array both{first, second};
    const auto at = [&](int place) { return both[place / kLanePairs][place % kLanePairs]; };
    first = generate<kLanePairs>([&](int i) { return at(2 * i); });
    second = generate<kLanePairs>([&](int i) { return at(2 * i + 1); });
  }

  // The row that the lane's first pair reads.
  __device__ __forceinline__ Values first_row(const Table& table) const {
    if (kForm == TableForm::kPlain) return table.at(token_.batch, row_);
    return rotary_.row_for(table, token_, row_, lane_.pair(0));
  }

  __device__ __forceinline__ static Packet packet(const Values& row, int column) {
    return *reinterpret_cast<const Packet*>(static_cast<const BF16*>(row.data) + column);
  }

  // All four loads come before any is widened. Two reads in a row would take a fifth longer.
  __device__ __forceinline__ ChannelAngles read_packets(int u, int v) const {
    if (!is_defined()) return {undefined(), undefined()};
    const Values cos = first_row(rotary_.cos);
    const Values sin = first_row(rotary_.sin);
    const std::array packets{packet(cos, u), packet(sin, u), packet(cos, v), packet(sin, v)};
    const auto widened = [&]<class Stored>(Stored) {
      return ChannelAngles{{unpack<Stored>(packets[0]), unpack<Stored>(packets[1])},
                           {unpack<Stored>(packets[2]), unpack<Stored>(packets[3])}};
    };
    return cos.dtype == DType::kF16 ? widened(F16()) : widened(BF16());
  }

  // The entries in column(i), each from the plane of the lane's i-th pair.
  template <class Column>
  __device__ __forceinline__ Angles read(const Column& column) const {
    if (!is_defined()) return undefined();
    const Values cos = first_row(rotary_.cos);
    const Values sin = first_row(rotary_.sin);
    // Both loads go in one branch, or the second would wait for the first to be widened.
    if (!has_packets()) {
      const auto gather = [&](const Table& table, Values first) {
        // Or a looping kernel would keep this rare path's sixteen offsets, and spill for them.
        asm volatile("" : "+l"(first.stride));
        return generate<kLanePairs>([&](int i) {
          if (!lane_.turns(i)) return 0.0F;
          if (kForm == TableForm::kPlain) return first.get(column(i));
          return rotary_.row_for(table, token_, row_, lane_.pair(i)).get(column(i));
        });
      };
      return {gather(rotary_.cos, cos), gather(rotary_.sin, sin)};
    }
    const auto floats = [](const Values& row, int first) {
      return load_parameter<BF16>({row.data, DType::kF32}, first);
    };
    if (is_complex()) {
      Angles angles{floats(cos, 2 * column(0)), floats(cos, 2 * column(0) + kLanePairs)};
      unzip(angles.cos, angles.sin);
      return angles;
    }
    if (cos.dtype == DType::kF32) return {floats(cos, column(0)), floats(sin, column(0))};
    const std::array packets{packet(cos, column(0)), packet(sin, column(0))};
    if (cos.dtype == DType::kF16) return {unpack<F16>(packets[0]), unpack<F16>(packets[1])};
    return {unpack<BF16>(packets[0]), unpack<BF16>(packets[1])};
  }

  const HeadLane<T, kAligned>& lane_;
  const Rotary& rotary_;
  Token token_;
  int64_t row_;
};

// Angles, or from full-width tables ChannelAngles.
template <TableForm kForm = TableForm::kPlain, class T, bool kAligned>
__device__ __forceinline__ auto read_angles(const HeadLane<T, kAligned>& lane, Token token,
                                            Direction direction) {
  const AngleReader<kForm, T, kAligned> reader(lane, token);
  if constexpr (kForm == TableForm::kFullWidth || kForm == TableForm::kFullWidth16Bit) {
    return reader.of_channels(direction);
  } else {
    return reader.of_pairs(direction);
  }
}

}  // namespace stepfuse::cuda
