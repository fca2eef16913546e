#include "nybble/models/quantized_export.h"

#include <algorithm>

#include "nybble/checkpoint/stored_weights.h"
#include "nybble/models/weight_source.h"
#include "nybble/program/fusion.h"

namespace nybble {
namespace {

constexpr size_t kCopyBytes = 1 << 20;

void require_plain(const WeightStack& stack) {
  for (const WeightMatrix& matrix : stack.matrices) {
    require(!is_quantized(matrix.format), matrix.name, " is already quantised, to ", name_of(matrix.format),
            "; start from a plain checkpoint");
  }
}

std::string_view role_of(WeightKind kind) {
  if (kind == WeightKind::kAttention) return "attention";
  if (kind == WeightKind::kHead) return "head";
  return kind == WeightKind::kExperts ? "experts" : "mlp";
}

}  // namespace

std::span<const WeightMatrix> ProjectionGroup::matrices() const {
  return std::span(stack->matrices).subspan(expert * modules.size(), modules.size());
}

QuantizedExport::QuantizedExport(const std::filesystem::path& folder, const ModelOptions& options)
    : model_(open_model(folder.string(), options)), store_(folder) {
  Program& program = model_.program;
  fuse(program);  // which settles the matrices that share a global scale
  bool has_plain_head = false;
  for (const WeightId id : program.used_weights()) {
    const Weight& weight = program[id];
    require_plain(weight.stack);
    if (is_quantized(weight.stack.format)) add_groups(weight);
    // A tied pair may be stored under either name or both, and comes out as the embedding alone.
    if (weight.kind == WeightKind::kEmbedding)
      add_copy(weight.modules.front() + ".weight", weight.stack.matrices.front().name);
    if (weight.kind != WeightKind::kHead) continue;
    head_is_embedding_ = false;
    has_plain_head = !is_quantized(weight.stack.format);
  }
  const std::string head = concat(kHeadModule, ".weight");
  if (!has_plain_head && store_.find(head) != nullptr) store_.take(head);
  for (const std::string& name : store_.untaken()) add_copy(name, name);
}

void QuantizedExport::add_groups(const Weight& weight) {
  for (int64_t expert = 0; expert < weight.stack.experts; ++expert) {
    ProjectionGroup& group =
        groups_.emplace_back(ProjectionGroup{role_of(weight.kind), {}, &weight.stack, expert});
    const std::string prefix =
        weight.experts_module.empty() ? "" : concat(weight.experts_module, ".", expert, ".");
    for (const std::string& module : weight.modules) group.modules.push_back(prefix + module);
    for (const WeightMatrix& matrix : group.matrices()) {
      // A fused tensor's expert is named "tensor[E]".
      store_.take(matrix.name.substr(0, matrix.name.find('[')));
    }
  }
}

void QuantizedExport::add_copy(const std::string& name, const std::string& stored_name) {
  copies_.push_back({name, stored_name, &store_.take(stored_name)});
}

std::vector<OwnedWeightMatrix> QuantizedExport::quantize(const ProjectionGroup& group) const {
  const std::optional<float> shared_scale = group.stack->shared_scale(group.expert);
  std::vector<OwnedWeightMatrix> quantized;
  for (const WeightMatrix& matrix : group.matrices()) {
    quantized.push_back(convert(matrix, group.stack->format, shared_scale));
    model_.release(matrix);
  }
  return quantized;
}

void QuantizedExport::copy(const CopiedTensor& copied,
                           const std::function<void(std::span<const std::byte>)>& sink) const {
  const std::optional<WeightFormat> format = plain_format_of(copied.tensor->dtype);
  for (std::span<const std::byte> rest = copied.tensor->bytes; !rest.empty();) {
    const std::span<const std::byte> piece = rest.first(std::min(rest.size(), kCopyBytes));
    if (format) finite_floats(store_, copied.stored_name, *format, piece);
    sink(piece);
    store_.mappings()->drop_pages(piece);
    rest = rest.subspan(piece.size());
  }
}

}  // namespace nybble
