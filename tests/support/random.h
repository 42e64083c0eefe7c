// Seeded draws that, unlike <random>'s distributions, are the same with every standard library.
#pragma once

#include <initializer_list>

#include "support/number.h"

namespace stepfuse::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Bits();
  double Uniform();  // in [0, 1)
  bool Chance(double probability = 0.5) { return Uniform() < probability; }
  // Both ends are included.
  int64_t Between(int64_t least, int64_t most);
  // From 1 to `most`, each power of two about as likely as the next.
  int64_t Magnitude(int64_t most);

  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, choices.size() - 1)];
  }
  Dtype FloatDtype() { return OneOf({kF32, kBF16, kF16}); }
  Dtype IndexDtype() { return OneOf({kI32, kI64}); }
  Dtype ParameterDtype(Dtype activation) { return OneOf({activation, kF32}); }

  // Close to normal, and never more than 3.5 deviations from the mean.
  Values Normal(int64_t count, double mean, double deviation);
  Values Integers(int64_t count, int64_t least, int64_t most);

 private:
  uint64_t state_;
};

}  // namespace stepfuse::test
