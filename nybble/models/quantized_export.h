// The tensors of a compressed-tensors checkpoint that loads as a plain one does under ModelOptions::quantize.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "nybble/checkpoint/tensor_store.h"
#include "nybble/models/model.h"

namespace nybble {

struct ExportedTensor {
  std::string name;
  std::string_view dtype;  // as safetensors spells it
  TensorShape shape;
  int64_t bytes = 0;
};

// Tensors that are made together: one that is copied, or those of the matrices that share a global scale.
struct ExportPart {
  std::vector<ExportedTensor> tensors;
  const WeightStack* stack = nullptr;  // null for a copy
  int64_t expert = 0;
};

// Takes the next bytes of a tensor, which are valid only during the call.
using TensorSink = std::function<void(const std::string& name, std::span<const std::byte> bytes)>;

// Fused experts come out as a module for each expert and projection, because the format holds only matrices.
class QuantizedExport {
 public:
  // Reads no weights. Refuses a checkpoint that holds quantised ones.
  QuantizedExport(const std::filesystem::path& folder, WeightFormat format);
  QuantizedExport(const QuantizedExport&) = delete;
  QuantizedExport& operator=(const QuantizedExport&) = delete;

  [[nodiscard]] const std::vector<ExportPart>& parts() const { return parts_; }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return model_.warnings; }

  // Holds one quantised matrix at a time, and leaves none of the source's pages in the process.
  void produce(const ExportPart& part, const TensorSink& sink) const;

 private:
  void add_layer(const std::string& prefix, const LayerWeights& layer, const std::string& experts_module);
  void add_projections(const WeightStack& stack, int64_t expert, const std::string& prefix,
                       const std::vector<std::string_view>& names);
  void copy(const std::string& name, const TensorSink& sink) const;

  Model model_;
  TensorStore store_;  // what stays untaken in it is copied
  std::vector<ExportPart> parts_;
};

}  // namespace nybble
