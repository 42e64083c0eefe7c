#include "model/attention/trial.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/hash.h"
#include "device/basic.h"
#include "model/attention/plain_attention.h"
#include "planner/planned_arena.h"
#include "planner/recording_arena.h"

namespace trainer {
namespace {

constexpr int64_t kTile = 128;
// One more than any sequence has, so that cuDNN meets empty ones too.
constexpr int64_t kDocumentsPerSequence = 5;

// A right kernel rounds the probabilities, the output and the gradients to bf16, which leaves a
// token off by a few roundoffs. A wrong mask or layout leaves some token off by about its own size,
// or 256 of them. This is in between, by ratio.
constexpr double kBF16Roundoff = 1.0 / 256;
constexpr double kTolerance = 32 * kBF16Roundoff;

using Values = std::vector<float>;

int64_t tokens_of(const AttentionShape& shape) { return shape.batch * shape.seq; }
int64_t out_width(const AttentionShape& shape) { return shape.heads * shape.head_dim; }
int64_t kv_width(const AttentionShape& shape) { return shape.kv_heads * shape.head_dim; }
int64_t qkv_width(const AttentionShape& shape) { return out_width(shape) + 2 * kv_width(shape); }

// Multiples of 1/64 from -2 to 2, which bf16 holds exactly.
Values random_values(int64_t count, uint64_t key) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(keyed_hash(key, i) % 257) / 64 - 2;
  }
  return values;
}

// Documents that start inside tiles, among them one of a single token and one longer than a tile.
std::vector<int64_t> document_positions(const AttentionShape& shape) {
  std::vector<int64_t> positions;
  for (int64_t row = 0; row < shape.batch; ++row) {
    const int64_t single = shape.seq / 8 + 1 + 2 * row;
    for (int64_t token = 0; token < shape.seq; ++token) {
      const bool starts =
          token == 0 || token == single || token == single + 1 || token == shape.seq * 7 / 8;
      positions.push_back(starts ? 0 : positions.back() + 1);
    }
  }
  return positions;
}

// Both passes of one attention, with the host's side of them.
class Passes {
 public:
  Passes(const Attention& attention, DType dtype)
      : attention_(attention),
        shape_(attention.shape()),
        dtype_(dtype),
        qkv_(random_values(tokens_of(shape_) * qkv_width(shape_), 1)),
        dout_(random_values(tokens_of(shape_) * out_width(shape_), 2)),
        index_(attention.index_size()),
        out_(dout_.size()),
        dqkv_(qkv_.size()) {
    if (shape_.documents) attention.write_index(document_positions(shape_), index_);
  }

  void run(stepfuse_backend backend, Device& device) {
    RecordingArena recording;
    Executor dry(backend, recording);
    recording.run_pass("trial", [&] { enqueue(dry); });

    const std::unique_ptr<Stream> stream = device.make_stream();
    // Poisoned, so that what a kernel leaves unwritten shows.
    PlannedArena arena(recording.plan(), device, stream.get());
    Executor executor(backend, arena, device, *stream);
    arena.run_pass("trial", [&] { enqueue(executor); });
    stream->synchronize();
  }

  [[nodiscard]] const Values& out() const { return out_; }
  [[nodiscard]] const Values& dqkv() const { return dqkv_; }

 private:
  void enqueue(Executor& executor) {
    Buffer index;
    if (!index_.empty()) {
      index = executor.arena().allocate(kI64, {std::ssize(index_)});
      executor.upload(index_.data(), index);
    }
    const Buffer qkv = upload(executor, qkv_, qkv_width(shape_));
    const Buffer dout = upload(executor, dout_, out_width(shape_));
    const Buffer out = executor.arena().allocate_like(dout);
    const Buffer dqkv = executor.arena().allocate_like(qkv);
    const Buffer statistics =
        attention_.forward(executor, shape_.unpack(qkv), index, shape_.split_heads(out));
    attention_.backward(executor, shape_.unpack(qkv), index, shape_.split_heads(out), statistics,
                        shape_.split_heads(dout), shape_.unpack(dqkv));
    download(executor, out, out_);
    download(executor, dqkv, dqkv_);
  }

  Buffer upload(Executor& executor, const Values& values, int64_t width) const {
    Buffer rows = executor.arena().allocate(dtype_, {tokens_of(shape_), width});
    const Buffer wide = executor.arena().allocate(kF32, rows.sizes());
    executor.upload(values.data(), wide);
    copy(executor, wide, rows);
    return rows;
  }

  static void download(Executor& executor, const Tensor& rows, Values& values) {
    const Buffer wide = executor.arena().allocate(kF32, rows.sizes());
    copy(executor, rows, wide);
    executor.enqueue("download", 0, [&](const stepfuse_launch& /*launch*/) {
      executor.stream().copy(values.data(), wide.data, wide.bytes());
    });
  }

  const Attention& attention_;
  AttentionShape shape_;
  DType dtype_;
  Values qkv_;
  Values dout_;
  std::vector<int64_t> index_;
  Values out_;
  Values dqkv_;
};

struct Columns {
  const char* name;
  int64_t first;
  int64_t count;
};

// Token by token, or a fault at the documents' edges would be averaged away.
void compare(const Values& actual, const Values& expected, int64_t tokens, const Columns& columns) {
  // For a length so short that a whole gradient is zero.
  constexpr double kLeastElement = 1.0 / 16;
  const int64_t width = std::ssize(expected) / tokens;
  std::vector<double> squared_errors(tokens);
  std::vector<double> squared_sizes(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t column = columns.first; column < columns.first + columns.count; ++column) {
      const double right = expected[token * width + column];
      squared_errors[token] += std::pow(actual[token * width + column] - right, 2);
      squared_sizes[token] += right * right;
    }
  }
  // A token's gradient can cancel to nothing, while the rounding in it does not.
  const double typical = std::max(std::reduce(squared_sizes.begin(), squared_sizes.end()) / tokens,
                                  columns.count * kLeastElement * kLeastElement);
  for (int64_t token = 0; token < tokens; ++token) {
    const double error = std::sqrt(squared_errors[token] / std::max(squared_sizes[token], typical));
    if (!std::isfinite(error)) fail("its {} is not finite at token {}", columns.name, token);
    if (error > kTolerance) {
      fail("its {} is {:.0f}% off at token {}", columns.name, 100 * error, token);
    }
  }
}

}  // namespace

AttentionShape trial_shape(const AttentionShape& shape) {
  AttentionShape trial = shape;
  trial.batch = std::min<int64_t>(shape.batch, 2);
  trial.seq = std::min(shape.seq, 2 * kTile + shape.seq % kTile);
  if (shape.documents) trial.documents = DocumentBounds{kDocumentsPerSequence, trial.seq};
  return trial;
}

void run_trial(const Attention& attention, stepfuse_backend backend, Device& device) {
  const AttentionShape& shape = attention.shape();
  const PlainAttention plain(shape, "plain");
  Passes expected(plain, kF32);
  expected.run(backend, device);
  Passes actual(attention, kBF16);
  actual.run(backend, device);

  const int64_t q = out_width(shape);
  const int64_t kv = kv_width(shape);
  compare(actual.out(), expected.out(), tokens_of(shape), {"output", 0, q});
  for (const Columns& columns : {Columns{"query gradient", 0, q}, Columns{"key gradient", q, kv},
                                 Columns{"value gradient", q + kv, kv}}) {
    compare(actual.dqkv(), expected.dqkv(), tokens_of(shape), columns);
  }
}

}  // namespace trainer
