#include "ort/kernel.h"

#include <algorithm>
#include <charconv>
#include <iostream>
#include <set>

#include "ort/session/handle_table.h"

namespace qmoe {
namespace {

constexpr int kMaxThreads = 4096;
constexpr Index kMaxBytes = Index{1} << 60;

// The size limit of constants that a kernel copies, such as norm weights and biases.
constexpr size_t kSmallConstantBytes = size_t{1} << 20;

std::string get_config_entry(const OrtSessionOptions* options, const char* key) {
  const Ort::ConstSessionOptions view(options);
  return view.HasConfigEntry(key) ? view.GetConfigEntry(key) : "";
}

std::string get_config_entry(const OrtRunOptions* options, const char* key) {
  const char* const text = Ort::GetApi().GetRunConfigEntry(options, key);
  return text != nullptr ? text : "";
}

template <class Options>
std::optional<int> get_integer_entry(const Options* options, const char* key, int low, int high) {
  const std::string text = get_config_entry(options, key);
  if (text.empty()) return std::nullopt;
  if (text == "all") return high;
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc{} && end == text.data() + text.size() && value >= low && value <= high, key,
          " is '", text, "', not a whole number from ", low, " to ", high);
  return value;
}

// Python has parsed any unit already; other hosts write bytes, or a whole number of MB or GB.
template <class Options>
std::optional<Index> get_size_entry(const Options* options, const char* key) {
  const std::string text = get_config_entry(options, key);
  if (text.empty()) return std::nullopt;
  Index value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const std::string_view unit(end);
  const Index factor = unit.empty() ? 1 : unit == "MB" ? 1'000'000 : unit == "GB" ? 1'000'000'000 : 0;
  require(error == std::errc{} && factor > 0 && value >= 0 && value <= kMaxBytes / factor, key, " is '", text,
          "', not a whole number of bytes, MB or GB, such as 8GB");
  return value * factor;
}

// Null if the entry is not set.
template <class T, class Options>
std::shared_ptr<T> get_handle_entry(const Options* options, const char* key) {
  const std::string text = get_config_entry(options, key);
  if (text.empty()) return nullptr;
  Index handle = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), handle);
  require(error == std::errc{} && end == text.data() + text.size(), key, " is '", text, "', not a handle");
  return HandleTable<T>::get(handle);
}

std::shared_ptr<SessionHandle> get_session_handle(const OrtSessionOptions* options) {
  const auto handle = get_handle_entry<SessionHandle>(options, "qmoe.session_handle");
  return handle ? handle : std::make_shared<SessionHandle>();
}

ExpertOptions read_expert_options(const OrtSessionOptions* options) {
  const std::string directory =
      get_config_entry(options, "session.model_external_initializers_file_folder_path");
  return {.limits = {get_size_entry(options, "qmoe.memory"), get_size_entry(options, "qmoe.expert_memory")},
          .preload = get_integer_entry(options, "qmoe.preload", 0, 1) == 1,
          .read_ahead = get_integer_entry(options, "qmoe.read_ahead", 0, 1) != 0,
          .weights_directory = std::u8string(directory.begin(), directory.end())};
}

// Not through ONNX Runtime's logger, which hosts silence because it warns about every plugin provider.
void warn_once(const std::string& problem) {
  static std::mutex mutex;
  static std::set<std::string> reported_problems;
  const std::scoped_lock lock(mutex);
  if (reported_problems.insert(problem).second)
    std::cerr << "qmoe ignores " << problem << ". Fix or delete it.\n";
}

class SessionThreadPool final : public ThreadPool {
 public:
  explicit SessionThreadPool(OrtKernelContext* context) : context_(context) {}

 private:
  // The API does not expose the pool's size, and threads beyond the processor count would only be
  // descheduled.
  void run(Index count, void* state, void (*work)(void*, size_t)) override {
    static const int processors = std::max(get_processor_count(), 2);
    context_.ParallelFor(work, std::min<Index>(count, processors), 0, state);
  }
  Ort::KernelContext context_;
};

class KernelAdapter : public OrtKernelImpl {
 public:
  KernelAdapter(std::unique_ptr<Kernel> kernel, const SessionConfig& config, std::string error_prefix)
      : OrtKernelImpl{}, kernel_(std::move(kernel)), config_(config), error_prefix_(std::move(error_prefix)) {
    ort_version_supported = ORT_API_VERSION;
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<KernelAdapter*>(self); };
    Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
      auto& adapter = *static_cast<KernelAdapter*>(self);
      return catch_into_ort_status(
          adapter.error_prefix_, [&] { adapter.run(context); }, adapter.config_.handle.get());
    };
    PrePackWeight = [](OrtKernelImpl* self, const OrtValue* value, int input, OrtAllocator*,
                       OrtSharedPrePackedWeightCache*, bool* packed) noexcept {
      auto& adapter = *static_cast<KernelAdapter*>(self);
      *packed = adapter.kernel_->is_packed_input(input);
      return catch_into_ort_status(adapter.error_prefix_, [&] {
        adapter.pack_once();
        if (!*packed) adapter.copy_if_small(input, Ort::ConstValue(value));
      });
    };
  }

 private:
  // Not in the constructor: ONNX Runtime creates every kernel before it frees any weight, so the whole
  // model would be in memory twice. With prepacking disabled, the first run packs.
  void pack_once() {
    if (is_packed_) return;
    const std::scoped_lock lock(packing_mutex_);
    if (is_packed_) return;
    TemporaryThreadPool pool(config_.threads);
    kernel_->pack(pool);
    is_packed_ = true;
  }

  // ONNX Runtime leaves a constant in a mapping of the weight file. Reading that would kill the process if
  // the file were truncated during a run.
  void copy_if_small(size_t input, Ort::ConstValue value) {
    if (value.GetTensorSizeInBytes() > kSmallConstantBytes) return;
    const auto* const first = static_cast<const std::byte*>(value.GetTensorRawData());
    constant_copies_.resize(std::max(constant_copies_.size(), input + 1));
    constant_copies_[input].assign(first, first + value.GetTensorSizeInBytes());
  }

  void run(OrtKernelContext* context) {
    pack_once();
    SessionThreadPool pool(context);
    const std::shared_ptr<const TuningTable> tuning = config_.tuning();
    kernel_->run({config_.kernels, pool, config_.threads, *tuning},
                 KernelCall(context, constant_copies_, config_.active_run));
  }

  std::unique_ptr<Kernel> kernel_;
  const SessionConfig& config_;
  std::string error_prefix_;
  std::vector<std::vector<std::byte>> constant_copies_;
  std::mutex packing_mutex_;
  std::atomic<bool> is_packed_ = false;
};

std::vector<Operator>& get_operator_registry() {
  static std::vector<Operator> all;
  return all;
}

}  // namespace

OperatorRegistration::OperatorRegistration(const Operator& op) noexcept {
  get_operator_registry().push_back(op);
}

std::span<const Operator> get_registered_operators() { return get_operator_registry(); }

SessionConfig::SessionConfig(const OrtSessionOptions* options)
    : kernels(find_kernels(get_config_entry(options, "qmoe.isa"))),
      threads(get_integer_entry(options, "qmoe.threads", 1, kMaxThreads).value_or(get_core_count())),
      accuracy_level(get_integer_entry(options, "qmoe.accuracy_level", 0, kInt8Accuracy).value_or(0)),
      max_expert_layers(get_integer_entry(options, "qmoe.experts_only", 0, INT32_MAX)),
      placement_log_path(get_config_entry(options, "qmoe.placement_log")),
      has_approximate_lm_head(get_integer_entry(options, "qmoe.coarse_head", 0, 1) == 1),
      experts(std::make_shared<SessionExperts>(read_expert_options(options))),
      handle(get_session_handle(options)) {
  handle->set_experts(experts);
  auto table = std::make_shared<TuningTable>();
  if (get_integer_entry(options, "qmoe.tuned", 0, 1).value_or(1) == 1) {
    for (const auto& parent : {get_library_path().parent_path(), get_user_cache_directory()}) {
      for (const std::string& problem : table->add_directory(parent / "tuning")) warn_once(problem);
    }
  }
  tuning_ = std::move(table);
}

std::shared_ptr<const TuningTable> SessionConfig::tuning() const {
  const std::scoped_lock lock(mutex_);
  return tuning_;
}

void SessionConfig::replace_tuning(std::string_view csv) {
  auto table = std::make_shared<TuningTable>();
  for (const std::string& problem : table->add(csv, "qmoe.tuning")) require(false, problem);
  const std::scoped_lock lock(mutex_);
  tuning_ = std::move(table);
}

RunConfig::RunConfig(const OrtRunOptions* options)
    : request(get_handle_entry<const RunRequest>(options, "qmoe.request_handle")),
      reserve_bytes(get_size_entry(options, "qmoe.reserve")) {
  if (request) return;
  const Index top_logits[] = {get_integer_entry(options, "qmoe.top_logits", 0, INT32_MAX).value_or(0)};
  request = std::make_shared<const RunRequest>(std::span<const SequenceInput>(), top_logits);
}

OrtKernelImpl* create_kernel_adapter(const Operator& op, const OrtKernelInfo* info,
                                     const SessionConfig& config) {
  return new KernelAdapter(op.create(NodeInfo(info), config), config, std::string("qmoe ") + op.name);
}

}  // namespace qmoe
