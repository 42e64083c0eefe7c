#include <algorithm>

#include "cuda/sum.cuh"
#include "ops/optimizer/sum_squares/op.h"

namespace stepfuse {
namespace {

template <class T>
struct PacketSquares {
  const cuda::Packet* packets;

  __device__ std::array<float, 1> operator()(int64_t packet) const {
    const auto values = cuda::unpack<T>(packets[packet]);
    float sum = 0;
    cuda::unrolled<cuda::kLanes<T>>([&](int i) { sum += values[i] * values[i]; });
    return {sum};
  }
};

// Adds the few elements before and after the aligned packets.
struct FinishWithEnds {
  SumSquares op;
  int64_t packets_begin;
  int64_t packets_end;

  __device__ void operator()(const std::array<double, 1>& packet_sum) const {
    double sum = packet_sum[0];
    const auto add = [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) sum += op.x.get(i) * op.x.get(i);
    };
    add(0, packets_begin);
    add(packets_end, op.count);
    op.write(sum);
  }
};

}  // namespace

void run(CudaCall call, const SumSquares& op) {
  double* partials = cuda::take_sum_partials(call.workspace, op.count, 1);
  dispatch_float(op.x.dtype, [&]<class T>(T) {
    const int64_t unaligned =
        -reinterpret_cast<uintptr_t>(op.x.data) % sizeof(cuda::Packet) / sizeof(T);
    const int64_t begin = std::min(unaligned, op.count);
    const int64_t packets = (op.count - begin) / cuda::kLanes<T>;
    cuda::sum<1>(call, packets, partials,
                 PacketSquares<T>{static_cast<const cuda::Packet*>(op.x.from(begin).data)},
                 FinishWithEnds{op, begin, begin + packets * cuda::kLanes<T>});
  });
}

}  // namespace stepfuse
