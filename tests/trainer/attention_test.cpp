#include <bit>
#include <cstring>
#include <numeric>
#include <vector>

#include "helpers.h"
#include "model/attention/choice.h"
#include "model/attention/fused_support.h"
#include "model/attention/trial.h"

namespace trainer {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

enum class Flaw : uint8_t {
  kNone,
  kSeesOneTokenAhead,
  kSeesOneTokenOfThePreviousDocument,
  kTakesTheWrongKeyHead,
  kTakesValuesForDense,
  kLeavesAQueryGradientUnwritten,
  kSumsKeyGradientsOfOneHead,
  kDoublesValueGradients,
};

float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }
uint16_t narrowed(float value) { return (std::bit_cast<uint32_t>(value) + 0x8000U) >> 16U; }
float rounded(float value) { return widened(narrowed(value)); }

// Stands in for cuDNN on the CPU, and rounds to bf16 where a flash kernel does.
class StandIn {
 public:
  StandIn(const AttentionShape& shape, Flaw flaw, const FusedOperands& operands)
      : shape_(shape), flaw_(flaw), operands_(operands), inputs_(operands.inputs) {
    if (flaw == Flaw::kTakesValuesForDense) inputs_.v.strides[1] = shape.kv_heads * shape.head_dim;
  }

  void forward() const {
    for_each_query([&](int64_t query, int64_t head, int64_t first, const Row& weights) {
      Row out(shape_.head_dim);
      for (int64_t i = 0; i < std::ssize(weights); ++i) {
        add(out, rounded(weights[i]), at(inputs_.v, first + i, kv_head(head)));
      }
      store(out, at(operands_.out, query, head));
    });
  }

  void backward() const {
    std::vector<Row> dk(tokens() * shape_.kv_heads, Row(shape_.head_dim));
    std::vector<Row> dv = dk;
    for_each_query([&](int64_t query, int64_t head, int64_t first, const Row& weights) {
      const uint16_t* dout = at(operands_.dout, query, head);
      const float mean = dot(dout, at(operands_.out, query, head));
      Row dq(shape_.head_dim);
      for (int64_t i = 0; i < std::ssize(weights); ++i) {
        const int64_t place = (first + i) * shape_.kv_heads + kv_head(head);
        const float dweight = dot(dout, at(inputs_.v, first + i, kv_head(head)));
        const float dscore = rounded(weights[i] * (dweight - mean) * scale());
        add(dq, dscore, at(inputs_.k, first + i, kv_head(head)));
        if (flaw_ != Flaw::kSumsKeyGradientsOfOneHead || head % 2 == 0) {
          add(dk[place], dscore, at(inputs_.q, query, head));
        }
        add(dv[place], rounded(weights[i]) * (flaw_ == Flaw::kDoublesValueGradients ? 2.F : 1.F),
            dout);
      }
      if (flaw_ == Flaw::kLeavesAQueryGradientUnwritten && query == first) return;
      store(dq, at(operands_.gradients.q, query, head));
    });
    for (int64_t place = 0; place < std::ssize(dk); ++place) {
      store(dk[place], at(operands_.gradients.k, place / shape_.kv_heads, place % shape_.kv_heads));
      store(dv[place], at(operands_.gradients.v, place / shape_.kv_heads, place % shape_.kv_heads));
    }
  }

 private:
  using Row = std::vector<float>;

  [[nodiscard]] int64_t tokens() const { return shape_.batch * shape_.seq; }
  [[nodiscard]] float scale() const { return static_cast<float>(shape_.scale()); }
  [[nodiscard]] int64_t kv_head(int64_t head) const {
    if (flaw_ == Flaw::kTakesTheWrongKeyHead) return head % shape_.kv_heads;
    return head / (shape_.heads / shape_.kv_heads);
  }

  static uint16_t* at(const Tensor& heads, int64_t token, int64_t head) {
    return static_cast<uint16_t*>(heads.data) + token * heads.strides[1] + head * heads.strides[2];
  }
  [[nodiscard]] float dot(const uint16_t* a, const uint16_t* b) const {
    float sum = 0;
    for (int64_t i = 0; i < shape_.head_dim; ++i) sum += widened(a[i]) * widened(b[i]);
    return sum;
  }
  static void add(Row& sum, float factor, const uint16_t* row) {
    for (float& element : sum) element += factor * widened(*row++);
  }
  static void store(const Row& row, uint16_t* destination) {
    for (const float element : row) *destination++ = narrowed(element);
  }

  [[nodiscard]] std::vector<int32_t> lengths() const {
    const Tensor& packed = operands_.documents.lengths;
    std::vector<int32_t> found(packed.given() ? packed.shape[0] : shape_.batch, shape_.seq);
    if (packed.given()) std::memcpy(found.data(), packed.data, packed.bytes());
    return found;
  }

  // Passes on the softmax over the keys from `first` on.
  template <class Visit>
  void for_each_query(const Visit& visit) const {
    int64_t start = 0;
    for (const int64_t length : lengths()) {
      const bool leaks =
          flaw_ == Flaw::kSeesOneTokenOfThePreviousDocument && start % shape_.seq > 0;
      const int64_t first = start - (leaks ? 1 : 0);
      for (int64_t query = start; query < start + length; ++query) {
        const int64_t end =
            std::min(query + (flaw_ == Flaw::kSeesOneTokenAhead ? 2 : 1), start + length);
        for (int64_t head = 0; head < shape_.heads; ++head) {
          Row weights;
          for (int64_t key = first; key < end; ++key) {
            weights.push_back(std::exp(
                scale() * dot(at(inputs_.q, query, head), at(inputs_.k, key, kv_head(head)))));
          }
          const float sum = std::reduce(weights.begin(), weights.end());
          for (float& weight : weights) weight /= sum;
          visit(query, head, first, weights);
        }
      }
      start += length;
    }
  }

  AttentionShape shape_;
  Flaw flaw_;
  FusedOperands operands_;
  Heads inputs_;
};

AttentionRequest request_for(const AttentionShape& shape, bool deterministic = false) {
  return {.shape = shape, .dtype = kBF16, .deterministic = deterministic};
}

// The summary's attention row.
std::string choice_for(const AttentionShape& shape, Flaw flaw) {
  const KernelMaker make_kernels = [flaw](const AttentionRequest& request) {
    const AttentionShape made = request.shape;
    return FusedKernels{
        .description = "stand-in",
        .statistics = {1},
        .forward = {.launch =
                        [=](const FusedOperands& operands, const stepfuse_launch& /*launch*/) {
                          StandIn(made, flaw, operands).forward();
                        }},
        .backward = {
            .launch = [=](const FusedOperands& operands, const stepfuse_launch& /*launch*/) {
              StandIn(made, flaw, operands).backward();
            }}};
  };
  const std::unique_ptr<Device> device = open_cpu();
  const auto chosen = fused_or_plain(
      shape, [&] { return trusted_kernels(request_for(shape), *device, make_kernels); });
  EXPECT_EQ(chosen->shape().seq, shape.seq);
  return chosen->description();
}

const AttentionShape kUnpacked{4, 4096, 4, 2, 16};
const AttentionShape kPacked{4, 4100, 4, 2, 16, DocumentBounds{40, 3000}};

TEST(AttentionTrial, PassesKernelsThatOnlyRound) {
  for (const AttentionShape& shape :
       {kUnpacked, kPacked, AttentionShape{1, 200, 1, 1, 128}, AttentionShape{1, 1, 2, 1, 8},
        AttentionShape{3, 2, 2, 2, 8, DocumentBounds{2, 2}}}) {
    EXPECT_EQ(choice_for(shape, Flaw::kNone), "stand-in, checked against plain attention");
  }
}

TEST(AttentionTrial, FallsBackFromFlawedKernelsAndSaysWhy) {
  for (const auto& [shape, flaw, reason] :
       {std::tuple{kUnpacked, Flaw::kSeesOneTokenAhead, "its output is"},
        {kPacked, Flaw::kSeesOneTokenOfThePreviousDocument, "its output is"},
        {kPacked, Flaw::kTakesTheWrongKeyHead, "its output is"},
        {kPacked, Flaw::kTakesValuesForDense, "its output is"},
        {kPacked, Flaw::kLeavesAQueryGradientUnwritten, "its query gradient is not finite"},
        {kPacked, Flaw::kSumsKeyGradientsOfOneHead, "its key gradient is"},
        {kPacked, Flaw::kDoublesValueGradients, "its value gradient is 100% off"}}) {
    EXPECT_THAT(
        choice_for(shape, flaw),
        AllOf(StartsWith("plain"), HasSubstr("stand-in failed a check"), HasSubstr(reason)));
  }
}

TEST(AttentionTrial, IsTinyButEndsAsTheRunDoes) {
  EXPECT_EQ(trial_shape(kUnpacked).seq, 256);
  EXPECT_EQ(trial_shape(kPacked).seq, 260);
  EXPECT_EQ(trial_shape(kPacked).batch, 2);
}

TEST(AttentionTrial, IsLeftOutOnlyOnHopper) {
  for (const int capability : {8, 10, 11, 12, 13}) EXPECT_TRUE(needs_trial({}, capability));
  EXPECT_FALSE(needs_trial({}, kHopper));
  EXPECT_TRUE(needs_trial({.shape = kUnpacked, .always_check = true}, kHopper));
}

std::string refusal(const AttentionShape& shape, bool deterministic, const CudnnStack& stack) {
  try {
    check_supported(request_for(shape, deterministic), stack);
    return "none";
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(FusedSupport, DeterministicPackingOnHopperNeedsBothVersions) {
  EXPECT_THAT(refusal(kPacked, true, {9, 92500, 12300}),
              HasSubstr("frontend 1.27; these are 9.25.0 and 1.23.0"));
  EXPECT_THAT(refusal(kPacked, true, {9, 91900, 12700}), HasSubstr("need cuDNN 9.25"));
  EXPECT_EQ(refusal(kPacked, true, {9, 92500, 12700}), "none");
  EXPECT_EQ(refusal(kPacked, false, {9, 91400, 12300}), "none");
  EXPECT_EQ(refusal(kUnpacked, true, {9, 91400, 12300}), "none");
  EXPECT_EQ(refusal(kPacked, true, {10, 91900, 12300}), "none");
}

TEST(FusedSupport, NoUpgradeIsAdvisedWhereNoneWouldHelp) {
  for (const int capability : {8, 12}) {
    for (const size_t cudnn : {91400, 92500}) {
      EXPECT_THAT(refusal(kPacked, true, {capability, cudnn, 12700}),
                  AllOf(HasSubstr(formatted("compute capability {}", capability)),
                        testing::Not(HasSubstr("need"))));
    }
  }
  EXPECT_THAT(refusal(kUnpacked, true, {12, 92500, 12700}),
              HasSubstr("not known to be deterministic"));
}

TEST(FusedSupport, AmperesKernelsPackFromALaterVersion) {
  for (const int capability : {8, 12}) {
    EXPECT_THAT(refusal(kPacked, false, {capability, 91800, 12300}),
                HasSubstr("need cuDNN 9.18.1"));
    EXPECT_EQ(refusal(kPacked, false, {capability, 91801, 12300}), "none");
    EXPECT_EQ(refusal(kUnpacked, false, {capability, 91400, 12300}), "none");
  }
}

TEST(FusedSupport, AWorkspaceLargerThanPlainAttentionIsRefused) {
  const AttentionRequest request = request_for(kPacked, true);
  EXPECT_THAT([&] { check_workspace(request, size_t{300} << 30U); },
              fails_with("asks for 300.00 GiB"));
  EXPECT_NO_THROW(check_workspace(request, size_t{100} << 20U));
}

TEST(FusedSupport, ADryRunDoesNotCountOnDeterministicPacking) {
  AttentionRequest request = request_for(kPacked, true);
  request.backend = STEPFUSE_BACKEND_CUDA;
  EXPECT_THAT(make_dry_attention(request)->description(), StartsWith("plain"));
}

}  // namespace
}  // namespace trainer
