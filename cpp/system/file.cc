#include "system/file.h"

#include <algorithm>
#include <string_view>
#include <system_error>

#include "system/error.h"
#include "system/mappings.h"
#include "system/system.h"

#if defined(_WIN32)
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#endif

namespace qmoe {
namespace {

constexpr const char* kModified = "was truncated or modified after the model was loaded";
constexpr int64_t kSampleCount = 16;

std::string to_utf8(const std::filesystem::path& path) {
  const std::u8string name = path.u8string();
  return {name.begin(), name.end()};
}

std::string describe_last_error() {
#if defined(_WIN32)
  return "cannot be read: " + std::system_category().message(static_cast<int>(GetLastError()));
#else
  return "cannot be read: " + std::system_category().message(errno);
#endif
}

}  // namespace

void File::read(int64_t offset, int64_t min_bytes, std::byte* destination) const {
  const int64_t aligned_bytes = (min_bytes + kAlignment - 1) / kAlignment * kAlignment;
  for (int64_t total = 0; total < min_bytes;) {
    const int64_t count = read_some(offset + total, aligned_bytes - total, destination + total);
    total += count;
    if (count == 0 || is_modified()) throw_error(kModified);
  }
}

void File::check_mappings() const {
  if (may_be_mapped_ && is_modified() && is_mapped()) throw_error(kModified);
}

bool File::is_mapped() const {
#if defined(__linux__)
  // The link and the list of mappings spell the path alike, even after a rename or an unlink.
  std::error_code error;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(handle_), error);
  if (!error && std::ranges::count(list_file_mappings(), path, &FileMapping::path) == 0)
    may_be_mapped_ = false;
#endif
  return may_be_mapped_;
}

bool File::is_modified() const {
  const Status status = get_status();
  if (status.bytes != initial_status_.bytes || status.modification_time != initial_status_.modification_time)
    return true;
  if (status.change_time == verified_change_time_) return false;
  // Either only metadata changed, or a copy restored the modification time, as `cp -p` does.
  if (hash_samples() != initial_sample_hash_) return true;
  verified_change_time_ = status.change_time;
  return false;
}

size_t File::hash_samples() const {
  const Pages samples = allocate_pages(kSampleCount * kAlignment);
  const int64_t block_count = (initial_status_.bytes + kAlignment - 1) / kAlignment;
  for (int64_t i = 0; i < kSampleCount; ++i) {
    const int64_t offset = block_count * i / kSampleCount * kAlignment;
    static_cast<void>(read_some(offset, kAlignment, samples.get() + i * kAlignment));
  }
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(samples.get()), kSampleCount * kAlignment});
}

void File::record_initial_state() {
  initial_status_ = get_status();
  initial_sample_hash_ = hash_samples();
  verified_change_time_ = initial_status_.change_time;
}

void File::throw_error(const std::string& problem) const {
  throw Error(ErrorCode::weight_file,
              "The weight file " + name_ + " " + problem + ". Restore the file, and load the model again.");
}

#if defined(_WIN32)

File::File(const std::filesystem::path& path, bool uncached)
    : name_(to_utf8(path)),
      handle_(reinterpret_cast<intptr_t>(
          CreateFileW(path.c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr, OPEN_EXISTING,
                      uncached ? FILE_FLAG_NO_BUFFERING : FILE_ATTRIBUTE_NORMAL, nullptr))) {
  if (reinterpret_cast<HANDLE>(handle_) == INVALID_HANDLE_VALUE) throw_error(describe_last_error());
  record_initial_state();
}

File::~File() { CloseHandle(reinterpret_cast<HANDLE>(handle_)); }

File::Status File::get_status() const {
  BY_HANDLE_FILE_INFORMATION status;
  if (!GetFileInformationByHandle(reinterpret_cast<HANDLE>(handle_), &status))
    throw_error(describe_last_error());
  return {int64_t{status.nFileSizeHigh} << 32 | status.nFileSizeLow,
          int64_t{status.ftLastWriteTime.dwHighDateTime} << 32 | status.ftLastWriteTime.dwLowDateTime,
          0};  // the sharing mode excludes writers
}

int64_t File::read_some(int64_t offset, int64_t bytes, std::byte* destination) const {
  OVERLAPPED position{};
  position.Offset = static_cast<DWORD>(offset);
  position.OffsetHigh = static_cast<DWORD>(offset >> 32);
  DWORD count = 0;
  if (!ReadFile(reinterpret_cast<HANDLE>(handle_), destination, static_cast<DWORD>(bytes), &count, &position))
    throw_error(describe_last_error());
  return count;
}

#else

File::File(const std::filesystem::path& path, bool uncached)
    : name_(to_utf8(path)), handle_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (handle_ < 0) throw_error(describe_last_error());
#if defined(__APPLE__)
  if (uncached) fcntl(handle_, F_NOCACHE, 1);
#else
  drops_pages_ = uncached && fcntl(handle_, F_SETFL, O_DIRECT) != 0;
  if (drops_pages_) posix_fadvise(handle_, 0, 0, POSIX_FADV_RANDOM);
#endif
  record_initial_state();
}

File::~File() { close(handle_); }

File::Status File::get_status() const {
  const auto to_nanoseconds = [](timespec time) {
    return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
  };
  struct stat status{};
  if (fstat(handle_, &status) != 0) throw_error(describe_last_error());
#if defined(__APPLE__)
  return {status.st_size, to_nanoseconds(status.st_mtimespec), to_nanoseconds(status.st_ctimespec)};
#else
  return {status.st_size, to_nanoseconds(status.st_mtim), to_nanoseconds(status.st_ctim)};
#endif
}

int64_t File::read_some(int64_t offset, int64_t bytes, std::byte* destination) const {
  ssize_t count = pread(handle_, destination, bytes, offset);
  while (count < 0 && errno == EINTR) count = pread(handle_, destination, bytes, offset);
  if (count < 0) throw_error(describe_last_error());
#if !defined(__APPLE__)
  if (drops_pages_) posix_fadvise(handle_, offset, bytes, POSIX_FADV_DONTNEED);
#endif
  return count;
}

#endif

}  // namespace qmoe
