// Runs a CUDA kernel's source on host threads. Sizes come as arguments, and arrays as raw bytes on stdin
// and stdout. Every array is an allocation of its exact size, for AddressSanitizer.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "host_threads.h"
// The built-ins come first.
#include "cuda/norm.h"
#include "cuda/router.h"

namespace {

using namespace qmoe::cuda;

template <class Value>
std::vector<Value> read(size_t count) {
  std::vector<Value> values(count);
  if (std::fread(values.data(), sizeof(Value), count, stdin) != count) std::abort();
  return values;
}

template <class... Value>
void write(const std::vector<Value>&... arrays) {
  (std::fwrite(arrays.data(), sizeof(Value), arrays.size(), stdout), ...);
}

// k, scoring, groups, kept_groups, group_top, normalize, scale
void run_router(int rows, int experts, char** spec) {
  const qmoe::GroupedRouter router{
      std::stoi(spec[0]), std::string_view(spec[1]) == "sigmoid", std::stoi(spec[2]), std::stoi(spec[3]),
      std::stoi(spec[4]), std::string_view(spec[5]) == "True",    std::stof(spec[6])};
  const auto logits = read<float>(rows * experts);
  const auto bias = read<float>(experts);
  std::vector<float> scores(logits.size());
  std::vector<float> totals(rows);
  host_threads::launch(grouped_top_k, rows, kRouterThreads,
                       {router, experts, logits.data(), bias.data(), scores.data(), totals.data()});
  write(scores, totals);
}

// factor, epsilon
void run_norm(int rows, int width, char** spec) {
  const auto residual = read<float>(rows * width);
  const auto branch = read<__half>(rows * width);
  const auto gain = read<float>(width);
  std::vector<__half> fp16_output(branch.size());
  std::vector<float> fp32_output(branch.size());
  std::vector<float> sum(branch.size());
  host_threads::launch(residual_norm, rows, kNormThreads,
                       {width, std::stof(spec[0]), std::stof(spec[1]), residual.data(), branch.data(),
                        gain.data(), fp16_output.data(), fp32_output.data(), sum.data()});
  write(fp32_output, sum, fp16_output);
}

}  // namespace

int main(int /*count*/, char** arguments) {
  const auto run = std::string_view(arguments[1]) == "router" ? run_router : run_norm;
  run(std::stoi(arguments[2]), std::stoi(arguments[3]), arguments + 4);
}
