#include "checkpoint/export_folder.h"

#include <unistd.h>

#include <map>
#include <optional>
#include <set>

#include "checkpoint/together.h"
#include "common/checksum.h"
#include "formats/safetensors.h"
#include "model/families/config_file.h"
#include "model/spec.h"

namespace trainer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartialName = ".stepfuse-partial";
constexpr const char* kOriginKey = "stepfuse-origin";

std::string record_key(const Path& name) { return "stepfuse/" + name.string(); }

std::string weights_header(const Export& contents) {
  Metadata record;
  for (const auto& [name, bytes] : contents.files) {
    record[record_key(name)] = Checksum().add(bytes).text();
  }
  if (!contents.origin.empty()) record[kOriginKey] = contents.origin;
  return safetensors_header(contents.weights, record);
}

std::string header_as_we_write_it(const SafetensorsFile& file) {
  std::map<const char*, TensorEntry> by_place;
  for (const auto& [name, tensor] : file.tensors()) {
    by_place[tensor.bytes.data()] = {name, tensor.dtype, tensor.shape};
  }
  std::vector<TensorEntry> entries;
  entries.reserve(by_place.size());
  for (const auto& entry : by_place) entries.push_back(entry.second);
  return safetensors_header(entries, file.metadata());
}

// Whether removing the file loses nothing of the user's.
bool is_expendable(const Path& folder, const Path& name, const Metadata& record,
                   const ModelExtras& replacements) {
  if (!is_regular_file(folder / name)) return false;
  const MappedFile file(folder / name);
  if (replacements.contains(name) && replacements.at(name) == file.bytes()) return true;
  const auto written = record.find(record_key(name));
  return written != record.end() && written->second == Checksum().add(file.bytes()).text();
}

}  // namespace

std::vector<TensorEntry> trained_tensors(const ModelLayout& layout, DType dtype) {
  std::vector<TensorEntry> entries;
  for (const Unit& unit : layout.units()) {
    for (const Parameter& parameter : unit.parameters) {
      if (parameter.trained) entries.push_back({parameter.name, dtype, parameter.shape});
    }
  }
  return entries;
}

// The checksums of the files that were written with the folder's weights, if we wrote those.
std::optional<Metadata> ExportFolder::read_record() const {
  try {
    const SafetensorsFile weights(folder_ / names_.weights);
    const MappedFile stored(folder_ / names_.weights);
    if (weights.metadata().contains(record_key(names_.config))) {
      // A tool that saves the weights again may pass the record on, but not our header's layout.
      if (stored.bytes().starts_with(header_as_we_write_it(weights))) return weights.metadata();
      return std::nullopt;
    }
    // Release 0.1.0 kept no record, but no other writer gives its header byte for byte.
    const ModelLayout layout =
        ModelSpec(parse_config(MappedFile(folder_ / kConfigFileName).bytes(), "")).layout();
    for (const DType dtype : {kF32, kBF16}) {
      if (stored.bytes().starts_with(safetensors_header(trained_tensors(layout, dtype))))
        return Metadata();
    }
  } catch (const AccessError&) {
    throw;
  } catch (const Error&) {
    // Missing or in another form, so not ours.
  }
  return std::nullopt;
}

ExportFolder::Contents ExportFolder::contents() const {
  if (!is_taken(folder_)) return Contents::kNothing;
  if (!is_directory(folder_)) return Contents::kOtherModel;
  if (read_record()) return Contents::kOurModel;
  Contents contents = Contents::kNothing;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    if (entry.path().extension() == ".safetensors") return Contents::kOtherModel;
    if (entry.path().filename() != kPartialName) contents = Contents::kOtherFiles;
  }
  return contents;
}

std::string ExportFolder::origin() const { return read_record().value_or(Metadata())[kOriginKey]; }

void ExportFolder::remove_ours() const {
  const std::optional<Metadata> record = read_record();
  if (!record) return;
  std::vector<Path> names = model_extra_names(folder_);
  names.emplace_back(names_.config);
  for (const Path& name : names) {
    if (!is_expendable(folder_, name, *record, {})) continue;
    remove(folder_ / name);
    if (name.has_parent_path()) rmdir((folder_ / name).parent_path().c_str());
  }
  remove(folder_ / names_.weights);  // last, since it holds the record
  rmdir(folder_.c_str());            // which fails if anything is left
}

std::vector<Path> ExportFolder::write(const Export& contents, Transfer& transfer,
                                      Replacing replacing) const {
  const ModelExtras& files = contents.files;
  const Placement& place = team_.placement();
  // Inside a folder that exists, since that may be a link to another disk.
  const Path beside = folder_.string() + kPartialName;
  const bool inside = on_any_rank(team_, place.rank == 0 && is_directory(folder_));
  const Path partial = inside ? folder_ / kPartialName : beside;
  const std::string header = weights_header(contents);
  const size_t data_start = std::stoull(team_.exchange(std::to_string(header.size())).front());

  const auto write_own_ranges = [&] {
    OutputFile file(partial / names_.weights, data_start);
    contents.own_pieces([&](int64_t first, const Tensor& piece) {
      file.seek(data_start + byte_count(piece.dtype, {first}));
      transfer.download(piece, [&](std::string_view bytes) { file.write(bytes); });
    });
    file.sync();
  };
  const auto write = [&] {
    on_first_rank(team_, [&] {
      write_model_extras(files, partial);
      write_file(partial / names_.weights, header);
    });
    // On a network file system, machines that write parts of one page at once can undo each other.
    const int turns = place.local_ranks == place.ranks ? 1 : place.ranks;
    for (int turn = 0; turn < turns; ++turn) {
      team_.begin("writing " + folder_.string());
      on_every_rank(team_, [&] {
        if (place.rank % turns == turn) write_own_ranges();
      });
    }
  };
  const auto discard = [&] {
    remove_all(beside);
    remove_all(partial);
  };
  std::vector<Path> kept;
  write_folder(team_, partial, write, discard, [&] { kept = install(partial, files, replacing); });
  return kept;
}

std::vector<Path> ExportFolder::install(const Path& partial, const ModelExtras& files,
                                        Replacing replacing) const {
  if (!is_taken(folder_)) {
    publish_folder(partial, folder_);
    return {};
  }
  // Not every file system can lock a folder, and users take no locks.
  const Contents found = contents();
  if (found == Contents::kOtherModel || (found == Contents::kOurModel && !replacing.model)) {
    const Path aside = unused_path(folder_, ".other");
    publish_folder(partial, aside);
    fail("something else has written {} meanwhile; this run's {} is in {}", folder_.string(),
         folder_.filename().string(), aside.string());
  }

  const Metadata record = read_record().value_or(Metadata());
  // With no record, a tokenizer that is there may be that of a run since overwritten.
  replacing.tokenizer |= found == Contents::kOurModel && record.empty();
  const std::vector<Path> extras = model_extra_names(folder_);
  std::set<Path> names(extras.begin(), extras.end());
  for (const auto& file : files) names.insert(file.first);
  std::vector<Path> kept;
  for (const Path& name : names) {
    const Path path = folder_ / name;
    const bool written = files.contains(name);
    if (is_expendable(folder_, name, record, files)) {
      if (!written) remove(path);
    } else if (is_taken(path) && (written || replacing.tokenizer)) {
      kept.push_back(set_aside(path, ".kept"));
    }
    if (!written) continue;
    make_writable_folder(path.parent_path());
    fs::rename(partial / name, path);
  }
  fs::rename(partial / names_.weights, folder_ / names_.weights);
  sync_folder(folder_);
  remove_all(partial);
  return kept;
}

}  // namespace trainer
