// Which experts a cache keeps. tests/engine/offload_test.cpp holds whole layers against resident ones.
#include <gmock/gmock.h>

#include "nybble/layers/arena.h"
#include "tests/backends/conformance.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;
using Fetch = KernelTest<FetchExpertsOp>;

// Layers of four experts that choose one for a token. All bytes of a record are 10 × its layer + its expert.
class Cache {
 public:
  Cache(const Target<FetchExpertsOp>& target, int64_t places, int64_t share)
      : kernel_(target.kernel), device_(&target.device()), arena_(*device_, 1 << 20, "a cache") {
    op_ = {{.gate_up = {.experts = kExperts}, .down = {.experts = kExperts}}, places};
    arguments_ = {.share = share,
                  .parts = {{{arena_.take(places * kBytes), kBytes}}},
                  .contents = arena_.store<CachedExpert>(std::vector<CachedExpert>(places)),
                  .traffic = arena_.store<ExpertTraffic>(std::vector<ExpertTraffic>(1)),
                  .expert_map = arena_.store<int32_t>(std::vector<int32_t>(kExperts))};
    records_ = device_->allocate_staging(kLayers * kExperts * kBytes);
    for (int64_t index = 0; index < kLayers * kExperts; ++index)
      std::fill_n(records_.get() + index * kBytes, kBytes,
                  std::byte(index / kExperts * 10 + index % kExperts));
  }

  // A token chooses each of `experts`. Gives the misses, once it has found each expert through the map.
  int64_t use(int64_t layer, const std::vector<int32_t>& experts) {
    std::vector<float> logits(experts.size() * kExperts);
    for (size_t token = 0; token < experts.size(); ++token) logits[token * kExperts + experts[token]] = 1;
    arguments_.router = {
        MatrixView::dense(arena_.store<float>(logits), DType::kFloat32, std::ssize(experts), kExperts)};
    const int64_t misses = fetch(layer, false);
    expect_mapped(layer, experts);
    return misses;
  }

  // After a use(), whose router it keeps.
  int64_t fetch(int64_t layer, bool ahead) {
    arguments_.first_name = 1 + layer * kExperts;
    arguments_.records = records_.get() + layer * kExperts * kBytes;
    arguments_.ahead = ahead;
    const int64_t earlier_misses = read(arguments_.traffic).misses;
    op_.validate(arguments_, device_->description());
    kernel_->launch(
        op_, arguments_,
        {&device_->description(), device_->stream(), workspace_, FetchExpertsOp::kMostWorkspaceBytes});
    return read(arguments_.traffic).misses - earlier_misses;
  }

  void expect_mapped(int64_t layer, const std::vector<int32_t>& experts) {
    for (const int32_t expert : experts) {
      const int32_t place = read(arguments_.expert_map + expert);
      EXPECT_EQ(read(arguments_.parts[0].places + (place + 1) * kBytes - 1), std::byte(layer * 10 + expert));
    }
  }

 private:
  static constexpr int64_t kLayers = 3;
  static constexpr int64_t kExperts = 4;
  static constexpr int64_t kBytes = 48;

  template <class Value>
  Value read(const Value* address) {
    Value value{};
    device_->download(&value, address, sizeof(Value));
    return value;
  }

  const Kernel<FetchExpertsOp>* kernel_;
  Device* device_;
  Arena arena_;
  std::byte* workspace_ = arena_.take(FetchExpertsOp::kMostWorkspaceBytes);
  Buffer records_;
  FetchExpertsOp op_;
  FetchExpertsOp::Arguments arguments_;
};

TEST_P(Fetch, TheLeastRecentlyUsedGoesFirst) {
  Cache cache(target(), 4, 2);
  EXPECT_EQ(cache.use(0, {0, 1, 0}), 2);
  EXPECT_EQ(cache.use(1, {0, 1}), 2);
  EXPECT_EQ(cache.use(0, {0}), 0);
  EXPECT_EQ(cache.use(1, {2}), 1);
  EXPECT_EQ(cache.use(1, {0, 1}) + cache.use(0, {0}), 0);
  EXPECT_EQ(cache.use(0, {1}), 1);
}

TEST_P(Fetch, AMissNeverEvictsWhatTheSameCallUses) {
  Cache cache(target(), 4, 4);
  cache.use(0, {3});
  cache.use(1, {0, 1, 2});
  EXPECT_EQ(cache.use(0, {0, 1, 2, 3}), 3);
}

TEST_P(Fetch, APromptPassesThroughWithoutEvictingWhatDecodingUses) {
  Cache cache(target(), 7, 2);
  for (const int64_t layer : {0, 1, 2}) cache.use(layer, {1});
  for (const int64_t layer : {0, 1, 2, 0, 1, 2}) cache.use(layer, {0, 1, 2, 3});
  for (const int64_t layer : {0, 1, 2}) EXPECT_EQ(cache.use(layer, {1}), 0) << layer;
}

TEST_P(Fetch, StepsThatUseEveryExpertStillHit) {
  Cache cache(target(), 8, 2);
  std::vector<int64_t> misses;
  for (int step = 0; step < 3; ++step) {
    misses.push_back(0);
    for (const int64_t layer : {0, 1, 2}) misses.back() += cache.use(layer, {0, 1, 2, 3});
  }
  EXPECT_THAT(misses, ElementsAre(12, 8, 8));
}

TEST_P(Fetch, ACallAheadTakesOnlyPlacesThatTheLayerBeforeDoesNotHold) {
  for (const int64_t places : {4, 6, 8, 9}) {
    Cache cache(target(), places, 1);
    const int64_t room = std::min<int64_t>(places - 4, 4);
    cache.use(0, {0, 1, 2, 3});
    for (const int64_t layer : {1, 2}) {
      EXPECT_EQ(cache.fetch(layer, true), room) << places;
      cache.expect_mapped(layer - 1, {0, 1, 2, 3});
      EXPECT_EQ(cache.use(layer, {0, 1, 2, 3}), 4 - room) << places;
    }
  }
}

NYBBLE_TEST_EVERY_KERNEL(Fetch, FetchExpertsOp);

}  // namespace
}  // namespace nybble::test
