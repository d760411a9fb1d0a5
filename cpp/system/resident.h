// The resident memory of this process.
#pragma once

#include <cstdint>

namespace qmoe {

struct ResidentMemory {
  int64_t bytes;
  int64_t mapped_bytes;  // the file-backed part; 0 if the operating system does not report it
};

ResidentMemory get_resident_memory();

// Returns freed heap memory to the operating system, which malloc does not do by itself.
void trim_heap();

}  // namespace qmoe
