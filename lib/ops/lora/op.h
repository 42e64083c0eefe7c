// LoRA layers. Each pass makes two thin matrices, whose product the frozen weight's GEMM adds to
// its own.
#pragma once

#include <stepfuse/lora.h>

#include "core/arguments.h"
#include "gemm/int8/product.h"
#include "gemm/updated.h"
#include "ops/lora/thin_product.h"

namespace stepfuse {

// x or dy, as the frozen weight's GEMM reads it.
struct LayerMatrix {
  int64_t rows = 0;
  int64_t width = 0;  // with any padding
  Rows values;
  Values scale{};  // given if it is rotated and quantised
};

// The adapters, or their gradients.
struct Adapters {
  int64_t inputs = 0;
  RankGroups groups;  // of the layer's outputs
  Rows a;
  Rows b;

  int64_t ranks() const { return groups.all_ranks(); }
  // Every rank reads every input.
  RankGroups of_inputs() const { return {ranks(), 1, {{{0, inputs}}}}; }

  Thin a_view() const { return Thin::by_rank(a, ranks(), {0, inputs}); }
  Thin b_view(int adapter) const {
    int64_t first_row = 0;
    for (int i = 0; i < adapter; ++i) first_row += groups.columns[i].size();
    return Thin::by_position(b.from(first_row), groups.ranks, groups.columns[adapter]);
  }
};

// What both passes have. `Product` is the frozen weight's, which has no update yet.
template <class Product>
struct LoraPass {
  static constexpr bool kIsQuantized = std::is_same_v<Product, Int8Gemm>;

  Adapters adapters;
  float scaling = 1;
  Rows projected;
  DType thin_dtype = DType::kNone;
  Product product;

  LowRank take_update(Workspace& workspace, int64_t ranks) const {
    const int64_t depth = round_up(ranks, LowRank::kStep);
    const auto take = [&](int64_t rows) {
      return Rows{workspace.take<char>(rows * depth * size_of(thin_dtype)), thin_dtype, depth};
    };
    return {depth, take(product.m), take(product.n)};
  }

  ThinProduct take_product(Workspace& workspace, const LayerMatrix& matrix, SumAlong along,
                           const RankGroups& groups) const {
    return {workspace, matrix.rows, matrix.width, matrix.values, along, groups, thin_dtype};
  }
};

template <class Product>
struct LoraForward : LoraPass<Product> {
  LayerMatrix x;
  // Optional, for a product that takes none. It is one more rank of the update, whose other factor
  // is 1.
  Values bias;
  Rows given_projection{};  // optional

  struct Scratch {
    ThinProduct projection;
    LowRank update;
  };

  Scratch take_scratch(Workspace& workspace) const {
    const RankGroups groups = given_projection ? RankGroups{} : this->adapters.of_inputs();
    return {this->take_product(workspace, x, SumAlong::kRows, groups),
            this->take_update(workspace, this->adapters.ranks() + (bias ? 1 : 0))};
  }

  WorkspaceSize workspace(Backend backend) const {
    Workspace counter;
    take_scratch(counter);
    return this->product.workspace(backend).plus(counter.used());
  }
};

template <class Product>
struct LoraBackward : LoraPass<Product> {
  LayerMatrix dy;
  LayerMatrix x;
  Adapters gradients;  // a and b are each optional
  bool wants_dx = false;
  bool accumulate = false;
  Rows dprojected{};  // optional; the caller then carries it on to dx

  struct Scratch {
    ThinProduct dprojected;
    ThinProduct db;
    ThinProduct da;
    LowRank update;
  };

  // What is not wanted has no ranks.
  Scratch take_scratch(Workspace& workspace) const {
    const auto only_if = [](bool wanted, const RankGroups& groups) {
      return wanted ? groups : RankGroups{};
    };
    const bool wants_da = static_cast<bool>(gradients.a);
    const bool wants_db = static_cast<bool>(gradients.b);
    return {this->take_product(workspace, dy, SumAlong::kRows,
                               only_if(wants_dx || wants_da || dprojected, this->adapters.groups)),
            this->take_product(workspace, dy, SumAlong::kColumns,
                               only_if(wants_db, this->adapters.groups)),
            this->take_product(workspace, x, SumAlong::kColumns,
                               only_if(wants_da, this->adapters.of_inputs())),
            this->take_update(workspace, wants_dx && !dprojected ? this->adapters.ranks() : 0)};
  }

  WorkspaceSize workspace(Backend backend) const {
    Workspace counter;
    take_scratch(counter);
    return this->product.workspace(backend).plus(counter.used());
  }
};

template <class Args>
Args lora_defaults() {
  Args args{};
  args.scaling = 1;
  return args;
}

struct LoraLinearForward : LoraForward<UpdatedGemm> {
  static constexpr auto defaults = lora_defaults<stepfuse_lora_linear_forward_args>;
  static LoraLinearForward parse(const stepfuse_lora_linear_forward_args& args, Arguments& check);
};

struct LoraLinearBackward : LoraBackward<UpdatedGemm> {
  static constexpr auto defaults = lora_defaults<stepfuse_lora_linear_backward_args>;
  static LoraLinearBackward parse(const stepfuse_lora_linear_backward_args& args, Arguments& check);
};

struct Int8LoraLinearForward : LoraForward<Int8Gemm> {
  static constexpr auto defaults = lora_defaults<stepfuse_int8_lora_linear_forward_args>;
  static Int8LoraLinearForward parse(const stepfuse_int8_lora_linear_forward_args& args,
                                     Arguments& check);
};

struct Int8LoraLinearBackward : LoraBackward<Int8Gemm> {
  static constexpr auto defaults = lora_defaults<stepfuse_int8_lora_linear_backward_args>;
  static Int8LoraLinearBackward parse(const stepfuse_int8_lora_linear_backward_args& args,
                                      Arguments& check);
};

}  // namespace stepfuse
