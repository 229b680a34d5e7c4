// The format: the header's length in 8 bytes, a JSON header, then the tensors' bytes.
#include "io/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/fail.hpp"
#include "core/sequences.hpp"
#include "io/atomic_file.hpp"

namespace attnkit {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 50;

struct TypeName {
  DType dtype;
  std::string_view name;
};

constexpr std::array<TypeName, 7> kTypeNames = {{{DType::kF32, "F32"},
                                                 {DType::kBF16, "BF16"},
                                                 {DType::kF16, "F16"},
                                                 {DType::kF64, "F64"},
                                                 {DType::kF8E4M3, "F8_E4M3"},
                                                 {DType::kI32, "I32"},
                                                 {DType::kBool, "BOOL"}}};

[[noreturn]] void fail_as_cut(const std::string& path, std::size_t size, std::size_t needed) {
  fail(ErrorKind::kFile, path, " is cut short: it has ", size, " bytes, but needs at least ",
       needed, "; download or copy it again");
}

std::string_view header_of(std::string_view bytes, const std::string& path) {
  if (bytes.size() <= kLengthBytes) fail_as_cut(path, bytes.size(), kLengthBytes + 2);
  if (bytes[kLengthBytes] != '{') {
    fail(ErrorKind::kFile, path, " is not a safetensors file: it has no JSON header");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > Json::kMaxBytes) {
    fail(ErrorKind::kFile, path, " claims a header of ", length, " bytes; the limit is ",
         Json::kMaxBytes);
  }
  if (length > bytes.size() - kLengthBytes) fail_as_cut(path, bytes.size(), kLengthBytes + length);
  return bytes.substr(kLengthBytes, length);
}

struct ByteRange {
  std::int64_t begin;
  std::int64_t end;
};

ByteRange range_of(const Json& entry) {
  const Json offsets = entry["data_offsets"];
  const std::vector<Json> ends = offsets.items();
  if (ends.size() != 2) offsets.reject("[begin, end]");
  const std::int64_t begin = ends[0].integer(0, kMaxBytes);
  return {begin, ends[1].integer(begin, kMaxBytes)};
}

Dims shape_of(const Json& entry, DType dtype, std::int64_t stored_bytes) {
  const Json field = entry["shape"];
  const std::vector<Json> sizes = field.items();
  if (sizes.size() > Dims::kMaxRank) field.reject(concat("at most ", Dims::kMaxRank, " sizes"));
  Dims shape;
  auto extent = static_cast<std::int64_t>(size_of(dtype));  // in bytes, leaving out empty axes
  for (const Json& item : sizes) {
    const std::int64_t size = item.integer(0, kMaxBytes);
    if (size > kMaxBytes / extent) field.reject(concat("smaller than ", kMaxBytes, " bytes"));
    extent *= std::max<std::int64_t>(size, 1);
    shape.push_back(size);
  }
  const bool empty = std::ranges::find(shape, 0) != shape.end();
  if ((empty ? 0 : extent) != stored_bytes) {
    field.reject(concat("that of the ", stored_bytes, " bytes of ", dtype, " in data_offsets"));
  }
  return shape;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : SafetensorsFile(MappedFile(path), path.string()) {}

SafetensorsFile::SafetensorsFile(const MappedFile& file, std::string name)
    : SafetensorsFile(file.bytes(), std::move(name)) {
  file_ = file;
}

SafetensorsFile::SafetensorsFile(std::string_view bytes, std::string name)
    : path_(std::move(name)),
      header_text_(header_of(bytes, path_)),
      data_(bytes.substr(kLengthBytes + header_text_.size())),
      header_(Json::parse(header_text_, concat("the header of ", path_))),
      names_(header_.keys()) {
  std::erase(names_, "__metadata__");
  std::size_t data_bytes = 0;
  for (const std::string& key : names_) {
    data_bytes = std::max<std::size_t>(data_bytes, range_of(header_[key]).end);
  }
  if (data_bytes > data_.size()) {
    fail_as_cut(path_, bytes.size(), kLengthBytes + header_text_.size() + data_bytes);
  }
}

bool SafetensorsFile::contains(const std::string& name) const {
  return std::ranges::binary_search(names_, name);
}

Tensor SafetensorsFile::tensor(const std::string& name) const {
  if (!contains(name)) {
    constexpr std::size_t kMaxListed = 8;
    std::string listed = names_.empty() ? "none" : "";
    for (std::size_t i = 0; i < std::min(names_.size(), kMaxListed); ++i) {
      listed += concat(i > 0 ? ", '" : "'", names_[i], "'");
    }
    fail(ErrorKind::kFile, path_, " has no tensor '", name, "'; it has ", listed,
         names_.size() > kMaxListed ? " and more" : "");
  }
  const Json entry = header_[name];
  const std::string type_name = entry["dtype"].string();
  const auto* type = std::ranges::find(kTypeNames, type_name, &TypeName::name);
  if (type == kTypeNames.end()) {
    fail(ErrorKind::kUnsupported, path_, ": tensor '", name, "' has type ", type_name,
         "; expected BF16, F16, F32 or F8_E4M3 (other quantised tensors are not supported)");
  }
  const ByteRange range = range_of(entry);
  return {const_cast<char*>(data_.data()) + range.begin, type->dtype,
          shape_of(entry, type->dtype, range.end - range.begin)};
}

void write_safetensors(const std::filesystem::path& path,
                       const std::map<std::string, Tensor>& tensors) {
  std::vector<std::string_view> pieces(2);  // the length and the header come first
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    require(tensor.defined() && tensor.device() == Device{} && tensor.is_contiguous(), "tensor '",
            name, "' must be contiguous and on the cpu to be written");
    const std::size_t bytes = tensor.numel() * size_of(tensor.dtype());
    header += concat(",", Json::quote(name), R"(:{"dtype":")",
                     std::ranges::find(kTypeNames, tensor.dtype(), &TypeName::dtype)->name,
                     R"(","shape":)", tensor.shape(), R"(,"data_offsets":[)", offset, ",",
                     offset + bytes, "]}");
    pieces.emplace_back(static_cast<const char*>(tensor.data()), bytes);
    offset += bytes;
  }
  header += '}';
  header.resize(ceil_div(header.size(), kLengthBytes) * kLengthBytes, ' ');  // aligns the data
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{header.size()});
  pieces[0] = {length.data(), length.size()};
  pieces[1] = header;
  write_file_atomically(path, pieces);
}

}  // namespace attnkit
