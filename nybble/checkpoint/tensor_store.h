#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "nybble/checkpoint/mapped_file.h"
#include "nybble/checkpoint/safetensors.h"

namespace nybble {

// Outlives the store, for as long as any matrix points into the files.
struct MappedFiles {
  std::vector<std::unique_ptr<MappedFile>> files;

  void drop_pages(std::span<const std::byte> range) const;
};

// Another tool's spelling of a piece of a tensor's name, and the usual one. A name counts as having a dot at
// each end, so ".mlp." is a whole part wherever it is.
struct Respelling {
  std::string_view other;
  std::string_view usual;
};

// Says so if the folder's only weights are in a format that nybble does not read, such as GGUF.
void refuse_other_weight_files(const std::filesystem::path& folder);

// Every tensor in a folder's model.safetensors, or in the shards that its index lists. It tracks which ones
// were taken, so that a tensor that would have changed the output cannot be passed over in silence.
class TensorStore {
 public:
  explicit TensorStore(const std::filesystem::path& folder);

  // From now on tensors go by their names after each of these in turn. Messages keep the stored names.
  void respell(std::span<const Respelling> respellings);
  [[nodiscard]] std::string stored_name(const std::string& name) const;

  [[nodiscard]] const Tensor* find(const std::string& name) const;  // null if there is none
  const Tensor& take(const std::string& name);                      // refuses a missing tensor
  const Tensor& take(const std::string& name, const TensorShape& shape);

  [[nodiscard]] std::vector<std::string> untaken() const;  // sorted
  [[nodiscard]] int64_t taken_bytes() const { return taken_bytes_; }
  [[nodiscard]] std::string where(const std::string& name) const;  // "folder/shard: name"
  [[nodiscard]] std::shared_ptr<const MappedFiles> mappings() const { return mappings_; }

 private:
  struct Entry {
    Tensor tensor;
    size_t shard = 0;
    bool taken = false;
    std::string stored_name = {};  // if it was respelled
  };

  void add_shard(const std::filesystem::path& path);
  void add_indexed_shards(const std::filesystem::path& index);

  std::filesystem::path folder_;
  std::shared_ptr<MappedFiles> mappings_ = std::make_shared<MappedFiles>();
  std::vector<std::string> shard_paths_;
  std::unordered_map<std::string, Entry> entries_;
  int64_t taken_bytes_ = 0;
};

}  // namespace nybble
