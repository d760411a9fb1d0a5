#include "ops/experts/expert_cache.h"

#include <algorithm>
#include <utility>

namespace qmoe {
namespace {

bool is_missing(const CacheEntry& entry) { return entry.packed == nullptr; }

std::vector<int32_t> get_active_experts(std::span<const Index> rows) {
  std::vector<int32_t> experts;
  for (int32_t expert = 0; expert < std::ssize(rows); ++expert) {
    if (rows[expert] > 0) experts.push_back(expert);
  }
  return experts;
}

}  // namespace

Index ExpertCache::get_min_bytes(Index expert_bytes) {
  constexpr Index kPadding = 32 * File::kAlignment;  // alignment of the arrays in a buffer
  const Index buffer = expert_bytes + kPadding;
  return MemoryBudget::kHeadroom + ExpertReader::get_buffer_count(expert_bytes + 1) * buffer +
         std::max(SlabAllocator::kSlabBytes, buffer);
}

// The reader's threads do not survive fork(), so it is stopped. Each process starts another when it needs
// one.
ExpertCache::ExpertCache(const ExpertCacheLimits& limits)
    : limits_(limits),
      fork_handler_({.before =
                         [this] {
                           mutex_.lock();
                           stop_reader();
                         },
                     .in_parent = [this] { mutex_.unlock(); },
                     .in_child = [this] { mutex_.unlock(); }}) {
  if (limits.process_bytes) budget_.emplace(*limits.process_bytes);
  slabs_.set_capacity(limits.expert_bytes.value_or(PTRDIFF_MAX));
}

ExpertLayer& ExpertCache::add(StoredExperts stored, bool quantize_activations, const Kernels& kernels) {
  const std::scoped_lock lock(mutex_);
  return layers_.emplace_back(std::move(stored), quantize_activations, kernels);
}

void ExpertCache::add_predictor(const ExpertLayer& layer, PrefetchPredictor predictor) {
  const std::scoped_lock lock(mutex_);
  predictors_.emplace(&layer, std::move(predictor));
}

void ExpertCache::set_mapped_table_bytes(MemoryBudget::GetTableBytes get_bytes) {
  const std::scoped_lock lock(mutex_);
  if (budget_) budget_->set_mapped_table_bytes(std::move(get_bytes));
}

void ExpertCache::for_each_batch(const Context& context, ExpertLayer& layer, const ExpertDemand& demand,
                                 const ComputeBatch& compute) {
  const std::vector<int32_t> experts = get_active_experts(demand.rows);
  if (layer.is_pinned) return compute(experts);

  const std::scoped_lock lock(mutex_);
  const auto is_absent = [&](int32_t expert) { return is_missing(layer.entries[expert]); };
  if (demand.tokens > 1 || std::ranges::any_of(experts, is_absent)) update_capacity();
  const Index misses = std::ranges::count_if(experts, is_absent);
  stats_.uses += std::ssize(experts);
  stats_.misses += misses;
  record_use(layer.entries, demand.rows, demand.tokens);
  if (const auto predictor = predictors_.find(&layer); predictor != predictors_.end())
    predictor->second.update_accuracy(demand.rows);
  next_layers_[std::exchange(previous_layer_, &layer)] = &layer;

  if (misses == 0) {
    prefetch(context, layer, demand);
    return compute(experts);
  }
  bool has_prefetched = false;
  ExpertLoadScope(layer, experts, demand.ascending, slabs_, get_reader()).run(context.pool, compute, [&] {
    if (!std::exchange(has_prefetched, true)) prefetch(context, layer, demand);
  });
  pin_if_complete(layer);
}

void ExpertCache::prefetch(const Context& context, const ExpertLayer& layer, const ExpertDemand& demand) {
  const ExpertLayer* const next = next_layers_[&layer];
  const auto predictor = predictors_.find(next);
  if (predictor == predictors_.end() || next == &layer || std::ranges::none_of(next->entries, is_missing))
    return;
  get_reader().release([&](const StoredExperts& stored, Index) { return &stored != &layer.stored; });
  const auto is_absent = [&](Index expert) { return is_missing(next->entries[expert]); };
  const Index width = layer.prototype.up.k();
  for (const int32_t expert :
       predictor->second.predict(context, demand.hidden, demand.tokens, width, is_absent))
    get_reader().request(next->stored, expert);
}

bool ExpertCache::contains_all(const ExpertLayer& layer) {
  if (layer.is_pinned) return true;
  const std::scoped_lock lock(mutex_);
  return std::ranges::none_of(layer.entries, is_missing);
}

bool ExpertCache::load_missing(ThreadPool& threads, Index bytes) {
  const std::scoped_lock lock(mutex_);
  update_capacity();
  Index required_bytes = slabs_.used_bytes();
  ExpertLayer* first = nullptr;
  for (ExpertLayer& layer : layers_) {
    if (!layer.stored.is_in_file() || layer.is_pinned) continue;
    const Index missing = std::ranges::count_if(layer.entries, is_missing);
    required_bytes += missing * layer.prototype.bytes();
    if (first == nullptr && missing > 0) first = &layer;
  }
  if (first == nullptr || required_bytes > slabs_.capacity()) return false;

  std::vector<int32_t> experts;
  for (int32_t e = 0; e < first->stored.count() && std::ssize(experts) * first->prototype.bytes() < bytes;
       ++e) {
    if (is_missing(first->entries[e])) experts.push_back(e);
  }
  const Index before = slabs_.used_bytes();
  ExpertLoadScope(*first, experts, false, slabs_, get_reader()).run(threads, [](auto) {}, [] {});
  pin_if_complete(*first);
  return slabs_.used_bytes() >=
         before + std::ssize(experts) * first->prototype.bytes();  // otherwise some were evicted
}

void ExpertCache::load_all(ThreadPool& threads) {
  constexpr Index kWholeLayer = PTRDIFF_MAX;
  while (load_missing(threads, kWholeLayer)) {
  }
}

// Without limits nothing is evicted, and the reader is stopped once the last layer is pinned, so no
// ExpertLoadScope may be alive.
void ExpertCache::pin_if_complete(ExpertLayer& layer) {
  if (limits_.any() || std::ranges::any_of(layer.entries, is_missing)) return;
  layer.is_pinned = true;
  if (std::ranges::all_of(
          layers_, [](const ExpertLayer& item) { return item.is_pinned || !item.stored.is_in_file(); }))
    stop_reader();
}

void ExpertCache::stop_reader() {
  if (reader_) stats_.bytes_read += reader_->bytes_read();
  reader_.reset();
}

Index ExpertCache::reserve(Index bytes) {
  const std::scoped_lock lock(mutex_);
  if (!budget_) return PTRDIFF_MAX;
  const Index capacity = measure_capacity();
  reserved_capacity_ = capacity - bytes;
  slabs_.set_capacity(std::min(reserved_capacity_, limits_.expert_bytes.value_or(PTRDIFF_MAX)));
  return capacity - std::max(SlabAllocator::kSlabBytes, get_max_buffer_bytes());
}

void ExpertCache::enforce_budget() {
  if (!budget_) return;
  const std::scoped_lock lock(mutex_);
  update_capacity();
}

void ExpertCache::update_capacity() {
  if (budget_)
    slabs_.set_capacity(
        std::min({measure_capacity(), reserved_capacity_, limits_.expert_bytes.value_or(PTRDIFF_MAX)}));
}

Index ExpertCache::measure_capacity() {
  if (budget_ && get_max_buffer_bytes() > 0) get_reader();  // the measurement must include its buffers
  return budget_ ? budget_->measure_expert_capacity(slabs_.used_bytes()) : PTRDIFF_MAX;
}

Index ExpertCache::get_max_buffer_bytes() const {
  Index bytes = 0;
  for (const ExpertLayer& layer : layers_) bytes = std::max(bytes, layer.stored.buffer_bytes());
  return bytes;
}

ExpertReader& ExpertCache::get_reader() {
  return reader_ ? *reader_ : reader_.emplace(get_max_buffer_bytes(), budget_.has_value());
}

ExpertCacheStats ExpertCache::get_stats() {
  const std::scoped_lock lock(mutex_);
  return {stats_.uses, stats_.misses, stats_.bytes_read + (reader_ ? reader_->bytes_read() : 0),
          slabs_.used_bytes()};
}

}  // namespace qmoe
