#include "nybble/checkpoint/safetensors.h"

#include <sys/stat.h>

#include "nybble/checkpoint/tensor_store.h"
#include "tests/checkpoint/scratch_folder.h"

namespace nybble {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string entry(const char* name, const char* dtype, const char* shape, const char* offsets) {
  return concat('"', name, R"(": {"dtype": ")", dtype, R"(", "shape": )", shape, R"(, "data_offsets": )",
                offsets, "}");
}

std::string file_of(const std::string& entries, size_t data_bytes) {
  return safetensors_file("{" + entries + "}  ", std::string(data_bytes, 'x'));
}

auto parse(const std::string& bytes) {
  return parse_safetensors(std::as_bytes(std::span(bytes)), "m.safetensors");
}

TEST(Safetensors, ReadsScalarsEmptyTensorsAndMetadata) {
  const std::string bytes =
      file_of(concat(R"("__metadata__": {"format": "pt"},)", entry("a", "BF16", "[2, 3]", "[4, 16]"), ",",
                     entry("b", "F32", "[]", "[0, 4]"), ",", entry("c", "U8", "[0, 9]", "[4, 4]")),
              16);
  const auto tensors = parse(bytes);
  ASSERT_EQ(tensors.size(), 3);
  const auto& [name, last] = tensors.back();
  EXPECT_EQ(name, "a");
  EXPECT_EQ(last.dtype, "BF16");
  EXPECT_THAT(last.shape, ElementsAre(2, 3));
  EXPECT_EQ(static_cast<const void*>(last.bytes.data()), &bytes[bytes.size() - 12]);
}

TEST(Safetensors, RefusesEachKindOfBadHeader) {
  const std::string good = entry("a", "U8", "[4]", "[0, 4]");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {file_of(entry("a", "U8", "[5]", "[0, 4]"), 4), "does not fit U8 [5]"},
      {file_of(entry("a", "F4", "[3]", "[0, 1]"), 1), "does not fit"},
      {file_of(entry("a", "U9", "[4]", "[0, 4]"), 4), "U9"},
      {file_of(entry("a", "U8", "[-4]", "[0, 4]"), 4), "a.shape[0]"},
      {file_of(entry("a", "U8", "null", "[0, 1]"), 1), "a.shape"},
      {file_of(entry("a", "U8", "[4294967296, 4294967296]", "[0, 0]"), 0), "too large"},
      {file_of(entry("a", "U8", "[4]", "[4, 0]"), 4), "a.data_offsets[1]"},
      {file_of(entry("a", "U8", "[4]", "[18446744073709551612, 0]"), 4), "a.data_offsets[0]"},
      {file_of(entry("a", "U8", "[4]", "[4]"), 4), "two offsets"},
      {file_of(good + "," + entry("b", "U8", "[4]", "[2, 6]"), 6), "b overlaps a"},
      {file_of(good + "," + entry("b", "U8", "[4]", "[5, 9]"), 9), "bytes before b"},
      {file_of(good + "," + entry("a", "U8", "[4]", "[4, 8]"), 8), "bytes before a"},
      {file_of(good, 5), "after its last tensor"},
      {file_of(R"("a": 1)", 0), "must be an object"},
      {safetensors_file("", ""), "not valid JSON"},
      {std::string(16, '\xFF'), "the limit is 100000000"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { return parse(bad.first); }),
                AllOf(HasSubstr("m.safetensors"), HasSubstr(bad.second)));
  }
}

TEST(Safetensors, EveryPrefixOfAFileIsCalledTruncated) {
  const std::string bytes = file_of(entry("a", "F16", "[4]", "[0, 8]"), 8);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(refusal([&] { return parse(bytes.substr(0, size)); }), HasSubstr("truncated")) << size;
  }
}

class Shards : public testing::Test {
 protected:
  Shards() { folder_.write("one.safetensors", file_of(entry("a", "U8", "[4]", "[0, 4]"), 4)); }

  TensorStore open_with_second(const std::string& shard) {
    folder_.write("model.safetensors.index.json",
                  R"({"weight_map": {"a": "one.safetensors", "b": ")" + shard + "\"}}");
    return TensorStore(folder_.path());
  }

  ScratchFolder folder_;
};

TEST_F(Shards, TracksWhatIsTaken) {
  folder_.write("two.safetensors", file_of(entry("b", "U8", "[2]", "[0, 2]"), 2));
  TensorStore store = open_with_second("two.safetensors");
  store.take("b", {2});
  store.take("b");
  EXPECT_EQ(store.taken_bytes(), 2);
  EXPECT_THAT(store.untaken(), ElementsAre("a"));
  EXPECT_THAT(refusal([&] {
                store.take("a", {2, 2});
              }),
              HasSubstr("one.safetensors: tensor a has shape [4]"));
  EXPECT_THAT(refusal([&] { store.take("c"); }), HasSubstr("tensor c is missing"));
}

TEST_F(Shards, StayInsideTheFolder) {
  const std::string absolute = folder_.path() / "one.safetensors";
  for (const std::string& shard :
       std::vector<std::string>{absolute, "../x", "sub/../../x", "", R"(one.safetensors\u0000x)"}) {
    EXPECT_THAT(refusal([&] { return open_with_second(shard); }), HasSubstr("not a file in the folder"))
        << shard;
  }
}

TEST_F(Shards, MayNotRepeatATensor) {
  std::filesystem::copy(folder_.path() / "one.safetensors", folder_.path() / "two.safetensors");
  EXPECT_THAT(refusal([&] { return open_with_second("two.safetensors"); }), HasSubstr("two.safetensors too"));
}

TEST_F(Shards, APipeIsRefusedWithoutWaiting) {
  ASSERT_EQ(mkfifo((folder_.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal([&] { return open_with_second("pipe"); }), HasSubstr("not a regular file"));
}

TEST_F(Shards, DroppingPagesHarmsNeitherTheFileNorOtherMemory) {
  const MappedFile file(folder_.path() / "one.safetensors");
  const std::vector<int> heap(1 << 18, 7);
  file.drop_pages(file.bytes());
  file.drop_pages(std::as_bytes(std::span(heap)));
  EXPECT_TRUE(file.text().ends_with("xxxx"));
  EXPECT_EQ(std::count(heap.begin(), heap.end(), 7), heap.size());
}

}  // namespace
}  // namespace nybble
