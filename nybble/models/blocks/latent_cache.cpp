#include "nybble/models/blocks/latent_cache.h"

namespace nybble {
namespace {

LatentShape shape_for(LatentShape shape, const Target& target) {
  shape.format = target.kv_format;
  shape.validate();
  return shape;
}

// The compressors' unfinished entries are rows with a window, so they roll back and resume as any others do.
class Cache {
 public:
  Cache(Program& program, const LatentShape& shape, int top_k) {
    const auto declare = [&](auto rows_of) {
      return program.add_state(
          [=](const Target& target) -> StateKind { return rows_of(shape_for(shape, target)); });
    };
    window_ = declare([](const LatentShape& stored) { return Rows{stored.row().bytes(), 1, stored.window}; });
    if (shape.ratio == 0) return;
    pending_ = declare([](const LatentShape& stored) {
      return Rows{.row_bytes = stored.pending_width() * size_of(DType::kFloat32),
                  .window = stored.pending_tokens(),
                  .most_read = 1};  // a row is read only as its entries are made
    });
    entries_ = declare([top_k](const LatentShape& stored) {
      return Rows{stored.row().bytes(), stored.ratio, 0, kCompressedPageTokens, stored.indexed() ? top_k : 0};
    });
    if (!shape.indexed()) return;
    index_keys_ = declare([](const LatentShape& stored) {
      return Rows{stored.index_row().bytes(), stored.ratio, 0, kCompressedPageTokens};
    });
  }

  [[nodiscard]] LatentCache view(const Frame& frame) const {
    const auto rows = [&](std::optional<StateId> state) {
      if (!state) return PagedRows{};
      const RaggedBatch batch = frame.batch(*state);
      return PagedRows{frame.pages(*state), batch.page_table, batch.page_table_stride};
    };
    return {rows(window_), rows(pending_), rows(entries_), rows(index_keys_)};
  }

 private:
  std::optional<StateId> window_;
  std::optional<StateId> pending_;
  std::optional<StateId> entries_;
  std::optional<StateId> index_keys_;
};

void store(Program& program, const LatentShape& shape, const LatentOperands& operands, const Cache& cache) {
  const auto op = [shape](const Target& target) { return LatentStoreOp{shape_for(shape, target)}; };
  const auto arguments = [=](const LatentStoreOp&, Frame& frame) {
    const auto compressor = [&](bool is_used, const CompressorVectors& vectors) {
      return is_used
                 ? LatentStoreOp::Compressor{frame.vector(vectors.position_bias), frame.vector(vectors.norm)}
                 : LatentStoreOp::Compressor{};
    };
    return LatentStoreOp::Arguments{frame.read(operands.latent),
                                    shape.ratio > 0 ? frame.read(operands.compressor_inputs) : MatrixView{},
                                    frame.vector(operands.frequencies),
                                    frame.vector(operands.norm),
                                    compressor(shape.ratio > 0, operands.compressor),
                                    compressor(shape.indexed(), operands.indexer.compressor),
                                    frame.step().batch,
                                    cache.view(frame)};
  };
  program.body.emplace_back("cache_rows", Call<LatentStoreOp>{op, arguments});
}

Value select(Program& program, const LatentShape& shape, const LatentOperands& operands, const Cache& cache) {
  const LatentIndexer indexer = operands.indexer;
  const Value chosen = program.add_value(indexer.top_k, Precision::kFloat32);
  const auto op = [=](const Target& target) {
    return SelectEntriesOp{shape_for(shape, target), indexer.heads, indexer.top_k,
                           static_cast<int>(target.max_context)};
  };
  const auto arguments = [=, frequencies = operands.frequencies](const SelectEntriesOp&, Frame& frame) {
    return SelectEntriesOp::Arguments{frame.read(indexer.queries), frame.read(indexer.head_weights),
                                      frame.vector(frequencies),   frame.step().batch,
                                      cache.view(frame),           frame.write(chosen)};
  };
  program.body.emplace_back("indexer", Call<SelectEntriesOp>{op, arguments});
  return chosen;
}

}  // namespace

Value attend_to_latents(Program& program, const LatentShape& shape, const LatentOperands& operands) {
  const Cache cache(program, shape, operands.indexer.top_k);
  store(program, shape, operands, cache);
  const Value chosen = shape.indexed() ? select(program, shape, operands, cache) : Value{};
  const Value output = program.add_value(operands.queries.columns);
  const auto op = [=, heads = static_cast<int>(output.columns / shape.dimension)](const Target& target) {
    return LatentAttentionOp{shape_for(shape, target), heads, static_cast<int>(chosen.columns)};
  };
  const auto arguments = [=](const LatentAttentionOp&, Frame& frame) {
    return LatentAttentionOp::Arguments{frame.read(operands.queries),
                                        frame.vector(operands.frequencies),
                                        frame.vector(operands.sinks),
                                        frame.step().batch,
                                        cache.view(frame),
                                        shape.indexed() ? frame.read(chosen) : MatrixView{},
                                        frame.write(output)};
  };
  program.body.emplace_back("latent_attention", Call<LatentAttentionOp>{op, arguments});
  return output;
}

}  // namespace nybble
