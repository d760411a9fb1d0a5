// Attention over an int8 page, on the GEMM's byte dot product.
#pragma once

#include "kernels/attention/int8_encoding.h"

namespace qmoe {
namespace {

// `kUnsignedRows` exchanges the dot product's operands, where their signs differ.
template <class Dot, bool kUnsignedRows>
struct IntegerMath {
  using Total = Words;

  template <int n>
  QMOE_INLINE static void step(Words (&totals)[n], const Words (&lanes)[n], Words row) {
    QMOE_UNROLL
    for (int v = 0; v < n; ++v)
      totals[v] = kUnsignedRows ? Dot::step(totals[v], row, lanes[v]) : Dot::step(totals[v], lanes[v], row);
  }
};

// Attention of kRows queries over one page.
template <class Dot, int kRows>
class Int8Tile {
  using Codes = Int8Codes<Dot>;

 public:
  static void attend(const PageFormat& format, const AttendArgs& a, Index first_query, Page prefetch) {
    const std::byte* const page = a.page.keys;
    const std::byte* const queries = a.queries + first_query * format.query_bytes();
    PageRow scores[kRows];
    score_reference(format, page, queries, scores);
    for (int p = 0; p < Codes::get_key_part_count(format); ++p)
      score_part(format, p, page, queries, prefetch.keys, scores);
    float rescales[kRows];
    update_softmax<true>(format, a, first_query, kRows, scores, rescales);

    float* const states = a.states + first_query * format.state_floats();
    for (int p = format.latent ? 0 : 1; p < 2 && format.parts[p].width > 0; ++p) {
      const PagePart& part = format.parts[p];
      const std::byte* const values = format.latent
                                          ? reinterpret_cast<std::byte*>(a.scratch) + part.first * kPageKeys
                                          : page + part.codes_offset();
      accumulate_values(part, page, values, scores, rescales,
                        format.latent ? values : prefetch.keys + part.codes_offset(), states + part.first,
                        format.state_floats());
    }
  }

 private:
  // Starts each score from the query's product with the part of the key that was not rounded.
  QMOE_INLINE static void score_reference(const PageFormat& format, const std::byte* page,
                                          const std::byte* queries, PageRow (&scores)[kRows]) {
    if (format.latent) {
      std::memset(scores, 0, sizeof scores);
      return;
    }
    Floats products[kRows] = {};
    const Index stride = format.query_bytes();
    for (Index offset = 0; offset < format.width * 4; offset += kVectorBytes) {
      const auto reference = load<Floats>(page + get_reference_offset(format) + offset);
      QMOE_UNROLL
      for (int r = 0; r < kRows; ++r)
        products[r] = fma(load<Floats>(queries + r * stride + offset), reference, products[r]);
    }
    QMOE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats product = sum_lanes(products[r]);
      QMOE_UNROLL
      for (int v = 0; v < kPageVectors; ++v)
        scores[r][v] = load<Floats>(page + get_coefficients_offset(format) + v * kVectorBytes) * product;
    }
  }

  QMOE_INLINE static void score_part(const PageFormat& format, int p, const std::byte* page,
                                     const std::byte* queries, const std::byte* next_page,
                                     PageRow (&scores)[kRows]) {
    const PagePart& part = format.parts[p];
    const Index stride = format.query_bytes();
    const std::byte* prefetch = next_page + part.codes_offset();
    const auto get_query_scale = [&, offset = queries + Codes::get_query_scale_offset(format, p)](int r) {
      return load<typename Codes::QueryScale>(offset + r * stride);
    };
    for_each_panel(kPageKeys, [&]<int kVectors>(Index lane, std::integral_constant<int, kVectors>) {
      const std::byte* const scales = page + part.offset + lane * 4;
      const TileOperands operands{queries + Codes::get_query_codes_offset(format, p), stride,
                                  page + part.codes_offset() + lane * 4, kPageKeys * 4, part.width / 4};
      const auto finish = [&](int r, int v, Words total) {
        Floats& score = scores[r][lane / kLanes + v];
        score = fma(to_floats(as<Ints>(total)),
                    load<Floats>(scales + v * kVectorBytes) * get_query_scale(r).scale, score);
      };
      if constexpr (Dot::kInt16Totals) {
        multiply_runs<Dot, false, kRows, kVectors>(operands, prefetch, finish);
      } else {
        multiply_tile<IntegerMath<Dot, false>, kRows, kVectors>(
            operands, prefetch, [&](int r, int) { return splat(get_query_scale(r).start); }, finish);
      }
    });
  }

  // Rounds a query's weights, each times its value's scale. Returns the scale of the codes.
  QMOE_INLINE static float encode_weights(const PageRow& weights, const std::byte* scales, std::byte* codes) {
    PageRow scaled;
    QMOE_UNROLL
    for (int v = 0; v < kPageVectors; ++v) scaled[v] = weights[v] * load<Floats>(scales + v * kVectorBytes);
    if constexpr (Dot::kInt16Totals) {
      return encode_unsigned_runs<Dot>(scaled, reinterpret_cast<Run*>(codes));
    } else {
      constexpr float kMaxWeightCode = Codes::kMixedSigns ? 255 : kMaxCode;
      constexpr int32_t kOffset = Codes::kMixedSigns ? 128 : 0;  // store_bytes takes signed codes
      const float maximum = max(kMinMagnitude, reduce_max(scaled)[0]);
      const Floats inverse = splat(kMaxWeightCode / maximum);
      QMOE_UNROLL
      for (int v = 0; v < kPageVectors; ++v)
        store_bytes(codes + v * kLanes, round_to_int(scaled[v] * inverse) - kOffset);
      return maximum * (1 / kMaxWeightCode);
    }
  }

  QMOE_INLINE static void accumulate_values(const PagePart& part, const std::byte* page,
                                            const std::byte* values, const PageRow (&weights)[kRows],
                                            const float (&rescales)[kRows], const std::byte* prefetch,
                                            float* outputs, Index stride) {
    constexpr Index kRowBytes = Codes::row_bytes(kPageKeys);
    alignas(kCacheLine) std::byte codes[kRows * kRowBytes];
    float scales[kRows];
    for (int r = 0; r < kRows; ++r)
      scales[r] = encode_weights(weights[r], page + part.offset, codes + r * kRowBytes);
    if constexpr (Codes::kMixedSigns && !Dot::kInt16Totals) {
      for (Index i = 0; i < kRows * kPageKeys; i += kVectorBytes)
        store(codes + i, load<Words>(codes + i) ^ 0x80808080U);
    }
    for_each_panel(part.width, [&]<int kVectors>(Index lane, std::integral_constant<int, kVectors>) {
      const TileOperands operands{codes, kRowBytes, values + lane * 4, part.width * 4, kPageKeys / 4};
      const auto finish = [&](int r, int v, Words total) {
        float* const output = outputs + r * stride + lane + v * kLanes;
        store(output, fma(to_floats(as<Ints>(total)), splat(scales[r]), load<Floats>(output) * rescales[r]));
      };
      if constexpr (Dot::kInt16Totals) {
        multiply_runs<Dot, true, kRows, kVectors>(operands, prefetch, finish);
      } else {
        multiply_tile<IntegerMath<Dot, Codes::kMixedSigns>, kRows, kVectors>(
            operands, prefetch, [](int, int) { return Words{}; }, finish);
      }
    });
  }
};

template <class Dot>
void attend_int8(const PageFormat& format, const AttendArgs& a) {
  for (const PagePart& part : format.parts) {
    prefetch_l2(a.next.keys + part.offset, kPageKeys * 4);
    if (format.latent) {
      Int8Codes<Dot>::transpose_keys_to_values(
          a.page.keys + part.codes_offset(), part.width,
          reinterpret_cast<std::byte*>(a.scratch) + part.first * kPageKeys);
    }
  }
  prefetch_l2(a.next.keys + get_coefficients_offset(format), format.bytes - get_coefficients_offset(format));
  for_each_query_tile(a, [&](Index first, auto rows, Page prefetch) {
    Int8Tile<Dot, rows>::attend(format, a, first, prefetch);
  });
}

}  // namespace
}  // namespace qmoe
