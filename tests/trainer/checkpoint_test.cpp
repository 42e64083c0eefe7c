#include "checkpoint/checkpoint.h"

#include <deque>
#include <numeric>

#include "formats/json.h"
#include "helpers.h"
#include "model/families/config_file.h"
#include "model/spec.h"

namespace trainer {
namespace {

constexpr const char* kConfig = R"({"model_type": "qwen3", "vocab_size": 64, "hidden_size": 16,
  "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
  "num_key_value_heads": 1, "head_dim": 8})";

// One rank's fp32 state on the host. Its values count up from `first_value`.
struct HostState {
  HostState(const ModelLayout& layout, float first_value) {
    for (const Unit& unit : layout.units()) {
      const auto tensor = [&] {
        std::vector<float>& values = (unit.trained ? trained : frozen).emplace_back(unit.size);
        std::iota(values.begin(), values.end(), first_value++);
        return Tensor(values.data(), kF32, {unit.size});
      };
      StateShard shard;
      shard.unit = shards.size();
      shard.weights = tensor();
      if (unit.trained) {
        shard.exp_avg = tensor();
        shard.exp_avg_sq = tensor();
      }
      shards.push_back(shard);
    }
  }

  std::deque<std::vector<float>> trained;
  std::deque<std::vector<float>> frozen;
  std::vector<StateShard> shards;
};

TEST(Checkpoint, OfLoraHoldsOnlyTheAdaptersInFp32AndLoadsOverAnyBase) {
  const Path path = Path(testing::TempDir()) / formatted("stepfuse-checkpoints-{}", getpid());
  std::filesystem::create_directories(path);
  const std::unique_ptr<Team> team = join_team({});
  const std::unique_ptr<Device> device = open_cpu();
  const std::unique_ptr<Stream> stream = device->make_stream();
  Transfer transfer(*device, *stream, *team, "testing");
  const CheckpointFolder folder(path, *team, Seconds(0));

  const ModelConfig config = parse_config(kConfig, "the config");
  Manifest manifest;
  manifest.config_json = kConfig;
  manifest.dtype = kBF16;
  manifest.lora = {.rank = 3, .alpha = 0.1, .targets = {"v_proj", "down_proj"}};
  const ModelLayout layout = ModelSpec(config, manifest.lora).layout();
  const HostState saved(layout, 1);
  folder.save(manifest, layout, saved.shards, transfer, /*others_kept=*/0);

  const Checkpoint checkpoint = folder.open_latest([](const auto& damage) { FAIL() << damage; });
  EXPECT_EQ(checkpoint.manifest.lora, manifest.lora);
  EXPECT_EQ(Json::parse(MappedFile(checkpoint.folder / kManifestFileName).bytes())["version"], 2);
  const SafetensorsFile file(checkpoint.folder / checkpoint.manifest.shards.front().file);
  size_t bytes = 0;
  for (const auto& [name, tensor] : file.tensors()) {
    EXPECT_THAT(name, testing::HasSubstr("_proj.lora_"));
    bytes += tensor.bytes.size();
  }
  EXPECT_EQ(bytes, checkpoint_bytes(layout, kBF16, kF32));

  const ModelLayout quantized = ModelSpec(config, manifest.lora, /*int8_base=*/true).layout();
  const HostState loaded(quantized, -1000);
  checkpoint.files->load(quantized, loaded.shards, transfer);
  stream->synchronize();
  EXPECT_EQ(loaded.trained, saved.trained);
  EXPECT_EQ(loaded.frozen, HostState(quantized, -1000).frozen);
  std::filesystem::remove_all(path);
}

}  // namespace
}  // namespace trainer
