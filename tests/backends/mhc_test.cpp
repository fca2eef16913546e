#include <cmath>

#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

constexpr double kMhcTolerance = 0.004;

struct MhcCase {
  MhcShape shape;
  int64_t tokens = 0;
  MhcSettings settings = {};
  bool normalizes = true;
  float sharpness = 1;  // multiplies the logits
  Spacing spacing = Spacing::kDense;
  int64_t bad_token = -1;                   // whose inputs are all NaN
  std::vector<int32_t> selected_rows = {};  // for the head
};

// Puts one case's arguments on a rig, and remembers which of them are results.
class MhcRig {
 public:
  MhcRig(Device& device, const MhcCase& problem) : rig_(device), problem_(problem) {}

  MhcPreOp::Arguments arguments(const MhcPreOp& /*op*/) {
    return {residual(), weights(kMhcMixes), new_mixing(), new_streams("layer_input", 1)};
  }

  MhcPostOp::Arguments arguments(const MhcPostOp& /*op*/) {
    return {rig_.input("layer_output", by_token(problem_.shape.hidden, 2), problem_.shape.dtype,
                       problem_.spacing),
            residual(),
            {floats("post", kMhcStreams, 3), floats("combination", kMhcPairs, 4)},
            new_streams("output", kMhcStreams)};
  }

  MhcPostPreOp::Arguments arguments(const MhcPostPreOp& op) {
    return {arguments(MhcPostOp{op.shape}), weights(kMhcMixes), new_mixing(), new_streams("layer_input", 1)};
  }

  MhcHeadOp::Arguments arguments(const MhcHeadOp& /*op*/) {
    const MatrixView streams = residual();
    if (!problem_.selected_rows.empty()) problem_.tokens = std::ssize(problem_.selected_rows);
    return {streams, weights(kMhcStreams), new_streams("output", 1),
            rig_.input("selected_rows", problem_.selected_rows)};
  }

  MhcSinkhornOp::Arguments arguments(const MhcSinkhornOp& /*op*/) {
    return {floats("mixes", kMhcMixes, 5), scales(kMhcMixes), bases(kMhcMixes),
            new_floats("pre", kMhcStreams), new_mixing()};
  }

  template <class Op>
  std::vector<HostMatrix> run(const Kernel<Op>& kernel, const Op& op) {
    rig_.run(kernel, op, arguments(op));
    std::vector<HostMatrix> results;
    for (const MatrixView& output : outputs_) results.push_back(rig_.read(output));
    return results;
  }

 private:
  [[nodiscard]] HostMatrix by_token(int64_t columns, uint64_t seed) const {
    HostMatrix values = random_matrix(problem_.tokens, columns, seed);
    if (problem_.bad_token >= 0) std::fill_n(&values.at(problem_.bad_token, 0), columns, NAN);
    return values;
  }

  MatrixView residual() {
    return rig_.input("residual", by_token(problem_.shape.residual_columns(), 1), problem_.shape.dtype,
                      problem_.spacing);
  }

  MatrixView floats(const char* name, int64_t columns, uint64_t seed) {
    return rig_.input(name, by_token(columns, seed), DType::kFloat32, loosen(problem_.spacing));
  }

  const float* scales(int mixes) {
    std::vector<float> values = {0.7F, 1.3F, 2.1F};
    values.resize(mixes == kMhcMixes ? 3 : 1);
    for (float& value : values) value *= problem_.sharpness;
    return rig_.input("scales", values);
  }

  const float* bases(int mixes) { return rig_.input("bases", random_matrix(1, mixes, 6).values); }

  MhcWeights weights(int mixes) {
    const int64_t columns = problem_.shape.residual_columns();
    HostMatrix projection = random_matrix(mixes, columns, 7, 1 / std::sqrt(static_cast<float>(columns)));
    for (float& value : projection.values) value *= 1.003F;  // it has more bits than bf16
    return {rig_.input("projection", projection.values), scales(mixes), bases(mixes),
            problem_.normalizes
                ? rig_.input("norm", random_matrix(1, problem_.shape.hidden, 8, 0.5F, 1), DType::kBFloat16)
                : MatrixView{}};
  }

  MatrixView new_streams(const char* name, int streams) {
    return outputs_.emplace_back(rig_.output(name, problem_.tokens, streams * problem_.shape.hidden,
                                             problem_.shape.dtype, problem_.spacing));
  }

  MatrixView new_floats(const char* name, int64_t columns) {
    return outputs_.emplace_back(
        rig_.output(name, problem_.tokens, columns, DType::kFloat32, loosen(problem_.spacing)));
  }

  MhcMixing new_mixing() {
    return {new_floats("new post", kMhcStreams), new_floats("new combination", kMhcPairs)};
  }

  Rig rig_;
  MhcCase problem_;
  std::vector<MatrixView> outputs_;
};

template <class Op>
Op make_op(const MhcCase& problem) {
  Op op;
  if constexpr (requires { op.shape; }) op.shape = problem.shape;
  if constexpr (requires { op.settings; }) op.settings = problem.settings;
  return op;
}

template <class Op>
class MhcTest : public KernelTest<Op> {
 protected:
  void expect_agreement(const MhcCase& problem) {
    const Op op = make_op<Op>(problem);
    const auto run = [&](Target<Op> target) {
      return MhcRig(target.device(), problem).run(*target.kernel, op);
    };
    const auto& expected = this->shared_result([&] { return run(reference_target<Op>()); });
    if (!this->admits(op, problem.tokens)) return;
    SCOPED_TRACE(concat(op.describe(), ", ", problem.tokens, " token(s)"));
    const std::vector<HostMatrix> actual = run(this->target());
    const double tolerance = problem.shape.dtype == DType::kFloat32 ? kFloatTolerance : kMhcTolerance;
    for (size_t index = 0; index < actual.size(); ++index) {
      EXPECT_TRUE(is_close(actual[index], expected[index], tolerance)) << "output " << index;
    }
  }

  void every_token_count() {
    for (const int64_t tokens : kTokenCounts) expect_agreement({{352}, tokens});
    for (const int64_t tokens : {31, 32, 384}) expect_agreement({{128}, tokens});
  }

  // Persistent blocks take several turns, and in the first case more than can wait for Sinkhorn's iteration.
  void large_batch() {
    expect_agreement({{8}, 70001});
    expect_agreement({{4096}, 500});
  }

  void a_bad_token_harms_no_other() {
    const Op op = make_op<Op>({{160}});
    if (!this->admits(op, 130)) return;
    const auto run = [&](int64_t bad_token) {
      return MhcRig(this->target().device(), {.shape = {160}, .tokens = 130, .bad_token = bad_token})
          .run(*this->target().kernel, op);
    };
    const std::vector<HostMatrix> clean = run(-1);
    std::vector<HostMatrix> spoilt = run(3);
    for (size_t index = 0; index < clean.size(); ++index) {
      std::copy_n(&clean[index].values[3 * clean[index].columns], clean[index].columns,
                  &spoilt[index].at(3, 0));
      EXPECT_TRUE(is_close(spoilt[index], clean[index], 0)) << "output " << index;
    }
  }

  void widths_and_strides() {
    for (const int64_t hidden : {8, 160, 520, 4096, 7168, 16384}) {
      expect_agreement({.shape = {hidden}, .tokens = 7, .spacing = Spacing::kPadded});
    }
  }

  void settings_and_types() {
    const MhcSettings unusual{0.3F, 0.05F, 0.02F, 1.5F, 3, true, 0.4F};
    expect_agreement({.shape = {64}, .tokens = 9, .settings = unusual});
    expect_agreement({.shape = {64}, .tokens = 9, .normalizes = false});
    expect_agreement({.shape = {64}, .tokens = 40, .sharpness = 30});
    if (this->backend() == Backend::kCuda) return;
    for (const DType dtype : {DType::kFloat16, DType::kFloat32}) expect_agreement({{131, dtype}, 9, unusual});
  }
};

#define NYBBLE_TEST_MHC(Suite)                                           \
  using Suite = MhcTest<Suite##Op>;                                      \
  TEST_P(Suite, EveryTokenCount) { every_token_count(); }                \
  TEST_P(Suite, LargeBatch) { large_batch(); }                           \
  TEST_P(Suite, ABadTokenHarmsNoOther) { a_bad_token_harms_no_other(); } \
  TEST_P(Suite, WidthsAndStrides) { widths_and_strides(); }              \
  TEST_P(Suite, SettingsAndTypes) { settings_and_types(); }              \
  NYBBLE_TEST_AGAINST_REFERENCE(Suite, Suite##Op)

NYBBLE_TEST_MHC(MhcPre);
NYBBLE_TEST_MHC(MhcPost);
NYBBLE_TEST_MHC(MhcPostPre);
NYBBLE_TEST_MHC(MhcHead);
NYBBLE_TEST_MHC(MhcSinkhorn);

using MhcHeadRows = KernelTest<MhcHeadOp>;

TEST_P(MhcHeadRows, AreThoseOfTheWholeResult) {
  const MhcHeadOp op{{160}};
  MhcCase problem{.shape = op.shape, .tokens = 130, .spacing = Spacing::kPadded};
  const auto run = [&] { return MhcRig(target().device(), problem).run(*target().kernel, op).front(); };
  if (!admits(op, problem.tokens)) return;
  const HostMatrix whole = run();
  for (const int64_t count : {1, 9, 120}) {
    std::vector<int64_t> rows = index_range(0, count);
    for (int64_t& row : rows) row = (129 + 7 * row) % problem.tokens;
    problem.selected_rows.assign(rows.begin(), rows.end());
    EXPECT_TRUE(is_close(run(), whole.select_rows(rows), 0)) << count << " rows";
  }
}

NYBBLE_TEST_EVERY_KERNEL(MhcHeadRows, MhcHeadOp);

using MhcPostByHand = KernelTest<MhcPostOp>;

TEST_P(MhcPostByHand, TheFirstIndexIsTheSource) {
  const MhcPostOp op{{8}};
  if (!admits(op, 1)) return;
  // Stream i holds i + 1, and goes to stream i + 1; stream 0 gets only 2 · 8 from the sublayer.
  HostMatrix residual(1, 32);
  HostMatrix expected(1, 32, 16);
  HostMatrix combination(1, kMhcPairs);
  HostMatrix post(1, kMhcStreams);
  for (int column = 0; column < 32; ++column) {
    const int stream = column / 8;
    residual.at(0, column) = static_cast<float>(stream + 1);
    if (stream > 0) expected.at(0, column) = static_cast<float>(stream);
  }
  for (const int pair : {1, 6, 11}) combination.at(0, pair) = 1;
  post.at(0, 0) = 2;
  Rig rig(target().device());
  const MhcPostOp::Arguments arguments{
      rig.input("layer_output", HostMatrix(1, 8, 8), DType::kBFloat16),
      rig.input("residual", residual, DType::kBFloat16),
      {rig.input("post", post, DType::kFloat32), rig.input("combination", combination, DType::kFloat32)},
      rig.output("output", 1, 32, DType::kBFloat16)};
  rig.run(*target().kernel, op, arguments);
  EXPECT_TRUE(is_close(rig.read(arguments.output), expected, 0));
}

NYBBLE_TEST_EVERY_KERNEL(MhcPostByHand, MhcPostOp);

}  // namespace
}  // namespace nybble::test
