#include "nybble/checkpoint/tensor_store.h"

#include <algorithm>
#include <set>
#include <utility>

#include "nybble/checkpoint/config_files.h"
#include "nybble/checkpoint/text.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
constexpr int64_t kMaxIndexBytes = 128 << 20;
constexpr size_t kMaxShards = 4096;
constexpr size_t kMaxTensors = 2'000'000;

// The first such file by name, made printable, or nothing.
std::string file_with_extension(const fs::path& folder, std::string_view extension) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().extension() == extension) names.insert(entry->path().filename());
  }
  return names.empty() ? "" : printable(*names.begin());
}

// Judged by the name alone: in the Hub's cache, every file is a link that leads out of the folder.
bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && printable(name) == name && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

std::string respelled(const std::string& name, std::span<const Respelling> respellings) {
  std::string dotted = '.' + name + '.';
  for (const auto& [other, usual] : respellings) {
    if (const size_t start = dotted.find(other); start != std::string::npos)
      dotted.replace(start, other.size(), usual);
  }
  return dotted.size() > 2 ? dotted.substr(1, dotted.size() - 2) : name;
}

}  // namespace

void MappedFiles::drop_pages(std::span<const std::byte> range) const {
  for (const auto& file : files) file->drop_pages(range);
}

void refuse_other_weight_files(const fs::path& folder) {
  if (!file_with_extension(folder, ".safetensors").empty()) return;
  const std::string gguf = file_with_extension(folder, ".gguf");
  require(gguf.empty(), folder.string(), " holds GGUF weights (", gguf,
          "), which nybble does not read; use the model's safetensors release");
  for (const std::string_view extension : {".bin", ".pth", ".pt"}) {
    const std::string pickle = file_with_extension(folder, extension);
    require(pickle.empty(), folder.string(), " holds pickled PyTorch weights (", pickle,
            "), which nybble does not read; save the model as safetensors");
  }
}

TensorStore::TensorStore(const fs::path& folder) : folder_(folder) {
  if (is_listed(folder / kSingleFile)) {
    add_shard(folder / kSingleFile);
  } else if (is_listed(folder / kIndexFile)) {
    add_indexed_shards(folder / kIndexFile);
  } else {
    refuse_other_weight_files(folder);
    const std::string stray = file_with_extension(folder, ".safetensors");
    require(stray.empty(), folder.string(), " has ", stray, " but no ", kIndexFile, " that lists it");
    fail(folder.string(), " has no weights: neither ", kSingleFile, " nor ", kIndexFile, " is there");
  }
}

void TensorStore::add_shard(const fs::path& path) {
  const MappedFile& file = *mappings_->files.emplace_back(std::make_unique<MappedFile>(path));
  shard_paths_.push_back(path.string());
  for (auto& [name, tensor] : parse_safetensors(file.bytes(), path.string())) {
    if (!entries_.try_emplace(name, Entry{std::move(tensor), shard_paths_.size() - 1}).second) {
      fail(where(name), " is in ", path.string(), " too");
    }
  }
  require(entries_.size() <= kMaxTensors, folder_.string(), " holds more than ", kMaxTensors, " tensors");
  file.drop_pages(file.bytes());
}

void TensorStore::add_indexed_shards(const fs::path& index) {
  const Json weight_map = read_json_file(index, kMaxIndexBytes)["weight_map"];
  const auto listed = weight_map.members();
  if (listed.empty()) weight_map.refuse("is missing or empty");
  std::set<std::string> shards;
  for (const auto& [name, shard] : listed) {
    if (!shards.insert(shard.text()).second) continue;
    if (!stays_in_folder(shard.text()))
      shard.refuse("is ", shard.show(), ", which is not a file in the folder");
    require(is_listed(folder_ / shard.text()), index.string(), " lists ", shard.text(),
            ", which is missing; download the model again");
    if (shards.size() > kMaxShards) weight_map.refuse("lists more than ", kMaxShards, " shards");
  }
  for (const std::string& shard : shards) add_shard(folder_ / shard);
  for (const auto& [name, shard] : listed) {
    if (!entries_.contains(name)) shard.refuse("is ", shard.show(), ", but that file has no such tensor");
  }
}

void TensorStore::respell(std::span<const Respelling> respellings) {
  if (respellings.empty()) return;
  for (auto& [stored, entry] : std::exchange(entries_, {})) {
    const std::string name = respelled(stored, respellings);
    if (entry.stored_name.empty()) entry.stored_name = stored;
    if (!entries_.try_emplace(name, std::move(entry)).second)
      fail(where(name), " and ", printable(stored), " are two names for one tensor; keep one of them");
  }
}

std::string TensorStore::stored_name(const std::string& name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() || entry->second.stored_name.empty() ? name : entry->second.stored_name;
}

const Tensor* TensorStore::find(const std::string& name) const {
  const auto entry = entries_.find(name);
  return entry == entries_.end() ? nullptr : &entry->second.tensor;
}

const Tensor& TensorStore::take(const std::string& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail(where(name), " is missing");
  Entry& entry = found->second;
  if (!std::exchange(entry.taken, true)) taken_bytes_ += std::ssize(entry.tensor.bytes);
  return entry.tensor;
}

const Tensor& TensorStore::take(const std::string& name, const TensorShape& shape) {
  const Tensor& tensor = take(name);
  if (tensor.shape != shape) {
    fail(where(name), " has shape ", describe_shape(tensor.shape), ", but config.json implies ",
         describe_shape(shape));
  }
  return tensor;
}

std::vector<std::string> TensorStore::untaken() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) {
    if (!entry.taken) names.push_back(name);
  }
  std::sort(names.begin(), names.end());
  return names;
}

std::string TensorStore::where(const std::string& name) const {
  const auto entry = entries_.find(name);
  return concat(entry == entries_.end() ? folder_.string() : shard_paths_[entry->second.shard], ": tensor ",
                printable(stored_name(name)));
}

}  // namespace nybble
