// qmoe::RowProgram
#include "ops/layers/row_program.h"

#include "ort/kernel.h"

namespace qmoe {
namespace {

using Kind = RowProgram::Kind;

// A program from a later version, with an instruction that this one lacks, runs as the function's body.
void check(const CandidateNode& node) {
  node.require_known_attributes({"program"});
  const RowProgram program(node.get_string("program", ""));
  size_t inputs = 0;
  size_t outputs = 0;
  for (const RowProgram::Buffer& buffer : program.buffers()) {
    if (buffer.kind == Kind::input || buffer.kind == Kind::weight) node.require_type(inputs++, {kFloat});
    if (buffer.kind == Kind::output) require(node.has_output(outputs++), "it lacks an output");
  }
  require(!node.has_input(inputs) && !node.has_output(outputs),
          "it has inputs or outputs that its program lacks");
}

class RowProgramKernel final : public Kernel {
 public:
  RowProgramKernel(const NodeInfo& node, const SessionConfig& /*config*/)
      : program_(node.get_string("program", "")) {}

  void run(const Context& context, const KernelCall& call) const override {
    const Tensor first = call.get_input(0, "the first input");
    first.expect_rank(2, SIZE_MAX);
    const Index tokens = first.shape[0] * first.shape[1];
    require(tokens <= kMaxDimension, "it has ", tokens, " tokens; the limit is ", kMaxDimension);

    std::vector<float*> data;
    data.reserve(program_.buffers().size());
    size_t inputs = 0;
    size_t outputs = 0;
    for (const RowProgram::Buffer& buffer : program_.buffers()) {
      float*& values = data.emplace_back();
      if (buffer.kind == Kind::input || buffer.kind == Kind::weight) {
        const Tensor input = call.get_input(inputs++, buffer.kind == Kind::input ? "an input" : "a weight");
        input.expect_size(buffer.kind == Kind::input ? tokens * buffer.size : buffer.size);
        values = const_cast<float*>(input.values<float>());  // no program writes to an input
      } else if (buffer.kind == Kind::output) {
        Shape shape = buffer.shape;
        shape.insert(shape.begin(), first.shape.begin(), first.shape.begin() + 2);
        values = static_cast<float*>(call.allocate_output(outputs++, shape));
      }
    }
    program_.run(context, data, tokens);
  }

 private:
  RowProgram program_;
};

const OperatorRegistration kRegistration({"qmoe", "RowProgram", check, create_kernel<RowProgramKernel>});

}  // namespace
}  // namespace qmoe
