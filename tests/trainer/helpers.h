#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <string>
#include <string_view>

#include "common/error.h"
#include "common/files.h"
#include "common/immovable.h"

namespace trainer {

// Matches a callable that throws an Error whose message holds `text`.
inline auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

class TemporaryFile : Immovable {
 public:
  explicit TemporaryFile(std::string_view contents) {
    static int files_made = 0;
    path_ = Path(testing::TempDir()) / formatted("stepfuse-test-{}-{}", getpid(), ++files_made);
    OutputFile(path_).write(contents);
  }
  ~TemporaryFile() { unlink(path_.c_str()); }

  [[nodiscard]] const Path& path() const { return path_; }

 private:
  Path path_;
};

}  // namespace trainer
