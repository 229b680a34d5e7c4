// The attnkit command, as a process: its results, messages and exit status.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "io/safetensors.hpp"
#include "layers/sparse_fixtures.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr const char* kRun = "run case --layer 0 --input case/io.safetensors --output out ";

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

// Works in a folder with one reference case, "case", which is also a model with an input.
class CliTest : public testing::Test {
 protected:
  CliTest() {
    const std::string config = gdn_config(kOddSizes);
    const Checkpoint checkpoint = seeded_checkpoint(config);
    folder.write("case/config.json", config);
    folder.write("case/case.json", R"({"layer": 0})");
    write_safetensors(folder / "case/model.safetensors", tensors_of(checkpoint));
    LoadedLayer loaded(reference_context(), checkpoint, {DType::kF64});
    io["input"] = random_input(45, kOddSizes.hidden);
    io["output"] = loaded.forward(io["input"]);
    io["conv_state"] = Array(loaded.cache.pool("conv").select(0, 0));
    io["recurrent_state"] = Array(loaded.cache.pool("recurrent").select(0, 0));
    write_io();
  }

  void use_paged_layer(const std::string& config) {
    const Checkpoint checkpoint = seeded_checkpoint(config);
    folder.write("case/config.json", config);
    write_safetensors(folder / "case/model.safetensors", tensors_of(checkpoint));
    io = {{"input", io["input"]}, {"output", reference_output(checkpoint, io["input"])}};
    write_io();
  }

  void write_io() const {
    Tensors tensors;
    if (!lists.empty()) tensors["topk_indices"] = tensor_of(lists, kOddSparse.top_k);
    for (const auto& [name, values] : io) tensors[name] = values.tensor();
    write_safetensors(folder / "case/io.safetensors", tensors);
  }

  // `setup` runs first, in the same shell.
  Outcome attnkit(const std::string& arguments, const std::string& setup = "true") const {
    const TemporaryFolder logs;
    const auto quoted = [](const fs::path& path) { return "'" + path.string() + "'"; };
    const fs::path command = fs::read_symlink("/proc/self/exe").parent_path() / "attnkit";
    const std::string line = "cd " + quoted(folder.path()) + " && " + setup + " && " +
                             quoted(command) + " " + arguments + " >" + quoted(logs / "out") +
                             " 2>" + quoted(logs / "err");
    const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor)
    return {WEXITSTATUS(status), logs.read("out"), logs.read("err")};
  }

  void expect_refusal(const std::string& arguments, int status, const std::string& cause) const {
    const Outcome outcome = attnkit(arguments);
    EXPECT_EQ(outcome.status, status) << arguments;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
    EXPECT_THAT(folder.list(), testing::ElementsAre("case")) << arguments;
  }

  double output_error() {
    const SafetensorsFile file(folder / "out");
    EXPECT_EQ(file.tensor("output").dtype(), DType::kF32);
    EXPECT_EQ(file.tensor("output").shape(), io["output"].tensor().shape());
    return relative_error(Array(file.tensor("output")).values(), io["output"].values());
  }

  TemporaryFolder folder;
  std::map<std::string, Array> io;
  Lists lists;
};

TEST_F(CliTest, RunWritesTheLayersOutput) {
  const std::vector<std::pair<std::string, DType>> runs = {
      {"", DType::kBF16},
      {"--device cpu", DType::kF32},
      {"--device cpu --dtype f16 --threads 1 --chunks 7,1,0,20", DType::kF16},
      {"--device reference --chunks 1 --tp 1 --pcp 1 --dcp 1 --page-size 16", DType::kF32}};
  for (const auto& [options, dtype] : runs) {
    fs::remove(folder / "out");
    const Outcome outcome = attnkit(kRun + options);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_LE(output_error(), error_limit(dtype)) << options;
  }
}

TEST_F(CliTest, RunTakesAnEmptyInputAndWarnsOfNaN) {
  io["input"].rows(3)[0] = NAN;
  write_io();
  EXPECT_THAT(attnkit(kRun + std::string("--chunks 1")).err, HasSubstr("not finite at token 3"));
  io["input"] = io["output"] = Array({0, kOddSizes.hidden});
  write_io();
  ASSERT_EQ(attnkit(kRun).status, 0);
  EXPECT_EQ(output_error(), 0);
}

TEST_F(CliTest, BadUsageExitsWithTwo) {
  const std::string run = kRun;
  expect_refusal("", 2, "expected a command");
  expect_refusal("frobnicate", 2, "frobnicate");
  expect_refusal("run case --layer 0 --output out", 2, "--input is required");
  expect_refusal(run + "--device tpu", 2, "unknown device 'tpu'");
  expect_refusal(run + "--dtype i32", 2, "expected f32, bf16 or f16");
  expect_refusal(run + "--dtype f64", 2, "expected f32, bf16 or f16");
  expect_refusal(run + "--kv-dtype i32", 2, "expected f8, bf16, f16 or f32");
  expect_refusal(run + "--chunks 4,x", 2, "got 'x'");
  expect_refusal(run + "--chunks 0,0", 2, "at least one positive length");
  expect_refusal(run + "--threads -1", 2, "--threads");
}

TEST_F(CliTest, AFailedRunExitsWithOneAndLeavesNoFile) {
  const std::string run = kRun;
  const std::string to = "run case --layer 0 --input case/io.safetensors --output ";
  expect_refusal("run case --layer 010 --input case/io.safetensors --output out", 1,
                 "layer 10: the index must be from 0 to 0");
  expect_refusal("run case --layer 0 --input case/model.safetensors --output out", 1,
                 "has no tensor 'input'");
  expect_refusal(run + "--tp 3 --device cpu", 1, "linear_num_key_heads");
  expect_refusal(run + "--use-topk", 1, "--use-topk does not apply");
  expect_refusal(run + "--kv-dtype f8", 1, "--kv-dtype does not apply");
  expect_refusal(run + "--cache-style smart_mask", 1, "--cache-style does not apply");
  expect_refusal(to + "absent/out", 1, "there is no folder");
  expect_refusal(to + "case/io.safetensors", 1, "is the input file");
  expect_refusal(to + "case/model.safetensors", 1, "is one of the model's files");
  folder.write("case/model-unused.bin", "weights");
  expect_refusal(to + "case/model-unused.bin", 1, "is one of the model's files");
  io["input"] = Array({2, 5});
  write_io();
  expect_refusal(run, 1, "must be [tokens, hidden_size=37] for layer 0, got [2, 5]");
}

TEST_F(CliTest, AShardOfAnyNameIsNeverOverwrittenButAnEarlierOutputIs) {
  const std::string weights = folder.read("case/model.safetensors");
  const std::string to = "run case --layer 0 --input case/io.safetensors --output case/";
  const Outcome refused =
      attnkit(to + "part.safetensors", "mv case/model.safetensors case/part.safetensors");
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, HasSubstr("is one of the model's files"));
  EXPECT_EQ(folder.read("case/part.safetensors"), weights);
  for (int run = 0; run < 2; ++run) EXPECT_EQ(attnkit(to + "out.safetensors").status, 0);
}

TEST_F(CliTest, AReplacedOutputKeepsItsPermissions) {
  folder.write("out", "old");
  EXPECT_EQ(attnkit(kRun, "chmod 600 out").status, 0);
  EXPECT_EQ(fs::status(folder / "out").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(CliTest, AWriteThatFailsHalfwayKeepsTheOldFile) {
  folder.write("out", "old");
  const Outcome outcome = attnkit(kRun + std::string("--device reference"), "ulimit -f 4");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("cannot write out"));
  EXPECT_EQ(folder.read("out"), "old");
  EXPECT_THAT(folder.list(), testing::ElementsAre("case", "out"));
}

TEST_F(CliTest, CheckCountsAnUnsupportedCaseAsSkipped) {
  folder.write("other/case.json", R"({"layer": 1})");
  folder.write("other/config.json", R"({"model_type": "gpt2", "num_hidden_layers": 2})");
  const Outcome both = attnkit("check .");
  EXPECT_EQ(both.status, 0) << both.out << both.err;
  EXPECT_THAT(both.out, HasSubstr("1 passed, 0 failed, 1 skipped"));
  const Outcome none = attnkit("check other");
  EXPECT_EQ(none.status, 1);
  EXPECT_THAT(none.err, HasSubstr("nothing was checked"));
}

TEST_F(CliTest, CheckFailsOnAnyWrongResult) {
  const std::string check = "check case --device reference --dtype f32";
  for (const char* name : {"output", "conv_state", "recurrent_state"}) {
    const Array right = io[name];
    for (const double factor : {1 + 3e-5, double{NAN}}) {
      for (double& value : io[name].values()) value *= factor;
      write_io();
      folder.write("case/case.json", R"({"layer": 0, "reference_fp32_rel_l2": 5e-7})");
      EXPECT_EQ(attnkit(check).status, 1) << name << " times " << factor;
      folder.write("case/case.json", R"({"layer": 0, "reference_fp32_rel_l2": 5e-6})");
      EXPECT_EQ(attnkit(check).status, std::isnan(factor) ? 1 : 0) << "as a stress case";
    }
    io[name] = right;
  }
  io.erase("conv_state");
  write_io();
  const Outcome outcome = attnkit(check);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("has no tensor 'conv_state'"));
  expect_refusal("check absent", 1, "absent is not a folder");
}

TEST_F(CliTest, RunsChecksAndDescribesAPagedLayer) {
  use_paged_layer(inkling_config(kOddGlobal));
  const std::string run = kRun + std::string("--device cpu --page-size 5 --chunks 7,1,0,20");
  ASSERT_EQ(attnkit(run).status, 0);
  EXPECT_LE(output_error(), error_limit(DType::kF32));
  ASSERT_EQ(attnkit(run + " --kv-dtype f8").status, 0);
  EXPECT_THAT(output_error(), testing::AllOf(testing::Gt(0.01), testing::Lt(0.05)));
  EXPECT_THAT(attnkit("check case").out, HasSubstr("1 passed, 0 failed"));
  EXPECT_THAT(attnkit("info case").out, HasSubstr("per token"));
  io["output"].rows(44)[0] += 0.1;
  write_io();
  EXPECT_EQ(attnkit("check case --dtype f32").status, 1);
}

TEST_F(CliTest, RunsChecksAndDescribesAStaticLayer) {
  use_paged_layer(R"({"model_type": "qwen3", "num_hidden_layers": 1, "hidden_size": 37,
      "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10,
      "use_sliding_window": true, "max_window_layers": 0, "sliding_window": 9})");
  const std::string run = kRun + std::string("--device cpu ");
  for (const char* options : {"--page-size 4 --chunks 7,1", "--cache-style shift_pointer",
                              "--cache-style smart_mask --chunks 7,1,0,20"}) {
    ASSERT_EQ(attnkit(run + options).status, 0) << options;
    EXPECT_LE(output_error(), error_limit(DType::kF32)) << options;
    std::filesystem::remove(folder / "out");
  }
  expect_refusal(run + "--cache-style ring", 2, "expected shift_pointer or smart_mask");
  expect_refusal(run + "--cache-style smart_mask --page-size 4", 1, "exclude each other");
  expect_refusal(run + "--cache-style smart_mask --kv-dtype f8", 1, "has no FP8 cache");
  EXPECT_THAT(attnkit("info case").out, HasSubstr("window 9"));
  EXPECT_THAT(attnkit("check case").out,
              testing::AllOf(HasSubstr("ring 32 transposed"), HasSubstr("1 passed, 0 failed")));
  io["output"].rows(44)[0] += 0.1;
  write_io();
  EXPECT_THAT(attnkit("check case --dtype f32").out, testing::ContainsRegex("ring 1 [^\n]*FAILED"));
}

TEST_F(CliTest, RunsChecksAndDescribesASparseLayer) {
  const std::string config = sparse_mla_config(kOddSparse);
  use_paged_layer(config);
  const SparseResult expected =
      sparse_reference(seeded_checkpoint(config), io["input"], {.quantise_index = false});
  io["output"] = expected.output;
  lists = expected.lists;
  io["index_scores"] = Array({45, 45}, 1);  // with which any swap is between equals
  write_io();
  const std::string run = kRun + std::string("--device cpu --page-size 5 --chunks 17,1,0,20 ");
  const auto run_matches = [&](const char* option) {
    ASSERT_EQ(attnkit(run + option).status, 0) << option;
    EXPECT_LE(output_error(), error_limit(DType::kF32)) << option;
    Lists written(lists.size());
    reference_context().copy(tensor_of(written, kOddSparse.top_k),
                             SafetensorsFile(folder / "out").tensor("topk_indices"));
    EXPECT_EQ(written, lists) << option;
    fs::remove(folder / "out");
  };
  run_matches("--use-topk");
  run_matches("--unquantised-index");
  expect_refusal(run + "--kv-dtype fp8_ds_mla", 1, "fp8_ds_mla needs kv_lora_rank=512");
  EXPECT_THAT(attnkit("info case").out, HasSubstr("top 20 by 5 indexer heads"));
  const std::string check = "check case --device cpu --dtype f32";
  EXPECT_THAT(attnkit(check).out, HasSubstr("1 passed, 0 failed"));

  // Rising scores put the keys that FP8 swaps far from the cut.
  for (int i = 0; i < 45 * 45; ++i) io["index_scores"].values()[i] = i % 45;
  write_io();
  EXPECT_EQ(attnkit(check).status, 1);
  // Attention is right for the case's lists, but the indexer chooses others.
  io["index_scores"] = Array({45, 45}, 1);
  for (int i = 0; i < std::ssize(lists); ++i) lists[i] = lists[i] < 0 ? -1 : i % kOddSparse.top_k;
  io["output"] = sparse_reference(seeded_checkpoint(config), io["input"], {}, lists).output;
  write_io();
  EXPECT_EQ(attnkit(check).status, 1);

  folder.write("case/config.json", with_fields(config, R"("indexer_types": ["shared"])"));
  EXPECT_EQ(attnkit(check).status, 0);
  expect_refusal(run, 1, "has no indexer and shares an earlier layer's selection");
  run_matches("--use-topk");
  io["output"].rows(44)[0] += 0.1;
  write_io();
  EXPECT_EQ(attnkit(check).status, 1);
  for (const int entry : {0, 1}) {
    lists[1] = entry;
    write_io();
    expect_refusal(run + "--use-topk", 1, entry == 0 ? "twice in row 0" : "position 1 in row 0");
  }
}

TEST_F(CliTest, InfoListsDevicesAndLayers) {
  const Outcome outcome = attnkit("info case");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out,
              testing::AllOf(HasSubstr("reference"), HasSubstr("0  gdn: hidden size 37"),
                             HasSubstr("1 of 1 layers")));
  EXPECT_THAT(attnkit("--version").out, HasSubstr(version()));
  expect_refusal("info absent", 1, "cannot open the model 'absent'");
}

}  // namespace
}  // namespace attnkit::test
