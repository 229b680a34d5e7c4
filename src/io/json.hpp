#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace attnkit {

/// A value in a JSON document, or the place of one that is missing. It knows where it stands, so
/// every error (kFile) names the file and the key. Copies share the document; threads may too.
class Json {
 public:
  static constexpr std::size_t kMaxBytes = 100'000'000;
  static constexpr int kMaxDepth = 64;
  static constexpr int kMaxValues = 2'000'000;
  // Of the lists and strings that are read, as readers copy them once for each item or layer.
  static constexpr std::size_t kMaxItems = 16'384;
  static constexpr std::size_t kMaxStringBytes = 4096;

  /// Parses an object. Python's bare NaN and Infinity become strings. `source` names it in errors.
  static Json parse(std::string_view text, const std::string& source);
  static Json read(const std::filesystem::path& path);
  /// `text` as a JSON string.
  static std::string quote(const std::string& text);

  /// False if missing or null.
  explicit operator bool() const;
  /// Whether it is written as null, as opposed to missing.
  bool is_null() const;
  bool is_list() const;
  /// A member of an object. Those of a missing or null value are missing.
  Json operator[](const std::string& key) const;

  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  double number() const;
  bool boolean() const;
  std::string string() const;
  std::vector<Json> items() const;
  /// One of a list's items, which is missing past its end.
  Json item(std::size_t index) const;
  std::vector<std::string> keys() const;
  /// Whether an object has any.
  bool has_keys() const;

  /// Throws, saying that the value must be `expected`, and what it is.
  [[noreturn]] void reject(const std::string& expected) const;

 private:
  Json(std::shared_ptr<const void> value, std::string source, std::string path);

  std::shared_ptr<const void> value_;  // the parser's type is slow to compile, so it stays hidden
  std::string source_;
  std::string path_;
};

}  // namespace attnkit
