// Prints the token that an exported model predicts next, on qmoe's kernels and with no Python.
// Usage: next_token libqmoe.so model.onnx TOKEN...
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>

int main(int count, char** arguments) {
  if (count < 4) return 2;
  const Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  // Left to itself, ONNX Runtime pins a thread to each core of the host, whatever this process may use.
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() == std::string("QmoeExecutionProvider"))
      options.SetIntraOpNumThreads(std::stoi(device.EpMetadata().GetValue("cores")));
  }
  Ort::Session session(env, arguments[2], options);

  const int64_t length = count - 3;
  const Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);
  const std::vector<std::string> names = session.GetInputNames();
  for (size_t i = 0; i < names.size(); ++i) {
    // One row; a state starts as zeros, with a length of 0.
    const bool state = names[i].starts_with("past_key_values");
    std::vector<int64_t> shape = session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetShape();
    std::ranges::replace(shape, -1, state ? 0 : length);
    shape[0] = 1;
    Ort::Value value = state ? Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size())
                             : Ort::Value::CreateTensor<int64_t>(allocator, shape.data(), shape.size());
    for (size_t at = 0; at < value.GetTensorTypeAndShapeInfo().GetElementCount(); ++at) {
      if (state) {
        value.GetTensorMutableData<float>()[at] = 0;
      } else {
        value.GetTensorMutableData<int64_t>()[at] =
            names[i] == "input_ids" ? std::stoi(arguments[3 + at]) : 1;
      }
    }
    binding.BindInput(names[i].c_str(), value);
  }
  binding.BindOutput("logits", allocator.GetInfo());
  session.Run(Ort::RunOptions(), binding);

  const std::vector<Ort::Value> outputs = binding.GetOutputValues();
  const int64_t vocabulary = outputs[0].GetTensorTypeAndShapeInfo().GetShape().back();
  const float* last = outputs[0].GetTensorData<float>() + (length - 1) * vocabulary;
  std::cout << std::max_element(last, last + vocabulary) - last << '\n';
}
