// The kernel table of one instruction set. Kernels neither allocate nor schedule.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/attention/interface.h"
#include "kernels/gemm/interface.h"
#include "kernels/layers/interface.h"

namespace qmoe {

// ---- Activations

enum class Nonlinearity : uint8_t { identity, relu, relu2, silu, gelu };

// f(g), or with a gate f(g) * (u + beta). silu is g * sigmoid(alpha * g).
struct Activation {
  Nonlinearity function = Nonlinearity::silu;
  bool gated = true;
  float alpha = 1;
  float beta = 0;
  float limit = __builtin_inff();
  bool limit_after = false;
};

// ---- Quantization

// Symmetric block quantization of float weights, to codes in the file layout.
struct QuantizeArgs {
  const float* weights;
  Index block_count;
  Index block_size;  // a multiple of 8, at most kMaxGroupSize
  int bits;
  const float* peak_offsets;  // candidate distances between a block's peak and the lowest level
  Index offset_count;
  std::byte* codes;
  float* scales;  // already rounded to fp16
};

// Requantizes a row of 8-bit codes, minus the mean row, to 4-bit codes in the file layout, without clipping.
struct RequantizeArgs {
  const uint8_t* codes;
  const float* scales;
  Index block_size;
  const float* mean;
  Index k;
  Index output_block_size;  // 32 or 64
  uint8_t* output_codes;
  float* output_scales;  // already rounded to fp16
};

struct Kernels {
  const char* name;
  Index lanes;
  Index panel_columns;
  GemmMicrokernels gemm;

  // Gated `sums` alternate `lanes` gate columns and `lanes` up columns. `count` is a multiple of `lanes`.
  void (*activate)(const float* sums, Index count, const Activation& activation, float* hidden);
  void (*add_scaled)(const float* values, float weight, Index count, float* total);
  // Returns whether no sum is NaN.
  bool (*add_bias)(const float* scores, const float* bias, Index count, float* sums);

  // These read and write whole vectors: pad each array by kMaxLanes.
  void (*sigmoid)(const float* logits, Index count, float* scores);
  void (*softmax)(const float* logits, Index count, float* scores);
  void (*logarithm)(const float* values, Index count, float* logarithms);
  void (*score_groups)(const float* scores, Index groups, Index size, bool top_two, float* group_scores);
  // Writes the indices of the `k` largest scores in ascending order; ties select the lowest index. No score
  // may be NaN. `scratch` holds 3 * (count + 2 * kMaxLanes) elements.
  void (*top_k)(const float* scores, Index count, Index k, int32_t* indices, int32_t* scratch);

  AttentionKernels attention;
  LayerKernels layers;

  // Returns the largest magnitude among the weights, or NaN if there is one.
  float (*quantize)(const QuantizeArgs& args);
  // Returns an upper bound on the error variance of the row's dot product with a unit-norm input.
  float (*requantize)(const RequantizeArgs& args);
};

// The instruction sets that this CPU supports, fastest first.
const std::vector<const Kernels*>& get_available_kernels();

// The instruction set called `name`, or the fastest if `name` is empty. Throws if this CPU lacks it.
const Kernels& find_kernels(std::string_view name);

}  // namespace qmoe
