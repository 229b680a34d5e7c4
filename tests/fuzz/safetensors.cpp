#include "io/safetensors.hpp"

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "fuzz/fuzz.hpp"

namespace attnkit::fuzz {
namespace {

void check_tensor(const Tensor& tensor, std::string_view file) {
  const char* first = static_cast<const char*>(tensor.data());
  const char* end = file.data() + file.size();
  promise(first >= file.data() && first <= end, "a tensor begins inside its file");
  promise(tensor.numel() <= (end - first) / static_cast<std::int64_t>(size_of(tensor.dtype())),
          "a tensor ends inside its file");
}

void read(std::string_view bytes) {
  const SafetensorsFile file(bytes, "the input");
  for (const std::string& name : file.names()) {
    promise(file.contains(name), "a listed tensor is found");
    may_refuse([&] { check_tensor(file.tensor(name), bytes); });
  }
  may_refuse([&] { check_tensor(file.tensor("absent"), bytes); });
}

// Few mutations of a header mend its length too. So the input is also read as a header that ends
// with the first line, followed by the data.
std::vector<char> with_length(std::string_view text) {
  const std::uint64_t length = text.substr(0, text.find('\n')).size();
  std::vector<char> bytes(sizeof(length) + text.size());
  std::memcpy(bytes.data(), &length, sizeof(length));
  text.copy(bytes.data() + sizeof(length), text.size());
  return bytes;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  may_refuse([&] { read(input); });
  const std::vector<char> mended = with_length(input);
  may_refuse([&] { read({mended.data(), mended.size()}); });
  return 0;
}

}  // namespace attnkit::fuzz
