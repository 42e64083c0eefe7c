#include "support/random.h"

namespace stepfuse::test {

// SplitMix64.
uint64_t Random::Bits() {
  uint64_t bits = state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

double Random::Uniform() { return (Bits() >> 11) * 0x1p-53; }

int64_t Random::Between(int64_t least, int64_t most) { return least + Bits() % (most - least + 1); }

int64_t Random::Magnitude(int64_t most) { return std::pow(most + 1, Uniform()); }

// The sum of four 16-bit uniforms has mean 2 and variance 1/3, and costs one hash.
Values Random::Normal(int64_t count, double mean, double deviation) {
  const double scale = deviation * std::sqrt(3.0);
  Values values(count);
  for (double& value : values) {
    const uint64_t bits = Bits();
    const int64_t sum =
        (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    value = mean + scale * ((sum + 1.5) * 0x1p-16 - 2);
  }
  return values;
}

Values Random::Integers(int64_t count, int64_t least, int64_t most) {
  Values values(count);
  for (double& value : values) value = Between(least, most);
  return values;
}

}  // namespace stepfuse::test
