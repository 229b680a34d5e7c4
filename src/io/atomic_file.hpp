#pragma once

#include <filesystem>
#include <span>
#include <string_view>

namespace attnkit {

/// Throws if `write_file_atomically` would refuse the path. Ask before long work.
void require_writable(const std::filesystem::path& path);

/// Writes the pieces one after another. The file appears whole or not at all, and on failure an
/// older one stays as it was.
void write_file_atomically(const std::filesystem::path& path,
                           std::span<const std::string_view> pieces);

inline void write_file_atomically(const std::filesystem::path& path, std::string_view contents) {
  write_file_atomically(path, std::span(&contents, 1));
}

}  // namespace attnkit
