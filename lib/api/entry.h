// The boundary between C and C++: growable structs, statuses and the choice of back end.
//
// An operator is a struct of validated views with
//   static Args defaults();
//   static Op parse(const Args&, Arguments&);
//   WorkspaceSize workspace(Backend) const;    if it needs scratch
// beside run(CpuCall, const Op&) and run(CudaCall, const Op&).
#pragma once

#include <stepfuse/core.h>

#include <cstddef>
#include <memory>

#include "core/arguments.h"
#include "core/call.h"
#include "core/error.h"

#if STEPFUSE_WITH_CUDA
#include "cuda/device.h"
#endif

struct stepfuse_context {
  stepfuse::Backend backend;
  // Both are null on the CPU.
  std::shared_ptr<const stepfuse::cuda::Device> device{};
  std::shared_ptr<stepfuse::cuda::GemmLibrary> gemm_library{};
};

namespace stepfuse {

// Turns the exception being handled into a status and this thread's message.
stepfuse_status report_exception(const char* function) noexcept;

template <class Body>
stepfuse_status guarded(const char* function, Body body) noexcept {
  try {
    body();
    return STEPFUSE_OK;
  } catch (...) {
    return report_exception(function);
  }
}

// Copies a caller's struct, of any version, over the defaults in `known`.
void read_struct(const char* name, const void* given, void* known, size_t known_size);
// Fills a caller's struct, of any version, with the defaults and its own size.
void init_struct(void* given, size_t given_size, const void* defaults, size_t known_size);

template <class Struct>
Struct read_struct(const char* name, const Struct* given, Struct defaults) {
  read_struct(name, given, &defaults, sizeof defaults);
  return defaults;
}

template <class Struct>
stepfuse_status init_entry(const char* function, Struct* given, size_t size,
                           const Struct& defaults) {
  return guarded(function, [&] { init_struct(given, size, &defaults, sizeof defaults); });
}

Backend read_backend(stepfuse_backend backend);
stepfuse_launch read_launch(const stepfuse_launch* launch);
stepfuse_workspace_size with_alignment_room(WorkspaceSize size);
Workspace open_workspace(const stepfuse_launch& launch, WorkspaceSize needed);

template <class Op>
WorkspaceSize workspace_of(const Op& op, Backend backend) {
  if constexpr (requires { op.workspace(backend); }) {
    return op.workspace(backend);
  } else {
    return {};
  }
}

template <class Op, class Args>
stepfuse_status workspace_entry(const char* function, stepfuse_backend backend, const Args* given,
                                stepfuse_workspace_size* size) {
  return guarded(function, [&] {
    if (size == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, "size is null");
    const Args args = read_struct("args", given, Op::defaults());
    Arguments arguments;
    *size = with_alignment_room(workspace_of(Op::parse(args, arguments), read_backend(backend)));
  });
}

template <class Op, class Args>
stepfuse_status run_entry(const char* function, const stepfuse_launch* given_launch,
                          const Args* given) {
  return guarded(function, [&] {
    const stepfuse_launch launch = read_launch(given_launch);
    const Args args = read_struct("args", given, Op::defaults());
    Arguments arguments;
    const Op op = Op::parse(args, arguments);
    arguments.check_memory(launch.workspace, launch.workspace_bytes);
    const Workspace workspace = open_workspace(launch, workspace_of(op, launch.context->backend));
#if STEPFUSE_WITH_CUDA
    if (const cuda::Device* device = launch.context->device.get()) {
      const cuda::CurrentDevice current(device->number());
      auto* const stream = static_cast<CUstream_st*>(launch.stream);
      return run(CudaCall{*device, *launch.context->gemm_library, stream, workspace}, op);
    }
#endif
    run(CpuCall{workspace}, op);
  });
}

}  // namespace stepfuse

// Defines the three exported functions of an operator.
// NOLINTBEGIN(bugprone-macro-parentheses): Op is a type
#define STEPFUSE_DEFINE_OPERATOR(name, Op)                                            \
  stepfuse_status name##_init(name##_args* args, size_t size) {                       \
    return stepfuse::init_entry(__func__, args, size, stepfuse::Op::defaults());      \
  }                                                                                   \
  stepfuse_status name##_workspace(stepfuse_backend backend, const name##_args* args, \
                                   stepfuse_workspace_size* size) {                   \
    return stepfuse::workspace_entry<stepfuse::Op>(__func__, backend, args, size);    \
  }                                                                                   \
  stepfuse_status name(const stepfuse_launch* launch, const name##_args* args) {      \
    return stepfuse::run_entry<stepfuse::Op>(__func__, launch, args);                 \
  }
// NOLINTEND(bugprone-macro-parentheses)
