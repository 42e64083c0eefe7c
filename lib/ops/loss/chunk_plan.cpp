#include "ops/loss/chunk_plan.h"

#include <algorithm>
#include <array>
#include <limits>

#include "gemm/pieces.h"
#include "ops/quantize/int8_linear/weight_gradient.h"

namespace stepfuse {
namespace {

constexpr int64_t kPreferredRows = 2048;  // within 5% of the uncut GEMMs at Qwen3-8B's sizes
// A small vocabulary needs more rows than that for a piece to outlast its launches.
constexpr int64_t kPreferredLogits = int64_t{64} << 20;
// Each further piece moves the uncut operand again, which on Hopper takes about as long as the GEMM
// work of this many more tokens or columns.
constexpr double kPieceOverhead = 100;

// One way to cut the logits, at any piece size from least_piece() up.
class Walk {
 public:
  enum Kind { kTokens, kTokensSummingDweight, kVocabulary };

  Walk(const ChunkProblem& problem, Kind kind) : problem_(problem), kind_(kind) {}

  int64_t extent() const { return kind_ == kVocabulary ? problem_.vocab : problem_.rows; }

  int64_t least_piece() const {
    const bool rounds_each_piece = kind_ == kTokens && size_of(problem_.dweight) == 2;
    const int64_t for_accuracy = rounds_each_piece ? ceil_div(extent(), kMaxRoundings) : 0;
    return std::max(std::min(kLeastPiece, extent()), for_accuracy);
  }

  ChunkPlan plan(int64_t piece) const {
    if (kind_ == kVocabulary) {
      return {problem_.rows, piece, padded_width(piece), size_of(problem_.dx) == 2, false};
    }
    return {piece, problem_.vocab, padded_width(problem_.vocab), false,
            kind_ == kTokensSummingDweight && size_of(problem_.dweight) == 2};
  }

  size_t bytes(int64_t piece) const {
    Workspace counter;
    plan(piece).take_scratch(counter, problem_);
    return counter.used();
  }

  // The fewest pieces that fit, as even as they can be. 0 if none fit.
  int64_t best_piece(size_t available) const {
    if (bytes(least_piece()) > available) return 0;
    if (bytes(extent()) <= available) return extent();
    const int64_t fits = largest_fitting(least_piece(), extent(),
                                         [&](int64_t piece) { return bytes(piece) <= available; });
    // Column pieces must start aligned; token pieces only prefer to.
    const int64_t unit = fits >= kGemmTile ? kGemmTile : kLeastPiece;
    const int64_t whole_units = fits / unit * unit;
    if (whole_units < least_piece()) return fits;
    const int64_t even = ceil_div(extent(), ceil_div(extent(), whole_units));
    return std::max(round_up(even, unit), least_piece());
  }

  // In units of one uncut GEMM.
  double cost(int64_t piece) const {
    const int makings = kind_ == kVocabulary && piece < extent() ? problem_.passes : 1;
    const int gemms = makings * (problem_.has_teacher ? 2 : 1) +
                      static_cast<int>(problem_.dx != DType::kNone) +
                      static_cast<int>(problem_.dweight != DType::kNone);
    const ChunkPlan chosen = plan(piece);
    const double overhead = kPieceOverhead * (chosen.sums_dx || chosen.sums_dweight ? 2 : 1);
    const auto further_pieces = static_cast<double>(ceil_div(extent(), piece) - 1);
    return gemms * (1 + further_pieces * overhead / static_cast<double>(extent()));
  }

 private:
  const ChunkProblem& problem_;
  Kind kind_;
};

std::array<Walk, 3> walks(const ChunkProblem& problem) {
  return {Walk(problem, Walk::kTokens), Walk(problem, Walk::kTokensSummingDweight),
          Walk(problem, Walk::kVocabulary)};
}

}  // namespace

ChunkPlan::Scratch ChunkPlan::take_scratch(Workspace& workspace,
                                           const ChunkProblem& problem) const {
  const auto take_logits = [&] {
    const int64_t size = rows * logit_stride * size_of(problem.logits);
    return Rows{workspace.take<char>(size), problem.logits, logit_stride};
  };
  const int64_t sum_rows = sums_dx ? problem.rows : (sums_dweight ? problem.vocab : 0);
  const Int8WeightGradient product{rows, columns, problem.hidden};
  const size_t bytes = problem.int8_dweight ? product.workspace_bytes(problem.backend) : 0;
  return {take_logits(),
          problem.has_teacher ? take_logits() : Rows{},
          workspace.take<float>(sum_rows * problem.hidden),
          {workspace.take<char>(static_cast<int64_t>(bytes)), bytes}};
}

WorkspaceSize chunk_workspace(const ChunkProblem& problem) {
  if (problem.rows == 0) return {};
  size_t least = std::numeric_limits<size_t>::max();
  for (const Walk& walk : walks(problem)) least = std::min(least, walk.bytes(walk.least_piece()));
  const Walk tokens(problem, Walk::kTokens);
  const int64_t wanted =
      std::max({kPreferredRows, kPreferredLogits / problem.vocab, tokens.least_piece()});
  const int64_t piece = std::min(round_up(wanted, kGemmTile), problem.rows);
  return {least, tokens.bytes(piece) + preferred_gemm_workspace(problem.backend)};
}

ChunkPlan plan_chunks(const ChunkProblem& problem, size_t bytes) {
  bytes = bytes_for_pieces(bytes, chunk_workspace(problem), problem.backend);

  ChunkPlan best;
  double best_cost = std::numeric_limits<double>::infinity();
  for (const Walk& walk : walks(problem)) {
    const int64_t piece = walk.best_piece(bytes);
    if (piece == 0 || walk.cost(piece) >= best_cost) continue;
    best = walk.plan(piece);
    best_cost = walk.cost(piece);
  }
  return best;
}

}  // namespace stepfuse
