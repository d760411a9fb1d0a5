// Integer handles for objects that a host names in ONNX Runtime's config entries. Those are strings, in which
// a pointer could not be validated. Handles are never reused.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "ops/context.h"
#include "system/fork.h"

namespace qmoe {

template <class T>
class HandleTable {
 public:
  static Index add(std::shared_ptr<T> object) {
    HandleTable& table = get_instance();
    const std::scoped_lock lock(table.mutex_);
    table.objects_.emplace(++table.last_handle_, std::move(object));
    return table.last_handle_;
  }

  static std::shared_ptr<T> get(Index handle) {
    HandleTable& table = get_instance();
    const std::scoped_lock lock(table.mutex_);
    const auto entry = table.objects_.find(handle);
    require(entry != table.objects_.end(), "handle ", handle, " does not exist, or was freed");
    return entry->second;
  }

  static void remove(Index handle) {
    HandleTable& table = get_instance();
    std::unique_lock lock(table.mutex_);
    const auto removed = table.objects_.extract(handle);
    lock.unlock();  // the object's destructor may wait for a fork, which waits for this mutex
  }

 private:
  // Never destroyed: a host's threads may use handles while the process exits.
  static HandleTable& get_instance() {
    static auto* const table = new HandleTable;
    return *table;
  }

  std::mutex mutex_;
  std::map<Index, std::shared_ptr<T>> objects_;
  Index last_handle_ = 0;
  ForkHandler fork_handler_{{.before = [this] { mutex_.lock(); },
                             .in_parent = [this] { mutex_.unlock(); },
                             .in_child = [this] { mutex_.unlock(); }}};
};

}  // namespace qmoe
