// Gathers the attention kernels of the instruction set that includes this file.
#pragma once

#include "kernels/attention/float_page.h"
#include "kernels/attention/int8_page.h"

namespace qmoe {
namespace {

template <class Dot>
void prepare_query(const PageFormat& format, const float* query, float scale, std::byte* prepared) {
  if (format.type == CacheType::int8) return Int8Codes<Dot>::prepare(format, query, scale * kLog2E, prepared);
  auto* const values = reinterpret_cast<float*>(prepared);
  for (Index i = 0; i < format.size; ++i) values[i] = query[i] * (scale * kLog2E);
  for (Index i = format.size; i < format.width; ++i) values[i] = 0;
}

template <class Dot>
void attend_page(const PageFormat& format, const AttendArgs& attend) {
  (format.type == CacheType::int8 ? attend_int8<Dot> : attend_floats)(format, attend);
}

void finish_query(const PageFormat& format, float* state, float sink, float* output) {
  if (format.type == CacheType::int8) {
    for (int p = format.latent ? 0 : 1; p < 2 && format.parts[p].width > 0; ++p)
      rotate_back(state + format.parts[p].first, format.parts[p].width);
  }
  const float factor = compute_normalizer(format, state, sink);
  for (Index i = 0; i < format.size; ++i) output[i] = state[i] * factor;
}

template <class Dot>
constexpr AttentionKernels kAttentionKernels{.store_int8 = Int8Codes<Dot>::store_token,
                                             .prepare = prepare_query<Dot>,
                                             .reset = reset_states,
                                             .attend = attend_page<Dot>,
                                             .merge = merge_states,
                                             .finish = finish_query};

}  // namespace
}  // namespace qmoe
