#include "nybble/ops/latent.h"

#include <bit>

#include "nybble/ops/checker.h"

namespace nybble {
namespace {

bool is_power_of_two(int value) { return value > 0 && std::has_single_bit(static_cast<unsigned>(value)); }

void check_rows(const Checker& check, std::string_view name, const PagedRows& rows) {
  check.aligned_pointer(name, rows.pages);
  check.that(rows.page_table != nullptr, name, " has no page table");
}

void check_step(const Checker& check, const LatentShape& shape, const RaggedBatch& batch,
                const float* frequencies, const DeviceDescription& device) {
  check.pointer("batch.run_starts", batch.run_starts);
  check.pointer("batch.token_sequences", batch.token_sequences);
  check.pointer("batch.positions", batch.positions);
  check.aligned_pointer("frequencies", frequencies);
  check.that(shape.format != KvFormat::kFloat32 || device.backend == Backend::kReference,
             "only the reference back end has a float32 KV cache");
}

void check_compressor(const Checker& check, const LatentStoreOp::Compressor& compressor) {
  check.aligned_pointer("position_bias", compressor.position_bias);
  check.aligned_pointer("a compressor's norm", compressor.norm);
}

}  // namespace

std::string LatentShape::describe() const {
  return concat(name_of(format), " rows of ", dimension, ", window ", window,
                ratio > 0 ? concat(", ratio ", ratio) : "");
}

void LatentShape::validate() const {
  require(format == KvFormat::kFp8E4m3 || !is_quantized(format),
          "DeepSeek-V4's KV cache must be fp8_e4m3, as the model was trained, or bf16, not ",
          name_of(format));
  require(rotated > 0 && rotated <= dimension && rotated % 8 == 0 && dimension % 8 == 0 && window > 0,
          "latent attention needs a window, and rows and rotated parts that are multiples of 8, not ",
          dimension, " and ", rotated);
  require(ratio == 0 || (is_power_of_two(ratio) && ratio > 1 && ratio <= kCompressedPageTokens),
          "a compression ratio must be 0, or a power of two from 2 to ", kCompressedPageTokens, ", not ",
          ratio);
  require(indexed() ? is_power_of_two(index_dimension) && index_dimension >= rotated : index_dimension == 0,
          "index keys go with a ratio of ", kIndexedRatio, ", and their size must be a power of two from ",
          rotated, " up, not ", index_dimension);
  require(!is_quantized(format) ||
              (row().codes() % LatentRow::kBlock == 0 && index_dimension % IndexRow::kBlock == 0),
          "the fp8_e4m3 KV cache needs blocks of ", LatentRow::kBlock, " in a row's ", row().codes(),
          " unrotated elements, and of ", IndexRow::kBlock, " in an index key; kv_cache_dtype bf16 does not");
}

void LatentStoreOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  validate_settings();
  const Checker check(kName, device);
  check_step(check, shape, arguments.batch, arguments.frequencies, device);
  check.aligned_matrix("latent", arguments.latent, arguments.tokens(), shape.dimension, DType::kFloat32);
  check.aligned_pointer("norm", arguments.norm);
  check_rows(check, "cache.window", arguments.cache.window);
  if (shape.ratio == 0) return;
  check.aligned_matrix("compressor_inputs", arguments.compressor_inputs, arguments.tokens(),
                       shape.pending_width(), DType::kFloat32);
  check_rows(check, "cache.pending", arguments.cache.pending);
  check_rows(check, "cache.entries", arguments.cache.entries);
  check_compressor(check, arguments.entries);
  if (!shape.indexed()) return;
  check_rows(check, "cache.index_keys", arguments.cache.index_keys);
  check_compressor(check, arguments.index_keys);
}

std::string SelectEntriesOp::describe() const {
  return concat(heads, " heads of ", shape.index_dimension, ", ",
                is_quantized(shape.format) ? "mxfp4" : name_of(shape.format), " keys, top ", top_k);
}

void SelectEntriesOp::validate_settings() const {
  shape.validate();
  require(shape.indexed() && heads > 0 && top_k > 0 && max_context > 0, kName, " needs a ratio of ",
          kIndexedRatio, ", and heads, top_k and max_context above 0");
}

void SelectEntriesOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  validate_settings();
  const Checker check(kName, device);
  const int64_t tokens = arguments.tokens();
  check_step(check, shape, arguments.batch, arguments.frequencies, device);
  check.activations("queries", arguments.queries, tokens, int64_t{heads} * shape.index_dimension);
  check.aligned_matrix("head_weights", arguments.head_weights, tokens, heads, DType::kFloat32);
  check.aligned_matrix("chosen", arguments.chosen, tokens, top_k, DType::kFloat32);
  check_rows(check, "cache.index_keys", arguments.cache.index_keys);
}

std::string LatentAttentionOp::describe() const {
  return concat(heads, " heads, ", shape.describe(), shape.indexed() ? concat(", top ", top_k) : "");
}

void LatentAttentionOp::validate_settings() const {
  shape.validate();
  require(heads > 0 && (shape.indexed() ? top_k > 0 : top_k == 0), kName,
          " needs heads, and a top_k only at a ratio of ", kIndexedRatio);
}

void LatentAttentionOp::validate(const Arguments& arguments, const DeviceDescription& device) const {
  validate_settings();
  const Checker check(kName, device);
  const int64_t tokens = arguments.tokens();
  check_step(check, shape, arguments.batch, arguments.frequencies, device);
  check.activations("queries", arguments.queries, tokens, int64_t{heads} * shape.dimension);
  check.activations("output", arguments.output, tokens, int64_t{heads} * shape.dimension);
  check.pointer("sinks", arguments.sinks);
  check_rows(check, "cache.window", arguments.cache.window);
  if (shape.ratio > 0) check_rows(check, "cache.entries", arguments.cache.entries);
  if (shape.indexed()) check.aligned_matrix("chosen", arguments.chosen, tokens, top_k, DType::kFloat32);
}

}  // namespace nybble
