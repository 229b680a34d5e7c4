#include "io/atomic_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "core/fail.hpp"

namespace attnkit {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path, const std::string& cause) {
  fail(ErrorKind::kFile, "cannot write ", path.string(), ": ", cause);
}

// The file that the rename will replace: a link is followed, and a device is left alone.
fs::path writable_target(const fs::path& path) {
  if (!path.has_filename()) fail_to_write(path, "the path has no file name");
  std::error_code error;
  fs::path target = fs::weakly_canonical(fs::path(".") / path, error);
  if (error) fail_to_write(path, error.message());
  const fs::file_status status = fs::status(target, error);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    fail_to_write(path, fs::is_directory(status) ? "it is a folder" : "it is not a regular file");
  }
  const fs::path folder = target.parent_path();
  if (!fs::is_directory(folder, error)) {
    fail_to_write(path, concat("there is no folder ", folder.string()));
  }
  if (access(folder.c_str(), W_OK) != 0 ||
      (fs::exists(status) && access(target.c_str(), W_OK) != 0)) {
    fail_to_write(path, std::generic_category().message(errno));
  }
  return target;
}

bool write_all(int descriptor, std::span<const std::string_view> pieces) {
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const ssize_t written = write(descriptor, piece.data(), piece.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) piece.remove_prefix(written);
    }
  }
  return fsync(descriptor) == 0;
}

}  // namespace

void require_writable(const fs::path& path) { writable_target(path); }

void write_file_atomically(const fs::path& path, std::span<const std::string_view> pieces) {
  const fs::path target = writable_target(path);
  const fs::path temporary = target.parent_path() / concat(".attnkit-", std::random_device()());
  const int descriptor = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_to_write(path, std::generic_category().message(errno));
  // A private file stays private. Some file systems have no modes, so a failure is no error.
  if (struct stat old{}; stat(target.c_str(), &old) == 0)
    fchmod(descriptor, old.st_mode & ACCESSPERMS);
  int error = write_all(descriptor, pieces) ? 0 : errno;
  if (close(descriptor) != 0 && error == 0) error = errno;
  if (error == 0 && rename(temporary.c_str(), target.c_str()) != 0) error = errno;
  if (error != 0) {
    unlink(temporary.c_str());
    fail_to_write(path, std::generic_category().message(error));
  }
}

}  // namespace attnkit
