// DIR/model, and which of its files are the trainer's. The weights' header lists the others that
// were written with them, so whatever a user has added or edited can be told apart and kept.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "checkpoint/transfer.h"
#include "formats/model_extras.h"
#include "parameters/layout.h"
#include "parameters/state_shard.h"

namespace trainer {

class ExportFolder {
 public:
  enum class Contents : uint8_t { kNothing, kOurModel, kOtherModel, kOtherFiles };

  ExportFolder(Path folder, Team& team) : folder_(std::move(folder)), team_(team) {}

  [[nodiscard]] const Path& path() const { return folder_; }
  // Any rank may ask alone.
  [[nodiscard]] Contents contents() const;

  struct Replacing {
    bool model = false;      // an earlier export may be there
    bool tokenizer = false;  // it may be of another model, whose tokenizer must not stay in use
  };

  // Writes a Hugging Face folder: the weights, and these files beside them. Nothing changes until
  // all of it is on the disk. Each rank streams its own ranges into the one file, so every rank
  // must call. Returns, on rank 0, the new names of the user's files that had to step aside.
  std::vector<Path> write(const ModelExtras& files, const ModelLayout& layout, DType dtype,
                          const std::vector<StateShard>& state, Transfer& transfer,
                          Replacing replacing) const;

 private:
  std::vector<Path> install(const Path& partial, const ModelExtras& files,
                            Replacing replacing) const;

  Path folder_;
  Team& team_;
};

}  // namespace trainer
