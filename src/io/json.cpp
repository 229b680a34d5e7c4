#include "io/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/fail.hpp"
#include "io/mapped_file.hpp"

namespace attnkit {
namespace {

using Value = nlohmann::json;

constexpr std::size_t kMaxQuotedBytes = 200;
// Up to here a double holds every integer.
constexpr double kMaxExactInteger = 0x1p53;

const Value& value_of(const std::shared_ptr<const void>& value) {
  static const Value missing;
  return value ? *static_cast<const Value*>(value.get()) : missing;
}

std::string shortened(const std::string& text) {
  if (text.size() <= kMaxQuotedBytes) return text;
  std::size_t end = kMaxQuotedBytes;
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // not inside a UTF-8 character
  return text.substr(0, end) + "...";
}

// Python's exceptions and logs need valid UTF-8, which a parser's excerpt of a bad file is not.
std::string printable(std::string text) {
  for (char& byte : text) {
    if (byte < ' ' || byte > '~') byte = '?';
  }
  return text;
}

// Calls visit(position) for each byte outside a string.
template <class Visit>
void scan_structure(std::string_view text, const Visit& visit) {
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      visit(i);
    } else if (text[i] == '\\') {
      ++i;
    }
  }
}

// Runs before anything is allocated for the document.
void check_limits(std::string_view text, const std::string& source) {
  if (text.size() > Json::kMaxBytes) {
    fail(ErrorKind::kFile, source, " has ", text.size(), " bytes of JSON; the limit is ",
         Json::kMaxBytes);
  }
  int depth = 0;
  int values = 0;
  scan_structure(text, [&](std::size_t i) {
    const bool opens = text[i] == '{' || text[i] == '[';
    if (text[i] == '}' || text[i] == ']') --depth;
    if (opens && ++depth > Json::kMaxDepth) {
      fail(ErrorKind::kFile, source, " nests deeper than the limit of ", Json::kMaxDepth);
    }
    if ((opens || text[i] == ',') && ++values > Json::kMaxValues) {
      fail(ErrorKind::kFile, source, " has more values than the limit of ", Json::kMaxValues);
    }
  });
}

std::string quote_non_finite(std::string_view text) {
  std::string result;
  std::size_t copied = 0;
  scan_structure(text, [&](std::size_t i) {
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (i < copied || text[i] != word[0] || !text.substr(i).starts_with(word)) continue;
      result.append(text.substr(copied, i - copied)).append(1, '"').append(word).append(1, '"');
      copied = i + word.size();
    }
  });
  return result.append(text.substr(copied));
}

}  // namespace

Json::Json(std::shared_ptr<const void> value, std::string source, std::string path)
    : value_(std::move(value)), source_(std::move(source)), path_(std::move(path)) {}

Json Json::parse(std::string_view text, const std::string& source) {
  check_limits(text, source);
  std::shared_ptr<const Value> root;
  try {
    root = std::make_shared<const Value>(Value::parse(quote_non_finite(text)));
  } catch (const Value::exception& error) {
    const std::string message = error.what();  // "[json.exception.kind.code] cause"
    fail(ErrorKind::kFile, source, " is not valid JSON in UTF-8: ",
         printable(shortened(message.substr(message.find(' ') + 1))));
  }
  Json document(root, source, "");
  if (!root->is_object()) document.reject("an object");
  return document;
}

Json Json::read(const std::filesystem::path& path) {
  return parse(MappedFile(path).bytes(), path.string());
}

std::string Json::quote(const std::string& text) {
  return Value(text).dump(-1, ' ', false, Value::error_handler_t::replace);
}

Json::operator bool() const { return !value_of(value_).is_null(); }

bool Json::is_null() const { return value_ != nullptr && !*this; }

bool Json::is_list() const { return value_of(value_).is_array(); }

Json Json::operator[](const std::string& key) const {
  const Value& value = value_of(value_);
  if (*this && !value.is_object()) reject("an object");
  const auto member = value.find(key);
  return {member == value.end() ? nullptr : std::shared_ptr<const void>(value_, &*member), source_,
          path_.empty() ? shortened(key) : path_ + "." + shortened(key)};
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  const Value& value = value_of(value_);
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number != std::floor(number) || std::fabs(number) >= kMaxExactInteger ||
      number < static_cast<double>(least) || number > static_cast<double>(most)) {
    reject(concat("an integer from ", least, " to ", most));
  }
  return static_cast<std::int64_t>(number);
}

double Json::number() const {
  if (!value_of(value_).is_number()) reject("a finite number");
  return value_of(value_).get<double>();
}

bool Json::boolean() const {
  if (!value_of(value_).is_boolean()) reject("true or false");
  return value_of(value_).get<bool>();
}

std::string Json::string() const {
  if (!value_of(value_).is_string()) reject("a string");
  const auto& text = value_of(value_).get_ref<const std::string&>();
  if (text.size() > kMaxStringBytes) reject(concat("at most ", kMaxStringBytes, " bytes long"));
  return text;
}

std::vector<Json> Json::items() const {
  if (!value_of(value_).is_array()) reject("a list");
  if (value_of(value_).size() > kMaxItems)
    reject(concat("a list of at most ", kMaxItems, " items"));
  std::vector<Json> items;
  for (const Value& item : value_of(value_)) {
    items.push_back({{value_, &item}, source_, path_ + "[" + std::to_string(items.size()) + "]"});
  }
  return items;
}

Json Json::item(std::size_t index) const {
  const Value& list = value_of(value_);
  if (!list.is_array()) reject("a list");
  return {index < list.size() ? std::shared_ptr<const void>(value_, &list[index]) : nullptr,
          source_, path_ + "[" + std::to_string(index) + "]"};
}

std::vector<std::string> Json::keys() const {
  if (!value_of(value_).is_object()) reject("an object");
  std::vector<std::string> keys;
  for (const auto& member : value_of(value_).items()) keys.push_back(member.key());
  return keys;
}

bool Json::has_keys() const {
  if (!value_of(value_).is_object()) reject("an object");
  return !value_of(value_).empty();
}

void Json::reject(const std::string& expected) const {
  const std::string name = path_.empty() ? source_ : concat(source_, ": ", path_);
  if (value_ == nullptr) fail(ErrorKind::kFile, name, " is missing; expected ", expected);
  fail(ErrorKind::kFile, name, " must be ", expected, ", got ",
       shortened(value_of(value_).dump(-1, ' ', true)));
}

}  // namespace attnkit
