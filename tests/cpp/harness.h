// Buffers with guard pages, random weights, and their double-precision reference.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <span>
#include <thread>

#include "kernels/half.h"
#include "ops/gemm/tuning.h"
#include "ops/gemm/weights.h"

#define CHECK(condition)                                        \
  if (!(condition)) {                                           \
    std::printf("%s:%d: %s\n", __FILE__, __LINE__, #condition); \
    std::exit(1);                                               \
  }

using qmoe::Index;

inline const qmoe::TuningTable kEmptyTuningTable;

// Runs `body` on a new thread. Scratch is thread-local and only grows, so only then does it end at its guard
// page.
template <class Body>
void with_context(const qmoe::Kernels& kernels, int threads, int planned_threads, const Body& body) {
  std::thread([&] {
    qmoe::TemporaryThreadPool pool(threads);
    body(qmoe::Context{kernels, pool, planned_threads, kEmptyTuningTable});
  }).join();
}

inline std::vector<Index> argsort_descending(const float* scores, Index count) {
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](Index a, Index b) { return scores[a] > scores[b]; });
  return order;
}

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}
  Index next_int(Index low, Index high) { return low + static_cast<Index>(engine_() % (high - low + 1)); }
  bool next_bool() { return next_int(0, 1) == 1; }
  float next_normal() { return std::normal_distribution<float>()(engine_); }

 private:
  std::mt19937 engine_;
};

// An array whose last byte is followed by a guard page.
template <class T>
class GuardedArray : public std::span<T> {
 public:
  explicit GuardedArray(Index count) : mapped_(qmoe::round_up(count * sizeof(T), kPage) + kPage) {
    pages_ = static_cast<char*>(
        mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    CHECK(mprotect(pages_ + mapped_ - kPage, kPage, PROT_NONE) == 0);
    std::span<T>::operator=(std::span(reinterpret_cast<T*>(pages_ + mapped_ - kPage) - count, count));
  }
  GuardedArray(Index count, Random& random) : GuardedArray(count) {
    for (T& item : *this)
      item = std::is_integral_v<T> ? static_cast<T>(random.next_int(0, 255)) : random.next_normal();
  }
  GuardedArray(const GuardedArray&) = delete;
  ~GuardedArray() { munmap(pages_, mapped_); }

 private:
  static constexpr Index kPage = 1 << 16;
  Index mapped_;
  char* pages_;
};

class RandomWeights {
 public:
  RandomWeights(Random& random, qmoe::WeightFormat format, Index count, Index n, Index k, Index block)
      : bits_(qmoe::get_bit_width(format)),
        blocks_(k / block),
        codes_(count * n * k * bits_ / 8, random),
        zero_points_(count * n * ((blocks_ * bits_ + 7) / 8), random),
        scales_(count * n * blocks_, random),
        bias_(count * n, random) {
    const bool halves = random.next_bool();
    for (float& scale : scales_) {
      scale *= 3 / std::sqrt(static_cast<float>(k)) / static_cast<float>(1 << bits_);
      if (halves) scale = qmoe::from_half(qmoe::to_half(scale));
    }
    stored = {format, count, n, k, block, codes_.data(), {scales_.data()}};
    if (format != qmoe::WeightFormat::fp4 && random.next_bool()) stored.zero_points = zero_points_.data();
    stored.zero_point_run = blocks_;
    if (random.next_bool()) stored.bias = {bias_.data()};
  }

  // Makes 8-bit codes symmetric, with levels of `bits` in the rows from `first` on.
  void narrow_codes(Index first, int bits) {
    stored.zero_points = nullptr;
    for (Index i = 0; i < std::ssize(codes_); ++i) {
      if (i / stored.k % stored.n >= first) codes_[i] = 128 - (1 << (bits - 1)) + codes_[i] % (1 << bits);
    }
  }

  template <class T>
  double dot(Index matrix, Index row, const T* values) const {
    static constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    row += matrix * stored.n;
    double sum = stored.bias ? bias_[row] : 0;
    for (Index block = 0; block < blocks_; ++block) {
      const int zero = stored.zero_points != nullptr
                           ? get_code(&zero_points_[row * ((blocks_ * bits_ + 7) / 8)], block)
                           : 1 << (bits_ - 1);
      for (Index i = block * stored.block_size; i < (block + 1) * stored.block_size; ++i) {
        const int c = get_code(codes_.data(), row * stored.k + i);
        const double level =
            stored.format == qmoe::WeightFormat::fp4 ? kE2M1[c % 8] * (c < 8 ? 1 : -1) : c - zero;
        sum += level * scales_[row * blocks_ + block] * values[i];
      }
    }
    return sum;
  }

  qmoe::StoredWeights stored;

 private:
  [[nodiscard]] int get_code(const uint8_t* codes, Index i) const {
    return bits_ == 8 ? codes[i] : i % 2 == 0 ? codes[i / 2] % 16 : codes[i / 2] / 16;
  }

  int bits_;
  Index blocks_;
  GuardedArray<uint8_t> codes_;
  GuardedArray<uint8_t> zero_points_;
  GuardedArray<float> scales_;
  GuardedArray<float> bias_;
};

class RelativeError {
 public:
  void add(double actual, double expected) {
    error_ += (actual - expected) * (actual - expected);
    norm_ += expected * expected;
  }
  [[nodiscard]] double value() const { return std::sqrt(error_ / norm_); }

 private:
  double error_ = 0;
  double norm_ = 0;
};
