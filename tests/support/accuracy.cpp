#include "support/accuracy.h"

#include <sstream>
#include <stdexcept>

namespace stepfuse::test {
namespace {

constexpr double kAbsoluteError = 1e-30;

bool IsUnspecified(Ref want) { return want.value == 0 && want.size == kInfinity; }

// For an element at which either side is not finite.
bool SpecialValuesAgree(Dtype dtype, double got, Ref want, Tolerance tolerance) {
  if (IsUnspecified(want)) return true;
  if (std::isnan(want.value)) return tolerance.nan_is_expected && std::isnan(got);
  return got == Round(dtype, want.value);
}

bool IsOrdinary(double got, Ref want) { return std::isfinite(got) && std::isfinite(want.value); }

// Counts the failures of one kind, and keeps the first one's story.
class Failures {
 public:
  void Add(const std::function<void(std::ostream&)>& describe) {
    if (count_++ > 0) return;
    first_.precision(9);
    describe(first_);
  }
  std::string Summary(int64_t total, const char* things) const {
    if (count_ == 0) return "";
    return first_.str() + " (first of " + std::to_string(count_) + " in " + std::to_string(total) +
           " " + things + ")";
  }

 private:
  int64_t count_ = 0;
  std::ostringstream first_;
};

// Sums of squares over a row or a whole output.
struct Norms {
  void Add(Dtype dtype, double got, Ref want, Ref rounded) {
    const double rounding_error = Round(dtype, rounded.value) - want.value;
    error += (got - want.value) * (got - want.value);
    rounding += rounding_error * rounding_error;
    size += want.size * want.size;
    largest = std::max(largest, std::abs(want.value));
  }
  double Bound(Dtype dtype, double factor, double least_rounding) const {
    return factor * std::sqrt(std::max(rounding, least_rounding)) +
           kRelativeError * std::sqrt(size) + Ulp(dtype, largest) + kAbsoluteError;
  }

  double error = 0;
  double rounding = 0;
  double size = 0;
  double largest = 0;
};

void RequireSameCount(const Values& got, const Refs& want) {
  if (got.size() != want.size()) throw std::logic_error("the reference has the wrong shape");
}

}  // namespace

std::string CheckElements(const Tensor& view, const Values& got, const Refs& want,
                          Tolerance tolerance) {
  RequireSameCount(got, want);
  const double relative_error = IsFloat(view.dtype) ? kRelativeError : 0;
  Failures failures;
  for (size_t i = 0; i < got.size(); ++i) {
    const double bound = tolerance.ulps * Ulp(view.dtype, want[i].value) +
                         relative_error * want[i].size + kAbsoluteError;
    if (IsOrdinary(got[i], want[i]) && !IsUnspecified(want[i])
            ? std::abs(got[i] - want[i].value) <= bound
            : SpecialValuesAgree(view.dtype, got[i], want[i], tolerance)) {
      continue;
    }
    failures.Add([&](std::ostream& out) {
      out << DescribeIndex(view, i) << " is " << got[i] << ", want " << want[i].value << " +- "
          << bound;
    });
  }
  return failures.Summary(got.size(), "elements");
}

std::string CheckNorms(const Tensor& view, const Values& got, const Refs& want, const Refs& rounded,
                       int64_t row_width, Tolerance tolerance) {
  RequireSameCount(got, want);
  RequireSameCount(got, rounded);
  if (got.empty()) return "";

  Norms whole;
  std::vector<Norms> rows(got.size() / row_width);
  Failures special_values;
  for (size_t i = 0; i < got.size(); ++i) {
    if (IsOrdinary(got[i], want[i]) && !IsUnspecified(want[i])) {
      whole.Add(view.dtype, got[i], want[i], rounded[i]);
      rows[i / row_width].Add(view.dtype, got[i], want[i], rounded[i]);
    } else if (!SpecialValuesAgree(view.dtype, got[i], want[i], tolerance)) {
      special_values.Add([&](std::ostream& out) {
        out << DescribeIndex(view, i) << " is " << got[i] << ", want " << want[i].value;
      });
    }
  }
  if (std::string text = special_values.Summary(got.size(), "elements"); !text.empty()) return text;

  Failures failures;
  const auto check = [&](const Norms& norms, double bound, size_t first, const char* extent) {
    if (std::sqrt(norms.error) <= bound && std::isfinite(bound)) return;
    failures.Add([&](std::ostream& out) {
      out << DescribeIndex(view, first) << " is " << got[first] << ", want " << want[first].value
          << "; the L2 error of " << extent << " is " << std::sqrt(norms.error) << ", bound "
          << bound;
    });
  };
  for (size_t row = 0; row < rows.size(); ++row) {
    const double bound = rows[row].Bound(view.dtype, 4, whole.rounding / rows.size());
    check(rows[row], bound, row * row_width, "its row");
  }
  check(whole, whole.Bound(view.dtype, 2, 0), 0, "the whole");
  return failures.Summary(rows.size() + 1, "norms");
}

}  // namespace stepfuse::test
