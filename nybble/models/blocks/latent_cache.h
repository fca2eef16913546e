// DeepSeek-V4's attention between its projections, with the state that it declares.
#pragma once

#include "nybble/ops/latent.h"
#include "nybble/program/program.h"

namespace nybble {

struct CompressorVectors {
  VectorId position_bias = {};
  VectorId norm = {};
};

struct LatentIndexer {
  int heads = 0;
  int top_k = 0;
  Value queries;       // [tokens, heads * index_dimension]
  Value head_weights;  // [tokens, heads], float32
  CompressorVectors compressor;
};

// As ops/latent.h describes them.
struct LatentOperands {
  Value queries;
  Value latent;  // float32
  VectorId frequencies = {};
  VectorId norm = {};
  VectorId sinks = {};
  Value compressor_inputs = {};  // float32; this and `compressor` are unused at ratio 0
  CompressorVectors compressor = {};
  LatentIndexer indexer = {};  // only if the shape is indexed
};

// Gives the heads' outputs, as wide as the queries. The format in `shape` is ignored: the Target's is used.
Value attend_to_latents(Program& program, const LatentShape& shape, const LatentOperands& operands);

}  // namespace nybble
