#include "tests/backends/conformance.h"
#include "tests/support/weights.h"

namespace nybble::test {
namespace {

class Embedding : public KernelTest<EmbeddingOp> {
 protected:
  void check(const TestWeights& table, int64_t tokens, float multiplier, Spacing spacing, int copies = 1) {
    const EmbeddingOp op{table.stack.shape(), multiplier, copies};
    if (!admits(op, tokens)) return;
    SCOPED_TRACE(concat(op.describe(), ", ", tokens, " token(s)"));
    const WeightMatrix& source = table.stack.matrices.front();
    std::vector<int32_t> ids(tokens);
    HostMatrix expected(tokens, source.columns);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t id = (source.rows - 1 + token * token) % source.rows;  // the last, the first, and repeats
      ids[token] = static_cast<int32_t>(id);
      if (source.recipe) {
        decode_row(generate_rows(source, std::span(&id, 1)).matrix, 0, expected.row(token));
      } else {
        decode_row(source, id, expected.row(token));
      }
    }
    for (float& value : expected.values) value *= multiplier;

    std::vector<int32_t> draws;
    for (int64_t token = 1; token < tokens; token += 3) {
      draws.push_back(std::exchange(ids[token], ~static_cast<int32_t>(draws.size())));
    }

    const LoadedWeights loaded(target().device(), table);
    Rig rig(target().device());
    const DType dtype = copies > 1 ? rig.activation_dtype() : DType::kFloat32;
    const EmbeddingOp::Arguments arguments{
        rig.input("token_ids", ids), loaded.packed,
        rig.output("output", tokens, copies * source.columns, dtype, spacing), rig.input("draws", draws)};
    rig.run(*target().kernel, op, arguments);
    const HostMatrix output = rig.read(arguments.output);
    for (int copy = 0; copy < copies; ++copy) {
      EXPECT_TRUE(
          is_close(output.select_columns(index_range(copy * source.columns, source.columns)), expected, 0));
    }
  }
};

TEST_P(Embedding, CopiesRowsExactly) {
  for (const auto& [vocabulary, hidden] : {std::pair{259, 64}, {1000, 232}, {37, 2880}, {5, 8}}) {
    const TestWeights table = random_weights({WeightFormat::kBFloat16, 1, vocabulary, hidden}, 1);
    check(table, 1, 1, Spacing::kDense);
    check(table, 130, 12, Spacing::kPadded);
  }
}

TEST_P(Embedding, StartsSeveralStreamsOfActivations) {
  check(random_weights({WeightFormat::kBFloat16, 1, 259, 520}, 3), 9, 2, Spacing::kPadded, 4);
}

TEST_P(Embedding, ReadsAGeneratedTable) {
  check(generated_weights({WeightFormat::kBFloat16, 1, 5003, 160}, 2), 300, 1, Spacing::kDense);
}

NYBBLE_TEST_EVERY_KERNEL(Embedding, EmbeddingOp);

}  // namespace
}  // namespace nybble::test
