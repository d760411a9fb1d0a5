// Reading a node: before claiming it, when its kernel is created, and at each run.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "ops/gemm/weights.h"
#include "ort/session/run_request.h"

namespace qmoe {

using ElementType = ONNXTensorElementDataType;
constexpr ElementType kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr ElementType kHalf = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
constexpr ElementType kUint8 = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
constexpr ElementType kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr ElementType kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr auto kFloat8E8M0 = static_cast<ElementType>(26);  // its value in a later version of the C API

// No dimension or count may exceed this, so that products of a few of them cannot overflow.
constexpr int64_t kMaxDimension = int64_t{1} << 24;

using Shape = std::vector<int64_t>;
std::string format_shape(std::span<const int64_t> shape);

// A view of an input; false if it is omitted.
struct Tensor {
  const char* name = "";
  ElementType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::span<const int64_t> shape = {};
  const void* data = nullptr;

  static Tensor from_value(const OrtValue* value, const char* name);

  explicit operator bool() const { return type != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  [[nodiscard]] Index size() const;

  // Each throws naming the input.
  void expect_rank(size_t low, size_t high) const;
  void expect_shape(std::initializer_list<int64_t> expected) const;
  void expect_size(Index expected) const;
  template <class T>
  [[nodiscard]] const T* values() const {
    expect_type(Ort::TypeToTensorType<T>::type);
    return static_cast<const T*>(data);
  }
  [[nodiscard]] TypedFloatView as_floats() const;

 private:
  void expect_type(ElementType expected) const;
};

// A node that the provider may claim. The checks throw the reason to leave it to ONNX Runtime.
class CandidateNode {
 public:
  explicit CandidateNode(Ort::ConstNode node) : node_(node), inputs_(node.GetInputs()) {}

  [[nodiscard]] bool has_input(size_t input) const {
    return input < inputs_.size() && inputs_[input] != nullptr;
  }
  [[nodiscard]] bool has_output(size_t output) const;
  [[nodiscard]] ElementType type(size_t input) const;
  [[nodiscard]] Shape shape(size_t input) const;
  [[nodiscard]] int64_t get_int(const char* name, int64_t default_value) const;
  [[nodiscard]] float get_float(const char* name, float default_value) const;
  [[nodiscard]] std::string get_string(const char* name, const char* default_value) const;

  // An attribute or input that a later ONNX Runtime adds could change the result.
  void require_known_attributes(std::initializer_list<std::string_view> known) const;
  void require_known_inputs(std::initializer_list<size_t> known) const;
  // These accept an omitted input.
  void require_type(size_t input, std::initializer_list<ElementType> types) const;
  void require_constant(size_t input) const;

 private:
  Ort::ConstNode node_;
  std::vector<Ort::ConstValueInfo> inputs_;
};

// A claimed node, while its kernel is created.
class NodeInfo {
 public:
  explicit NodeInfo(const OrtKernelInfo* info) : info_(info) {}

  [[nodiscard]] int64_t get_int(const char* name, int64_t default_value) const;
  [[nodiscard]] float get_float(const char* name, float default_value) const;
  [[nodiscard]] std::string get_string(const char* name, const char* default_value) const;
  [[nodiscard]] bool has_output(size_t output) const;
  [[nodiscard]] std::string output_name(size_t output) const { return info_.GetOutputName(output); }
  [[nodiscard]] std::string input_name(size_t input) const { return info_.GetInputName(input); }
  // The name of the constant input whose buffer is `data`.
  [[nodiscard]] std::string find_constant_name(const void* data) const;
  // Valid until the kernel reports the input as packed.
  [[nodiscard]] Tensor get_constant(size_t input, const char* name) const;

 private:
  Ort::ConstKernelInfo info_;
};

// One run of a node.
class KernelCall {
 public:
  // An input with a non-empty entry in `constant_copies` is read from that copy.
  KernelCall(OrtKernelContext* context, std::span<const std::vector<std::byte>> constant_copies,
             const ActiveRun& run)
      : context_(context), constant_copies_(constant_copies), run_(run) {}

  [[nodiscard]] const ActiveRun& run() const { return run_; }
  [[nodiscard]] Tensor get_input(size_t index, const char* name) const;
  [[nodiscard]] void* allocate_output(size_t index, std::span<const int64_t> shape) const;

 private:
  Ort::KernelContext context_;
  std::span<const std::vector<std::byte>> constant_copies_;
  const ActiveRun& run_;
};

}  // namespace qmoe
