// A weight file that stays open, so that it remains readable after it is replaced or deleted.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>

namespace qmoe {

// Every failure is an Error with ErrorCode::weight_file. The methods are thread-safe.
class File {
 public:
  // The offset, length and address of every read are multiples of this.
  static constexpr int64_t kAlignment = 4096;

  // Reads of an `uncached` file bypass the page cache.
  File(const std::filesystem::path& path, bool uncached);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // Reads at least `min_bytes` into `destination`, and at most that rounded up to kAlignment. Throws if the
  // read fails, or if the file was modified since it was opened.
  void read(int64_t offset, int64_t min_bytes, std::byte* destination) const;

  // Whether this process maps a part of the file. Always true on systems that do not list mappings.
  [[nodiscard]] bool is_mapped() const;
  // Throws if the file is mapped and was modified, so that reading the mapping is wrong or raises SIGBUS.
  void check_mappings() const;

 private:
  struct Status {
    int64_t bytes;
    int64_t modification_time;
    int64_t change_time;  // rename, link, unlink and chmod update it too
  };

  [[nodiscard]] Status get_status() const;
  [[nodiscard]] bool is_modified() const;
  // A hash of a few blocks, evenly spaced over the file.
  [[nodiscard]] size_t hash_samples() const;
  // Returns the number of bytes read: 0 at the end of the file.
  [[nodiscard]] int64_t read_some(int64_t offset, int64_t bytes, std::byte* destination) const;
  void record_initial_state();
  [[noreturn]] void throw_error(const std::string& problem) const;

  std::string name_;
  intptr_t handle_;
  bool drops_pages_ = false;  // for file systems that cannot bypass the page cache
  Status initial_status_{};
  size_t initial_sample_hash_ = 0;
  mutable std::atomic<int64_t> verified_change_time_ = 0;
  mutable std::atomic<bool> may_be_mapped_ = true;
};

}  // namespace qmoe
