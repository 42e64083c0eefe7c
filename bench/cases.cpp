#include "cases.h"

#include <array>

#include "case_list.h"

namespace bench {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

void add_headline(CaseList list) {
  list.both("rms_norm", rms_norm, 16384, 4096);
  list.both("rms_norm", rms_norm, 16384, 5120);
  list.both("rms_norm", rms_norm, 524288, 128);
  list.both("swiglu", swiglu, 16384, 12288);
  list.both("rope", rope, 4, 4096);
  list.both("softmax", softmax, 16384, 4096);
  list.both("softmax", softmax, 4096, 32768);
  list.both("softmax", softmax, 1024, kVocab);
  list.both("kl_div", kl_div, 2048, kVocab);
  list.group_norms(32, {512, 4096, 32});
}

void add_fused(CaseList list) {
  list.both("add_rms_norm", add_rms_norm, 16384, 4096);
  list.both("qk_norm_rope", qk_norm_rope, 4, 4096);
  list.both("cross_entropy", cross_entropy, 2048, kVocab);
  list.add("cross_entropy", "one_pass", kBF16, 2048, kVocab, cross_entropy_one_pass(kBF16, kVocab));
  for (const stepfuse_dtype state : {kBF16, kF32}) {
    list.add("adamw", "update", state, 49152, 4096, adamw(state, 4096));
  }
}

void add_fp8(CaseList list) {
  const auto add = [&](const char* op, const char* pass, int64_t rows, int64_t width,
                       const Builder& build) {
    // Enough for the kernel that is timed, which takes whole packets of a transposed copy.
    list.add(op, pass, kBF16, rows, width, build).checked_rows = 144;
  };
  const auto quantize = [&](const char* name, Fp8Form form) {
    add("fp8_quantize", name, 24576, 4096, fp8_quantize(4096, form));
  };
  quantize("by_row", {});
  quantize("both_copies", {.transposed = true});
  quantize("both_copies_unguessed", {.transposed = true, .guessed = false});
  const int64_t width = list.shrunk(12288);
  for (const Pass pass : kPasses)
    add("fp8_swiglu", name_of(pass), 8192, width, fp8_swiglu(pass, kBF16, width));
  add("rms_norm", "with_amax", 16384, 4096, measured_rms_norm(4096));
}

void add_others(CaseList list) {
  list.both("log_softmax", log_softmax, 1024, kVocab);
  list.group_norms(32, {512, 4096, 32, true});
  list.group_norms(1, {128, 1048576, 4});
  list.group_norms(512, {512, int64_t{14} * 14, 32});
  list.group_norms(32, {512, int64_t{65} * 65, 32});
  list.group_norms(8192, {96, int64_t{7} * 7, 32});
  list.both("embedding", embedding, 16384, list.shrunk(4096));
  list.add("copy", "cast", kF32, 32768, 4096, cast(kF32, kBF16, 4096));
  list.add("scale_add", "forward", kBF16, 32768, 4096, scale_add(kBF16, 4096));
  list.add("sum_squares", "forward", kBF16, 49152, 4096, sum_squares(kBF16, 4096));
  list.add("fill", "normal", kBF16, 32768, 4096, fill(kBF16, 4096));
  list.add("rope_table", "forward", kF32, 524288, 64, rope_table(64));
  list.add("matmul", "forward", kBF16, 4096, "12288x4096", matmul(12288, 4096));
}

// One group of `width` a sample: in 8 channels if that is a multiple of 256, and otherwise in one.
Builder group_norm_of_width(Pass pass, stepfuse_dtype dtype, int64_t width) {
  const int64_t channels = width % 256 == 0 ? 8 : 1;
  return group_norm(pass, dtype, {channels, width / channels, 1});
}

void add_sweep(CaseList list) {
  constexpr std::array<int64_t, 23> kWidths{64,    127,   128,   256,   512,   896,    1023,  1024,
                                            2048,  2560,  3584,  4096,  4097,  5376,   7168,  8192,
                                            14336, 16384, 32768, 50257, 65536, 151936, 262144};
  for (const stepfuse_dtype dtype : {kBF16, kF32}) {
    for (const int64_t width : kWidths) {
      const int64_t rows = 512 * kMiB / stepfuse_dtype_size(dtype) / width;
      list.both("rms_norm", rms_norm, rows, width, dtype);
      list.both("swiglu", swiglu, rows, width, dtype);
      list.both("softmax", softmax, rows, width, dtype);
      list.both("kl_div", kl_div, rows, width, dtype);
      list.both("group_norm", group_norm_of_width, rows, width, dtype);
      list.add("cross_entropy", "one_pass", dtype, rows, width,
               cross_entropy_one_pass(dtype, width));
    }
  }
}

void add_small(CaseList list) {
  for (const Pass pass : kPasses) {
    const bool forward = pass == Pass::kForward;
    Case& added =
        list.add("rms_norm", name_of(pass), kBF16, 2048, 4096, rms_norm(pass, kBF16, 4096));
    added.baseline = platform_copy(kBF16, forward ? 4096 : 6144);  // the same bytes
    added.copies = 8;
  }
}

void add_host(CaseList list) {
  list.both("rms_norm", rms_norm, 8, 4096);
  list.both("swiglu", swiglu, 8, 4096);
  list.both("rope", rope, 1, 8);
  list.both("qk_norm_rope", qk_norm_rope, 1, 8);
  list.both("softmax", softmax, 8, 4096);
  list.both("kl_div", kl_div, 8, 4096);
  list.both("cross_entropy", cross_entropy, 8, 4096);
  list.add("cross_entropy", "one_pass", kBF16, 8, 4096, cross_entropy_one_pass(kBF16, 4096));
  list.add("linear_cross_entropy", "one_pass", kBF16, 8, "64x256", linear_cross_entropy({64, 256}));
  list.group_norms(2, {32, 256, 4});
  list.both("embedding", embedding, 8, 8);
  list.add("matmul", "forward", kBF16, 8, "64x64", matmul(64, 64));
  list.add("adamw", "update", kBF16, 8, 4096, adamw(kBF16, 4096));
  list.add("clip_factor", "forward", kF32, 38, 1, clip_factor());
}

void add_linear_loss(CaseList list) {
  const int64_t vocab = list.shrunk(kVocab);
  const auto add = [&](const char* plan, int64_t tokens, const LinearLoss& loss) {
    list.add("linear_cross_entropy", plan, kBF16, tokens, "4096x" + std::to_string(vocab),
             linear_cross_entropy(loss))
        .baseline = bare_gemms(loss);
  };
  for (const int64_t tokens : {4096, 16384}) {
    add("one_pass", tokens, {4096, vocab});
    add("small_workspace", tokens,
        {4096, vocab, false, static_cast<uint64_t>(list.shrunk(64 * kMiB))});
    add("frozen_head", tokens, {4096, vocab, true});
  }
}

}  // namespace

std::vector<Case> all_cases(stepfuse_backend backend) {
  std::vector<Case> cases;
  add_headline({cases, backend, "headline"});
  add_fused({cases, backend, "fused"});
  add_fp8({cases, backend, "fp8"});
  add_streaming({cases, backend, "streaming"});
  add_arithmetic({cases, backend, "arithmetic"});
  add_others({cases, backend, "other"});
  add_sweep({cases, backend, "sweep"});
  add_small({cases, backend, "small"});
  if (backend == STEPFUSE_BACKEND_CUDA) add_host({cases, backend, "host"});
  // Last, because the GEMMs heat the card.
  add_flash_norm({cases, backend, "flash"});
  add_linear_loss({cases, backend, "linear"});
  add_chunked({cases, backend, "chunked"});
  return cases;
}

Case copy_case(stepfuse_backend backend) {
  std::vector<Case> cases;
  return CaseList(cases, backend, "copy")
      .add("platform", "forward", kBF16, 131072, 4096, platform_copy(kBF16, 4096));
}

}  // namespace bench
