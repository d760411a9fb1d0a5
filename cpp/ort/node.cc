#include "ort/node.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace qmoe {
namespace {

template <class T>
T get_attribute_or(Ort::ConstNode node, const char* name, T value) {
  Ort::ConstOpAttr attribute{nullptr};
  if (node.GetAttributeByName(name, attribute).IsOK() && attribute != nullptr) {
    require(attribute.GetValue(value).IsOK(), "attribute ", name, " has the wrong type");
  }
  return value;
}

template <class T>
T get_attribute_or(Ort::ConstKernelInfo info, const char* name, T default_value) {
  try {
    return info.GetAttribute<T>(name);
  } catch (const Ort::Exception&) {
    return default_value;
  }
}

}  // namespace

std::string format_shape(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

Tensor Tensor::from_value(const OrtValue* value, const char* name) {
  Tensor tensor;
  tensor.name = name;
  if (value == nullptr) return tensor;
  const int64_t* shape = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &shape, &rank));
  Ort::ThrowOnError(Ort::GetApi().GetTensorData(value, &tensor.data));
  tensor.shape = {shape, rank};
  for (const int64_t size : tensor.shape) {
    require(rank == 1 || size <= kMaxDimension, name, " has a dimension of ", size, "; the limit is ",
            kMaxDimension);
  }
  return tensor;
}

Index Tensor::size() const {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies{});
}

void Tensor::expect_rank(size_t low, size_t high) const {
  require(static_cast<bool>(*this), name, " is missing");
  require(shape.size() >= low && shape.size() <= high, name, " cannot have ", shape.size(), " dimensions");
}

void Tensor::expect_shape(std::initializer_list<int64_t> expected) const {
  require(static_cast<bool>(*this), name, " is missing");
  if (!std::ranges::equal(shape, expected))
    require(false, name, " is ", format_shape(shape), ", not ", format_shape(expected));
}

void Tensor::expect_size(Index expected) const {
  require(static_cast<bool>(*this), name, " is missing");
  require(size() == expected, name, " has ", size(), " values, not ", expected);
}

void Tensor::expect_type(ElementType expected) const {
  require(!*this || type == expected, name, " has ONNX element type ", int{type}, ", not ", int{expected});
}

TypedFloatView Tensor::as_floats() const {
  if (type == kFloat8E8M0) return {data, TypedFloatView::Type::power_of_two};
  if (type == kHalf) return {data, TypedFloatView::Type::float16};
  return {values<float>(), TypedFloatView::Type::float32};
}

bool CandidateNode::has_output(size_t output) const {
  const std::vector<Ort::ConstValueInfo> outputs = node_.GetOutputs();
  return output < outputs.size() && outputs[output] != nullptr;
}

ElementType CandidateNode::type(size_t input) const {
  require(has_input(input), "input ", input, " is missing");
  return inputs_[input].TypeInfo().GetTensorTypeAndShapeInfo().GetElementType();
}

Shape CandidateNode::shape(size_t input) const {
  return has_input(input) ? inputs_[input].TypeInfo().GetTensorTypeAndShapeInfo().GetShape() : Shape{};
}

int64_t CandidateNode::get_int(const char* name, int64_t default_value) const {
  return get_attribute_or(node_, name, default_value);
}

float CandidateNode::get_float(const char* name, float default_value) const {
  return get_attribute_or(node_, name, default_value);
}

std::string CandidateNode::get_string(const char* name, const char* default_value) const {
  return get_attribute_or<std::string>(node_, name, default_value);
}

void CandidateNode::require_known_attributes(std::initializer_list<std::string_view> known) const {
  for (const Ort::ConstOpAttr& attribute : node_.GetAttributes()) {
    const std::string name = attribute.GetName();
    require(std::ranges::find(known, name) != known.end(), "it has the attribute ", name);
  }
}

void CandidateNode::require_known_inputs(std::initializer_list<size_t> known) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (has_input(i))
      require(std::ranges::find(known, i) != known.end(), "it has input ", i, ", ", inputs_[i].GetName());
  }
}

void CandidateNode::require_type(size_t input, std::initializer_list<ElementType> types) const {
  if (!has_input(input)) return;
  const bool is_bfloat16 = type(input) == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
  require(std::ranges::find(types, type(input)) != types.end(), inputs_[input].GetName(), " is ",
          is_bfloat16            ? "bf16"
          : type(input) == kHalf ? "fp16"
                                 : "of ONNX element type " + std::to_string(type(input)));
}

void CandidateNode::require_constant(size_t input) const {
  if (!has_input(input)) return;
  const Ort::ConstValueInfo value = inputs_[input];
  require(value.IsConstantInitializer(), value.GetName(), " is not constant");
  require(!value.IsFromOuterScope(), value.GetName(), " belongs to an outer graph");
}

int64_t NodeInfo::get_int(const char* name, int64_t default_value) const {
  const int64_t value = get_attribute_or(info_, name, default_value);
  require(value >= -1 && value <= INT32_MAX, name, " is ", value);
  return value;
}

float NodeInfo::get_float(const char* name, float default_value) const {
  return get_attribute_or(info_, name, default_value);
}

std::string NodeInfo::get_string(const char* name, const char* default_value) const {
  return get_attribute_or<std::string>(info_, name, default_value);
}

bool NodeInfo::has_output(size_t output) const {
  return output < info_.GetOutputCount() && !info_.GetOutputName(output).empty();
}

Tensor NodeInfo::get_constant(size_t input, const char* name) const {
  if (input >= info_.GetInputCount() || info_.GetInputName(input).empty())
    return Tensor::from_value(nullptr, name);
  int constant = 0;
  const Ort::ConstValue value = info_.GetTensorConstantInput(input, &constant);
  require(constant != 0, name, " is not constant");
  return Tensor::from_value(value, name);
}

std::string NodeInfo::find_constant_name(const void* data) const {
  for (size_t input = 0; input < info_.GetInputCount(); ++input) {
    int constant = 0;
    if (input_name(input).empty()) continue;
    const Ort::ConstValue value = info_.GetTensorConstantInput(input, &constant);
    if (constant != 0 && value.GetTensorRawData() == data) return input_name(input);
  }
  return "";
}

Tensor KernelCall::get_input(size_t index, const char* name) const {
  Tensor tensor = Tensor::from_value(
      index < context_.GetInputCount() ? static_cast<const OrtValue*>(context_.GetInput(index)) : nullptr,
      name);
  if (index < constant_copies_.size() && !constant_copies_[index].empty())
    tensor.data = constant_copies_[index].data();
  return tensor;
}

void* KernelCall::allocate_output(size_t index, std::span<const int64_t> shape) const {
  Ort::UnownedValue value = context_.GetOutput(index, shape.data(), shape.size());
  require(value != nullptr, "output ", index, " is missing");
  return value.GetTensorMutableRawData();
}

}  // namespace qmoe
