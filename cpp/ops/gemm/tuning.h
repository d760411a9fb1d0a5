// Tile and task sizes: defaults, and measured rows that override them. Neither changes a result's bits.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace qmoe {

struct Tiling {
  Index rows;         // maximum rows per pass over the weights
  Index columns;      // maximum columns per pass over the rows
  Index direct_rows;  // the largest m that streams whole panels
  Index expand_kb;    // for larger m, the size of a k-block
  Index slices;       // a task takes 1 / (threads * slices) of the remaining work
};

struct TuningKey {
  std::string isa;
  Index cores;
  std::string op;  // dense, up or down
  Index bits;
  Index n;
  Index k;

  auto operator<=>(const TuningKey&) const = default;
};

class TuningTable {
 public:
  // One message per ignored row or file. A table never changes a result, so an invalid one is not an error.
  using Warnings = std::vector<std::string>;

  // Adds the valid rows of `csv`. They override those of earlier calls.
  Warnings add(std::string_view csv, const std::string& source);
  // Adds every non-hidden CSV file in `directory`, if it exists.
  Warnings add_directory(const std::filesystem::path& directory);

  // The row with the smallest upper bound that covers `m`, or else the default tiling.
  [[nodiscard]] Tiling find(const TuningKey& key, Index m, const GemmMicrokernel& microkernel) const;

 private:
  struct Row {
    Index m_min;
    Tiling tiling;
  };
  using Rows = std::map<TuningKey, std::map<Index, Row>>;  // by m
  Rows rows_;
};

}  // namespace qmoe
