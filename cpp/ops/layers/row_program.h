// A row program: straight-line arithmetic on one token's values, run for every token.
//
// It replaces a chain of norms, gates, rotations, slices and concatenations, whose intermediate values then
// never leave the cache. docs/reference/layer-operators.md describes the text that it is read from.
#pragma once

#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "ops/context.h"

namespace qmoe {

class RowProgram {
 public:
  enum class Kind : uint8_t { input, weight, number, scratch, output };

  struct Buffer {
    Kind kind;
    std::vector<int64_t> shape;  // for one token
    Index size;
    float number;
    Index scratch_offset;
  };

  // Throws unless each instruction stays inside its buffers and reads only what has been written, and each
  // value is written once. A program that exists therefore needs no checks while it runs.
  explicit RowProgram(const std::string& text);

  [[nodiscard]] std::span<const Buffer> buffers() const { return buffers_; }

  // `data` has an entry for each buffer: all tokens' rows of an input or output, or a weight's values.
  void run(const Context& context, std::span<float* const> data, Index token_count) const;

 private:
  struct Operand {
    Index buffer, offset, stride, step;
  };
  struct Instruction {
    RowFunction function;
    Index rows, length;
    Operand result, a, b;
  };

  void read_buffer(Kind kind, std::istringstream& line);
  void read_instruction(const std::string& name, std::istringstream& line);
  Operand read_operand(std::istringstream& line, Index rows, Index length) const;
  void check_data_flow() const;

  std::vector<Buffer> buffers_;
  std::vector<Instruction> instructions_;
  Index scratch_size_ = 0;
  Index values_per_token_ = 0;  // values that the buffers hold and the instructions visit, for one token
};

}  // namespace qmoe
