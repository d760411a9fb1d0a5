#include "ops/gemm/tuning.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <set>
#include <sstream>

#include "ops/context.h"

namespace qmoe {
namespace {

constexpr uintmax_t kMaxFileBytes = 16 << 20;
constexpr Index kMaxValue = Index{1} << 31;
constexpr Index kMaxWarnings = 3;  // per table: an unrelated file has one for every line
constexpr Index kUseDefault = -1;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

Tiling get_default_tiling(const GemmMicrokernel& microkernel) {
  return {
      // The sums and activations of 96 rows fit the L2 cache together with the streamed weights.
      .rows = 96,
      .columns = kMaxColumns,
      .direct_rows = microkernel.direct_rows,
      // About one L1 cache. Smaller k-blocks save less in misses than they cost in calls.
      .expand_kb = 38,
      .slices = 2,
  };
}

// No valid cell contains a separator or a quote, so all spreadsheet dialects are accepted at once.
std::vector<std::string> split_cells(const std::string& line) {
  std::vector<std::string> cells(1);
  for (const char c : line) {
    if (c == ',' || c == ';' || c == '\t') {
      cells.emplace_back();
    } else if (c != '"' && c != ' ') {
      // No valid cell has other characters, and messages that quote a cell must be valid text.
      cells.back() += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c > ' ' && c <= '~' ? c : '?';
    }
  }
  return cells;
}

class CsvRow {
 public:
  CsvRow(const std::vector<std::string>& header, std::vector<std::string> cells)
      : header_(header), cells_(std::move(cells)) {
    require(cells_.size() == header_.size(), "it has ", cells_.size(), " cells under ", header_.size(),
            " headings");
  }

  [[nodiscard]] const std::string& get_cell(const char* column) const {
    require(std::ranges::count(header_, column) == 1, "the headings must name the column '", column,
            "' once");
    return cells_[std::ranges::find(header_, column) - header_.begin()];
  }

  [[nodiscard]] const std::string& parse_choice(const char* column,
                                                const std::set<std::string>& names) const {
    require(names.contains(get_cell(column)), "unknown ", column, " '", get_cell(column), "'");
    return get_cell(column);
  }

  // An empty cell selects the default size.
  [[nodiscard]] Index parse_size(const char* column, Index low, Index high) const {
    return get_cell(column).empty() ? kUseDefault : parse_integer(column, low, high);
  }

  [[nodiscard]] Index parse_integer(const char* column, Index low, Index high) const {
    const std::string& cell = get_cell(column);
    Index value = 0;
    const auto [end, error] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
    // Spreadsheets and pandas may write 48 as 48.0. ".000" could be a thousands separator.
    const std::string_view suffix(end, cell.data() + cell.size());
    const bool is_integer = suffix.empty() || suffix == ".0" || suffix == ".00";
    require(error == std::errc{} && is_integer && value >= low && value <= high, column, " is '", cell,
            "', not a whole number from ", low, " to ", high);
    return value;
  }

 private:
  const std::vector<std::string>& header_;
  std::vector<std::string> cells_;
};

std::string normalize_newlines(std::string_view text) {
  std::string normalized;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") normalized += text[i] == '\r' ? '\n' : text[i];
  }
  return normalized;
}

}  // namespace

TuningTable::Warnings TuningTable::add(std::string_view csv, const std::string& source) {
  if (csv.find('\0') != std::string_view::npos) return {"tuning table " + source + ": it is not UTF-8 text"};
  if (csv.starts_with(kByteOrderMark)) csv.remove_prefix(kByteOrderMark.size());
  std::istringstream lines(normalize_newlines(csv));
  std::vector<std::string> header;
  Rows added;
  Warnings warnings;
  Index line_number = 0;
  for (std::string text; std::getline(lines, text);) {
    ++line_number;
    std::vector<std::string> cells = split_cells(text);
    if (std::ranges::all_of(cells, &std::string::empty)) continue;
    if (header.empty() || cells == header) {
      // A title may precede the header.
      if (std::ranges::count(cells, "isa") > 0) header = std::move(cells);
      continue;
    }
    try {
      const CsvRow line(header, std::move(cells));
      const TuningKey key{
          line.parse_choice("isa", {"avx512_vnni", "avx_vnni", "avx2", "neon_dot", "portable"}),
          line.parse_integer("cores", 1, kMaxValue),
          line.parse_choice("op", {"dense", "up", "down"}),
          line.parse_integer("bits", 4, 32),
          line.parse_integer("n", 1, kMaxValue),
          line.parse_integer("k", 1, kMaxValue)};
      const Index m = line.parse_integer("m", 1, kMaxValue);
      const Row row{
          line.parse_integer("m_min", 1, m),
          {line.parse_size("rows", 1, kMaxRows), line.parse_size("columns", 1, kMaxColumns),
           line.parse_size("direct_rows", 0, kMaxRows), line.parse_size("expand_kb", 1, kExpandedBytes >> 10),
           line.parse_size("slices", 1, 64)}};
      require(added[key].emplace(m, row).second,
              "an earlier line has the same isa, cores, op, bits, m, n and k");
    } catch (const std::invalid_argument& error) {
      if (std::ssize(warnings) == kMaxWarnings) continue;
      warnings.push_back("tuning table " + source + ", line " + std::to_string(line_number) + ": " +
                         error.what());
    }
  }
  if (header.empty()) warnings.push_back("tuning table " + source + ": no line has the heading 'isa'");
  for (auto& [key, rows] : added) rows_[key] = std::move(rows);
  return warnings;
}

TuningTable::Warnings TuningTable::add_directory(const std::filesystem::path& directory) {
  std::set<std::filesystem::path> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(directory, error)) {
    const bool is_hidden = entry.path().filename().native().starts_with('.');
    if (entry.path().extension() == ".csv" && !is_hidden && entry.is_regular_file(error))
      files.insert(entry.path());
  }
  Warnings warnings;
  for (const auto& path : files) {
    const std::ifstream file(path, std::ios::binary);
    if (!file.good() || file_size(path, error) > kMaxFileBytes) {
      warnings.push_back("tuning table " + path.string() + ": it cannot be read, or is over 16 MB");
      continue;
    }
    std::ostringstream text;
    text << file.rdbuf();
    std::ranges::move(add(text.str(), path.string()), std::back_inserter(warnings));
  }
  return warnings;
}

Tiling TuningTable::find(const TuningKey& key, Index m, const GemmMicrokernel& microkernel) const {
  Tiling tiling = get_default_tiling(microkernel);
  const auto rows = rows_.find(key);
  if (rows == rows_.end()) return tiling;
  const auto row = rows->second.lower_bound(m);
  if (row == rows->second.end() || row->second.m_min > m) return tiling;
  for (const auto size :
       {&Tiling::rows, &Tiling::columns, &Tiling::direct_rows, &Tiling::expand_kb, &Tiling::slices}) {
    if (row->second.tiling.*size != kUseDefault) tiling.*size = row->second.tiling.*size;
  }
  return tiling;
}

}  // namespace qmoe
