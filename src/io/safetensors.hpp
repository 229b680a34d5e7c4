#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/tensor.hpp"
#include "io/json.hpp"
#include "io/mapped_file.hpp"

namespace attnkit {

/// A mapped safetensors file. Opening reads only its header.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);
  /// A file's bytes, which the caller keeps alive. `name` stands for it in errors.
  SafetensorsFile(std::string_view bytes, std::string name);

  /// In alphabetical order.
  const std::vector<std::string>& names() const { return names_; }
  bool contains(const std::string& name) const;
  /// A read-only view that lives as long as the file. Its data need not be aligned.
  Tensor tensor(const std::string& name) const;

 private:
  SafetensorsFile(const MappedFile& file, std::string name);

  std::string path_;
  std::optional<MappedFile> file_;
  std::string_view header_text_;
  std::string_view data_;
  Json header_;
  std::vector<std::string> names_;
};

/// Writes contiguous CPU tensors. The file appears whole or not at all.
void write_safetensors(const std::filesystem::path& path,
                       const std::map<std::string, Tensor>& tensors);

}  // namespace attnkit
