// What the harness knows of an operator: its three functions, its fields, and how to verify it.
// From this it describes a failing call, tells outputs from inputs, and probes the ABI.
#pragma once

#include <cstring>
#include <type_traits>

#include "support/memory.h"

namespace stepfuse::test {

class OpTester;

struct Field {
  enum class Kind { kInput, kOutput, kScalar, kReal, kInteger };

  template <typename T>
  static constexpr Kind kOptionKind = std::is_same_v<T, stepfuse_scalar> ? Kind::kScalar
                                      : std::is_same_v<T, double>        ? Kind::kReal
                                                                         : Kind::kInteger;

  const char* name;
  size_t offset;
  Kind kind;
  double default_value = 0;

  size_t Size() const;
  // Where the field's tensor is, if it has one.
  std::optional<size_t> TensorOffset() const;
};

struct Operator {
  const char* name;
  size_t args_bytes;
  std::vector<Field> fields;
  stepfuse_status (*init)(void* args, size_t size);
  stepfuse_status (*workspace)(stepfuse_backend, const void* args, stepfuse_workspace_size*);
  stepfuse_status (*run)(const stepfuse_launch*, const void* args);
  // Compares the outputs of a call that has just run with a reference.
  void (*verify)(OpTester&, const void* args);
};

// An operator with its arguments.
struct Call {
  const Operator* op = nullptr;
  Bytes args;

  template <typename T>
  T Get(size_t offset) const {
    T value;
    std::memcpy(&value, &args[offset], sizeof value);
    return value;
  }
  template <typename T>
  void Set(size_t offset, const T& value) {
    std::memcpy(&args[offset], &value, sizeof value);
  }

  // kAbsent for a field with no tensor.
  Tensor TensorOf(const Field& field) const;
  Call WithTensor(const Field& field, const Tensor& view) const;
  // The fields whose tensors are given.
  std::vector<Field> GivenFields() const;
  Tensors Outputs() const;
  // The value of a field that is not a tensor.
  double OptionOf(const Field& field) const;
  // Copies each field that has the same name in `other`.
  void TakeSharedFields(const Call& other);

  stepfuse_status Run(const stepfuse_launch& launch) const { return op->run(&launch, args.data()); }
};

// The operator's name, then each given tensor and each option that is not at its default.
std::string Describe(const Call& call);

template <typename Args>
struct OperatorOf : Operator {
  Args Defaults() const {
    Args args;
    init(&args, sizeof args);
    return args;
  }
  Call operator()(const Args& args) const {
    Call call{this, Bytes(sizeof args)};
    call.Set(0, args);
    return call;
  }
  // The defaults, with each field that `other` has too: how one direction follows from the other.
  Args From(const Call& other) const {
    Call call = (*this)(Defaults());
    call.TakeSharedFields(other);
    return call.Get<Args>(0);
  }
};

}  // namespace stepfuse::test

// The OperatorOf<> for stepfuse_<name>. The arguments after `verifier` are every field but
// struct_size, in order. A tensor that is both read and written is an OUTPUT.
#define OPERATOR(name, verifier, ...)                                                         \
  [] {                                                                                        \
    using Args = stepfuse_##name##_args;                                                      \
    return OperatorOf<Args>{                                                                  \
        {#name,                                                                               \
         sizeof(Args),                                                                        \
         {__VA_ARGS__},                                                                       \
         [](void* args, size_t size) {                                                        \
           return stepfuse_##name##_init(static_cast<Args*>(args), size);                     \
         },                                                                                   \
         [](stepfuse_backend backend, const void* args, stepfuse_workspace_size* size) {      \
           return stepfuse_##name##_workspace(backend, static_cast<const Args*>(args), size); \
         },                                                                                   \
         [](const stepfuse_launch* launch, const void* args) {                                \
           return stepfuse_##name(launch, static_cast<const Args*>(args));                    \
         },                                                                                   \
         [](OpTester& test, const void* args) {                                               \
           (verifier)(test, *static_cast<const Args*>(args));                                 \
         }}};                                                                                 \
  }()

#define INPUT(field) (Field{#field, offsetof(Args, field), Field::Kind::kInput})
#define OUTPUT(field) (Field{#field, offsetof(Args, field), Field::Kind::kOutput})
// `default_value` is the one that the header documents.
#define OPTION(field, default_value) \
  (Field{#field, offsetof(Args, field), Field::kOptionKind<decltype(Args::field)>, default_value})
