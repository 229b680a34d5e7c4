#include "io/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/fail.hpp"

namespace attnkit {
namespace {

class Descriptor {
 public:
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit Descriptor(const std::filesystem::path& path)
      : value_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (value_ >= 0) close(value_);
  }

  int value() const { return value_; }

 private:
  int value_;
};

[[noreturn]] void fail_to_read(const std::filesystem::path& path, int code) {
  std::error_code ignored;
  if (code == ENOENT && std::filesystem::is_symlink(path, ignored)) {
    fail(ErrorKind::kFile, path.string(), " is a link to ",
         std::filesystem::read_symlink(path, ignored).string(), ", which is missing");
  }
  fail(ErrorKind::kFile, "cannot read ", path.string(), ": ",
       std::generic_category().message(code));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path);
  struct stat status = {};
  if (file.value() < 0 || fstat(file.value(), &status) != 0) fail_to_read(path, errno);
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorKind::kFile, path.string(),
         S_ISDIR(status.st_mode) ? " is a folder, not a file" : " is not a regular file");
  }
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) fail(ErrorKind::kFile, path.string(), " is empty");
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.value(), 0);
  if (data == MAP_FAILED) fail_to_read(path, errno);
  mapping_ = {data, [size](void* address) { munmap(address, size); }};
  bytes_ = {static_cast<const char*>(data), size};
  if (bytes_.starts_with("version https://git-lfs")) {
    fail(ErrorKind::kFile, path.string(),
         " is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder");
  }
}

}  // namespace attnkit
