#include "support/operator.h"

#include <sstream>

namespace stepfuse::test {

size_t Field::Size() const {
  if (kind == Kind::kScalar) return sizeof(stepfuse_scalar);
  return TensorOffset() ? sizeof(Tensor) : 8;
}

std::optional<size_t> Field::TensorOffset() const {
  if (kind == Kind::kInput || kind == Kind::kOutput) return offset;
  if (kind == Kind::kScalar) return offset + offsetof(stepfuse_scalar, tensor);
  return std::nullopt;
}

Tensor Call::TensorOf(const Field& field) const {
  const std::optional<size_t> offset = field.TensorOffset();
  return offset ? Get<Tensor>(*offset) : kAbsent;
}

Call Call::WithTensor(const Field& field, const Tensor& view) const {
  Call changed = *this;
  changed.Set(field.TensorOffset().value(), view);
  return changed;
}

std::vector<Field> Call::GivenFields() const {
  std::vector<Field> given;
  for (const Field& field : op->fields) {
    if (IsGiven(TensorOf(field))) given.push_back(field);
  }
  return given;
}

Tensors Call::Outputs() const {
  Tensors outputs;
  for (const Field& field : GivenFields()) {
    if (field.kind == Field::Kind::kOutput) outputs.push_back(TensorOf(field));
  }
  return outputs;
}

double Call::OptionOf(const Field& field) const {
  if (field.kind == Field::Kind::kInteger) return Get<int64_t>(field.offset);
  return Get<double>(field.offset);
}

void Call::TakeSharedFields(const Call& other) {
  for (const Field& to : op->fields) {
    for (const Field& from : other.op->fields) {
      if (std::strcmp(to.name, from.name) != 0) continue;
      std::memcpy(&args[to.offset], &other.args[from.offset], to.Size());
    }
  }
}

std::string Describe(const Call& call) {
  std::ostringstream text;
  text << call.op->name;
  std::map<const void*, const char*> first_at;
  for (const Field& field : call.op->fields) {
    if (const Tensor view = call.TensorOf(field); IsGiven(view)) {
      const auto [first, is_new] = first_at.emplace(view.data, field.name);
      const bool is_alias = !is_new && view.data != nullptr;
      text << ' ' << field.name << '=' << (is_alias ? first->second : Describe(view));
    } else if (call.OptionOf(field) != field.default_value) {
      text << ' ' << field.name << '=' << call.OptionOf(field);
    }
  }
  return text.str();
}

}  // namespace stepfuse::test
