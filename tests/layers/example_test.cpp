// The C++ example, as a process.
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "io/safetensors.hpp"
#include "layers/fixtures.hpp"

namespace attnkit::test {
namespace {

TEST(ExampleTest, RunsAPrefillAndThenDecodes) {
  const TemporaryFolder folder;
  const std::string config = gdn_config(kTunedSizes);
  const Checkpoint checkpoint = seeded_checkpoint(config);
  folder.write("config.json", config);
  write_safetensors(folder / "model.safetensors", tensors_of(checkpoint));

  const auto programs = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string line = "cd '" + folder.path().string() + "' && '" +
                           (programs / "prefill_then_decode").string() + "' . 0 >out";
  ASSERT_EQ(std::system(line.c_str()), 0);  // NOLINT(bugprone-command-processor)
  const std::string nonzero = " new tokens; the last output value is -?[0-9]+\\.[0-9e-]+\n";
  EXPECT_THAT(folder.read("out"), testing::MatchesRegex("100" + nonzero + "(1" + nonzero + "){3}"));
}

}  // namespace
}  // namespace attnkit::test
