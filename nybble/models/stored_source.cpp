#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "nybble/checkpoint/kv_scales.h"
#include "nybble/checkpoint/stored_weights.h"
#include "nybble/models/weight_source.h"

namespace nybble {
namespace {

// Compares a slice at a time, so that neither matrix stays in memory.
bool same_plain_values(const MappedFiles& files, const WeightMatrix& left, const WeightMatrix& right) {
  if (left.format != right.format) return false;
  constexpr int64_t kRows = 1024;
  for (int64_t first = 0; first < left.rows; first += kRows) {
    const WeightMatrix ours = left.slice_rows(first, std::min(kRows, left.rows - first));
    const WeightMatrix theirs = right.slice_rows(first, ours.rows);
    if (std::memcmp(ours.values, theirs.values, ours.rows * ours.row_stride) != 0) return false;
    drop_pages(files, ours);
    drop_pages(files, theirs);
  }
  return true;
}

// What the names inside a module start with. The whole model is the module with no name.
std::string prefix_of(const std::string& module) { return module.empty() ? "" : module + '.'; }

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

std::string and_others(size_t count) {
  return count > 1 ? concat(" (and ", count - 1, " more like it)") : "";
}

class StoredSource final : public WeightSource {
 public:
  StoredSource(const std::filesystem::path& folder, QuantizationScheme scheme)
      : store_(folder), scheme_(std::move(scheme)) {}

  std::string locate_decoder(const DecoderNames& names) override {
    store_.respell(names.respellings);
    const auto found = std::ranges::find_if(
        names.modules, [&](const std::string& module) { return stores(prefix_of(module) + "norm"); });
    const std::string& decoder = found != names.modules.end() ? *found : names.modules.front();
    names_ = names;
    decoder_prefix_ = prefix_of(decoder);
    return decoder;
  }

  [[nodiscard]] bool stores(const std::string& module) const override { return has_matrix(store_, module); }

  WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns, MatrixRole role) override {
    WeightMatrix matrix = take_matrix(store_, module, rows, columns);
    require(role != MatrixRole::kEmbedding || !is_quantized(matrix.format), matrix.name, " is ",
            name_of(matrix.format), ", but quantised embeddings are not supported");
    // Quantisers pass over embeddings and routers even when the config does not list them.
    const bool always_plain = role == MatrixRole::kEmbedding || role == MatrixRole::kRouter;
    if (!always_plain || is_quantized(matrix.format)) compare_with_config(module_of(matrix.name), matrix);
    return matrix;
  }

  std::vector<float> vector(const std::string& name, const TensorShape& shape, VectorRole) override {
    std::vector<float> values = take_floats(store_, name, shape);
    store_.mappings()->drop_pages(store_.take(name).bytes);
    return values;
  }

  std::vector<int32_t> expert_table(const std::string& name, int64_t vocabulary, int64_t top_k,
                                    int64_t experts) override {
    return take_indices(store_, name, {vocabulary, top_k}, experts);
  }

  ExpertMatrices experts(const std::string& prefix, const ExpertTensors& experts, int64_t hidden) override {
    const std::string module = prefix + experts.module;
    const bool fused = has_fused_matrices(store_, module + ".gate_up_proj");
    const bool apart = stores(concat(module, ".0.", experts.names.gate));
    if (!experts.older_gate_up.empty() && !fused && !apart) {
      return fused_experts(prefix + experts.older_gate_up, prefix + experts.older_down, experts, hidden);
    }
    if (fused || (experts.interleaved && !apart)) {
      return fused_experts(module + ".gate_up_proj", module + ".down_proj", experts, hidden);
    }
    // A layer's experts must share a format, so the first stands for them all against the config.
    return separate_experts(
        prefix, experts, hidden,
        [&](const std::string& name, int64_t expert, int64_t rows, int64_t columns, MatrixRole role) {
          return expert == 0 ? matrix(name, rows, columns, role) : take_matrix(store_, name, rows, columns);
        });
  }

  std::optional<WeightMatrix> untied_head(const WeightMatrix& embedding) override {
    const std::string& module = names_.head;
    if (!stores(module)) return std::nullopt;
    WeightMatrix head = take_matrix(store_, module, embedding.rows, embedding.columns);
    if (head.values == embedding.values) return std::nullopt;
    if (is_quantized(head.format)) {
      compare_with_config(module, head);
    } else if (same_plain_values(*store_.mappings(), head, embedding)) {
      duplicate_bytes_ = head.rows * head.row_stride;
      return std::nullopt;
    } else {
      warnings_.push_back(concat("config.json ties the output head to the embedding, but ", head.name,
                                 " differs from it; using ", head.name));
    }
    return head;
  }

  KvScales kv_scales(const std::string& attention, int64_t kv_heads) override {
    try {
      return {take_kv_scale(store_, attention, 'k', kv_heads),
              take_kv_scale(store_, attention, 'v', kv_heads)};
    } catch (const Error& fault) {
      if (!kv_scale_fault_) kv_scale_fault_ = fault.what();
      return {};
    }
  }

  bool quantizes_input_of(std::string_view module) override { return scheme_.quantizes_input_of(module); }

  void finish(Model& model) override {
    if (!conflicts_.empty()) {
      warnings_.push_back(
          concat(conflicts_.front(), and_others(conflicts_.size()), "; going by the tensors"));
    }
    check_untaken(model);
    model.warnings.insert(model.warnings.end(), warnings_.begin(), warnings_.end());
    model.kv_scale_fault = kv_scale_fault_;
    model.checkpoint_bytes = store_.taken_bytes() - duplicate_bytes_;
    model.release = [files = store_.mappings()](const WeightMatrix& matrix) { drop_pages(*files, matrix); };
    // Reading global scales mapped their neighbours.
    for (const auto& file : store_.mappings()->files) file->drop_pages(file->bytes());
  }

 private:
  ExpertMatrices fused_experts(const std::string& gate_up, const std::string& down,
                               const ExpertTensors& experts, int64_t hidden) {
    const int64_t width = experts.width;
    const bool interleaved = experts.interleaved;
    ExpertMatrices matrices;
    for (const WeightMatrix& both :
         take_fused_matrices(store_, gate_up, {experts.count, 2 * width, hidden, interleaved})) {
      matrices.gate_up.push_back(interleaved ? both.slice_rows(0, width, 2) : both.slice_rows(0, width));
      matrices.gate_up.push_back(interleaved ? both.slice_rows(1, width, 2) : both.slice_rows(width, width));
    }
    matrices.down = take_fused_matrices(store_, down, {experts.count, hidden, width, interleaved});
    compare_with_config(gate_up, matrices.gate_up.front());
    compare_with_config(down, matrices.down.front());
    return matrices;
  }

  void compare_with_config(const std::string& module, const WeightMatrix& matrix) {
    // Configs often forget to say that an MTP head is plain.
    if (std::ranges::any_of(names_.unused_prefixes,
                            [&](const auto& prefix) { return module.starts_with(prefix); }))
      return;
    const std::optional<WeightFormat> declared = scheme_.format_of(module);
    if (declared ? *declared == matrix.format : !is_quantized(matrix.format)) return;
    conflicts_.push_back(concat("the config says that ", module, " is ",
                                declared ? name_of(*declared) : "not quantised",
                                ", but the checkpoint holds it as ", name_of(matrix.format)));
  }

  [[nodiscard]] std::optional<uint64_t> layer_of(const std::string& name) const {
    const std::string layers = decoder_prefix_ + "layers.";
    if (!name.starts_with(layers)) return std::nullopt;
    return std::strtoull(name.c_str() + layers.size(), nullptr, 10);
  }

  // Whether a tensor's name puts it inside a module that runs.
  [[nodiscard]] bool is_inside(const Model& model, const std::string& name) const {
    if (const auto layer = layer_of(name)) return *layer < static_cast<uint64_t>(model.layers);
    const std::string module = module_of(name);
    return module == decoder_prefix_ + names_.embedding || module == names_.head ||
           module == decoder_prefix_ + "norm";
  }

  void check_untaken(const Model& model) {
    std::vector<std::string> names = store_.untaken();
    std::erase_if(names, is_auxiliary_tensor);
    for (const std::string& prefix : names_.unused_prefixes)
      std::erase_if(names, [&](const std::string& name) { return name.starts_with(prefix); });
    for (const std::string& name : names) {
      if (!is_inside(model, name)) continue;
      fail(store_.where(name), " has no place in the ", model.architecture,
           " that config.json describes, and leaving it out could change the output");
    }
    if (model.layer_limit)
      std::erase_if(names, [&](const std::string& name) { return layer_of(name).has_value(); });
    const std::string next_layer =
        concat(decoder_prefix_, "layers.", model.layers, ".", names_.first_norm, ".weight");
    require(std::ranges::count(names, next_layer) == 0, "config.json has num_hidden_layers ", model.layers,
            ", but the checkpoint has more layers, such as ", store_.stored_name(next_layer));
    if (!names.empty())
      warnings_.push_back(concat(store_.where(names.front()), and_others(names.size()), " is not used"));
  }

  TensorStore store_;
  QuantizationScheme scheme_;
  DecoderNames names_;
  std::string decoder_prefix_;
  std::vector<std::string> conflicts_;
  std::vector<std::string> warnings_;
  std::optional<std::string> kv_scale_fault_;
  int64_t duplicate_bytes_ = 0;
};

}  // namespace

std::unique_ptr<WeightSource> stored_source(const std::filesystem::path& folder, QuantizationScheme scheme) {
  return std::make_unique<StoredSource>(folder, std::move(scheme));
}

}  // namespace nybble
