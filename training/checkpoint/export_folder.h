// DIR/model or DIR/adapter, and which of its files are the trainer's. The weights' header lists the
// others that were written with them, so whatever a user has added or edited can be told apart and
// kept.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/transfer.h"
#include "formats/model_extras.h"
#include "formats/safetensors.h"
#include "parameters/layout.h"

namespace trainer {

// What to write to a folder.
struct Export {
  // Takes a dense tensor on the device, and the index of its first element among all the weights.
  using Sink = std::function<void(int64_t first, const Tensor& piece)>;

  const ModelExtras& files;                     // beside the weights
  std::vector<TensorEntry> weights;             // of one dtype, in the file's order
  std::function<void(const Sink&)> own_pieces;  // gives this rank's share of the weights
  std::string origin{};                         // what they were made from, as rank 0 names it
};

// The layout's trained parameters, in its order.
std::vector<TensorEntry> trained_tensors(const ModelLayout& layout, DType dtype);

// The files by which a kind of folder is known.
struct ExportNames {
  const char* config;
  const char* weights;
};

class ExportFolder {
 public:
  enum class Contents : uint8_t { kNothing, kOurModel, kOtherModel, kOtherFiles };

  ExportFolder(Path folder, ExportNames names, Team& team)
      : folder_(std::move(folder)), names_(names), team_(team) {}

  // Any rank may make these four calls alone.
  [[nodiscard]] const Path& path() const { return folder_; }
  [[nodiscard]] Contents contents() const;
  // Export::origin, if the weights are ours.
  [[nodiscard]] std::string origin() const;
  // Deletes the files that we wrote and that nobody has edited, and the folder if that is all.
  void remove_ours() const;

  struct Replacing {
    bool model = false;      // an earlier export may be there
    bool tokenizer = false;  // it may be of another model, whose tokenizer must not stay in use
  };

  // Nothing changes until all of the export is on the disk. Each rank streams its own pieces into
  // the one file, so every rank must call. Returns, on rank 0, the new names of the user's files
  // that had to step aside.
  std::vector<Path> write(const Export& contents, Transfer& transfer, Replacing replacing) const;

 private:
  [[nodiscard]] std::optional<Metadata> read_record() const;
  std::vector<Path> install(const Path& partial, const ModelExtras& files,
                            Replacing replacing) const;

  Path folder_;
  ExportNames names_;
  Team& team_;
};

}  // namespace trainer
