#include "ops/layers/row_program.h"

#include <algorithm>
#include <map>

namespace qmoe {
namespace {

// Far above the size of any layer, and small enough to validate quickly.
constexpr Index kMaxValuesPerToken = Index{1} << 26;

using Kind = RowProgram::Kind;

const std::map<std::string, Kind>& get_buffer_kinds() {
  static const std::map<std::string, Kind> by_name = {{"input", Kind::input},
                                                      {"weight", Kind::weight},
                                                      {"number", Kind::number},
                                                      {"scratch", Kind::scratch},
                                                      {"output", Kind::output}};
  return by_name;
}

const std::map<std::string, RowFunction>& get_row_functions() {
  using enum RowFunction;
  static const std::map<std::string, RowFunction> by_name = {
      {"copy", copy}, {"sqrt", sqrt},         {"exp", exp},        {"log", log}, {"sigmoid", sigmoid},
      {"tanh", tanh}, {"softplus", softplus}, {"cos", cos},        {"sin", sin}, {"add", add},
      {"sub", sub},   {"mul", mul},           {"div", div},        {"max", max}, {"min", min},
      {"pow", pow},   {"dot", dot},           {"largest", largest}};
  return by_name;
}

bool is_binary(RowFunction function) { return function >= RowFunction::add && function <= RowFunction::dot; }
bool is_reduction(RowFunction function) { return function >= RowFunction::dot; }
bool is_computed(Kind kind) { return kind == Kind::scratch || kind == Kind::output; }

bool has_more_fields(std::istringstream& line) { return !(line >> std::ws).eof(); }

Index read_integer(std::istringstream& line, Index min_value) {
  Index value = 0;
  require(line >> value && value >= min_value && value <= kMaxValuesPerToken,
          "its program has a bad number in '", line.str(), "'");
  return value;
}

}  // namespace

RowProgram::RowProgram(const std::string& text) {
  std::istringstream lines(text);
  for (std::string content; std::getline(lines, content);) {
    std::istringstream line(content);
    line.imbue(std::locale::classic());
    std::string word;
    line >> word;
    get_buffer_kinds().contains(word) ? read_buffer(get_buffer_kinds().at(word), line)
                                      : read_instruction(word, line);
    require(!has_more_fields(line), "its program has too many words in '", content, "'");
    require(values_per_token_ <= kMaxValuesPerToken, "its program handles more than ", kMaxValuesPerToken,
            " values a token");
  }
  require(!buffers_.empty() && buffers_[0].kind == Kind::input, "its program does not start with an input");
  check_data_flow();
}

void RowProgram::read_buffer(Kind kind, std::istringstream& line) {
  Buffer buffer{kind, {}, 1, 0, scratch_size_};
  if (kind == Kind::number) {
    require(static_cast<bool>(line >> buffer.number), "its program has a bad number in '", line.str(), "'");
  } else {
    while (has_more_fields(line) && buffer.size <= kMaxValuesPerToken)
      buffer.size *= buffer.shape.emplace_back(read_integer(line, 1));
  }
  if (kind == Kind::scratch || kind == Kind::number) scratch_size_ += round_up(buffer.size, kMaxLanes);
  values_per_token_ += buffer.size;
  buffers_.push_back(buffer);
}

void RowProgram::read_instruction(const std::string& name, std::istringstream& line) {
  require(get_row_functions().contains(name), "its program has the instruction '", name, "'");
  const RowFunction function = get_row_functions().at(name);
  const Index rows = read_integer(line, 1);
  const Index length = read_integer(line, 1);
  const Operand result = read_operand(line, rows, is_reduction(function) ? 1 : length);
  const Operand a = read_operand(line, rows, length);
  const Operand b = is_binary(function) ? read_operand(line, rows, length) : a;
  require(is_computed(buffers_[result.buffer].kind), "its program writes to an input in '", line.str(), "'");
  values_per_token_ += rows * length;
  instructions_.push_back({function, rows, length, result, a, b});
}

RowProgram::Operand RowProgram::read_operand(std::istringstream& line, Index rows, Index length) const {
  const Operand x{read_integer(line, 0), read_integer(line, 0), read_integer(line, 0), read_integer(line, 0)};
  const Index last = x.offset + (rows - 1) * x.stride + (length - 1) * x.step;
  require(x.buffer < std::ssize(buffers_) && last < buffers_[x.buffer].size,
          "its program leaves a buffer in '", line.str(), "'");
  return x;
}

void RowProgram::check_data_flow() const {
  std::vector<std::vector<uint8_t>> written;
  written.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) written.emplace_back(is_computed(buffer.kind) ? buffer.size : 0);
  // Whether `test` holds for the flag of every computed value that an operand covers.
  const auto all_of = [&](const Operand& x, Index rows, Index length, const auto& test) {
    std::vector<uint8_t>& flags = written[x.buffer];
    for (Index row = 0; row < rows && !flags.empty(); ++row) {
      for (Index i = 0; i < length; ++i) {
        if (!test(flags[x.offset + row * x.stride + i * x.step])) return false;
      }
    }
    return true;
  };
  const auto is_set = [](uint8_t flag) { return flag != 0; };
  for (const auto& [function, rows, length, result, a, b] : instructions_) {
    require(all_of(a, rows, length, is_set) && all_of(b, rows, length, is_set),
            "its program reads a value before writing it");
    require(
        all_of(result, rows, is_reduction(function) ? 1 : length, [](uint8_t& flag) { return flag++ == 0; }),
        "its program writes a value twice");
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    require(buffers_[i].kind != Kind::output || std::ranges::all_of(written[i], is_set),
            "its program leaves part of an output unwritten");
  }
}

void RowProgram::run(const Context& context, std::span<float* const> data, Index token_count) const {
  // An instruction costs less per value than the operators that get_items_per_task assumes.
  constexpr Index kValuesPerUnit = 16;
  context.pool.for_each_range(
      token_count, get_items_per_task(values_per_token_ / kValuesPerUnit), [&](Index begin, Index end) {
        thread_local ScratchBuffer scratch_buffer;
        thread_local std::vector<float*> rows;
        auto* const scratch = scratch_buffer.allocate<float>(scratch_size_ + 1);
        rows.resize(buffers_.size());
        const auto get_matrix = [addresses = rows.data()](const Operand& x) {
          return StridedMatrix{addresses[x.buffer] + x.offset, x.stride, x.step};
        };
        for (Index token = begin; token < end; ++token) {
          for (size_t i = 0; i < buffers_.size(); ++i) {
            const Buffer& buffer = buffers_[i];
            const bool is_per_token = buffer.kind == Kind::input || buffer.kind == Kind::output;
            rows[i] = is_per_token                  ? data[i] + token * buffer.size
                      : buffer.kind == Kind::weight ? data[i]
                                                    : scratch + buffer.scratch_offset;
            if (buffer.kind == Kind::number) *rows[i] = buffer.number;
          }
          for (const Instruction& i : instructions_)
            context.kernels.layers.compute_rows(
                i.function, {i.rows, i.length, get_matrix(i.result), get_matrix(i.a), get_matrix(i.b)});
        }
      });
}

}  // namespace qmoe
