// The library's entry points: a plugin execution provider, and a custom-op library that appends it.
#include <algorithm>

#include "c_api/export.h"
#include "ort/provider.h"

namespace qmoe {
namespace {

OrtStatus* initialize_api(const OrtApiBase* base) {
  const OrtApi* const api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) return base->GetApi(1)->CreateStatus(ORT_FAIL, "qmoe needs a newer ONNX Runtime");
  Ort::InitApi(api);
  return nullptr;
}

OrtStatus* get_supported_devices(OrtEpFactory* factory, const OrtHardwareDevice* const* devices, size_t count,
                                 OrtEpDevice** ep_devices, size_t capacity, size_t* device_count) noexcept {
  *device_count = 0;
  for (size_t i = 0; i < count && capacity > 0; ++i) {
    if (Ort::GetApi().HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
    *device_count = 1;
    return catch_into_ort_status("qmoe", [&] {
      Ort::KeyValuePairs metadata;
      metadata.Add("isa", find_kernels("").name);
      metadata.Add("cores", std::to_string(get_core_count()).c_str());
      const std::u8string tuning = (get_user_cache_directory() / "tuning").u8string();
      metadata.Add("tuning_folder", std::string(tuning.begin(), tuning.end()).c_str());
      Ort::ThrowOnError(Ort::GetEpApi().CreateEpDevice(factory, devices[i], metadata, nullptr, ep_devices));
    });
  }
  return nullptr;
}

OrtEpFactory make_factory() {
  OrtEpFactory factory{};
  factory.ort_version_supported = ORT_API_VERSION;
  factory.GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
  factory.GetVendor = [](const OrtEpFactory*) noexcept { return "qmoe"; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return uint32_t{0}; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return QMOE_VERSION; };
  factory.GetSupportedDevices = get_supported_devices;
  factory.CreateEp = [](OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*,
                        size_t, const OrtSessionOptions* options, const OrtLogger*,
                        OrtEp** provider) noexcept {
    return catch_into_ort_status("qmoe", [&] { *provider = std::make_unique<Provider>(options).release(); });
  };
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept {
    delete static_cast<Provider*>(provider);
  };
  // Tensors live in ONNX Runtime's own CPU memory: no allocator, copies or streams of ours.
  factory.CreateAllocator = [](OrtEpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                               OrtAllocator** allocator) noexcept -> OrtStatus* {
    *allocator = nullptr;
    return nullptr;
  };
  factory.ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
    *transfer = nullptr;
    return nullptr;
  };
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  return factory;
}

std::vector<Ort::ConstEpDevice> get_qmoe_devices(const Ort::Env& env) {
  std::vector<Ort::ConstEpDevice> devices = env.GetEpDevices();
  std::erase_if(devices, [](auto device) { return std::string_view(device.EpName()) != kProviderName; });
  return devices;
}

void register_library(Ort::Env& env) {
  if (get_qmoe_devices(env).empty())
    env.RegisterExecutionProviderLibrary(kProviderName, get_library_path().native());
}

// Every Ort::Env refers to the process's one environment, which lives, with what is registered in it, for as
// long as any of them does.
void append_provider(OrtSessionOptions* options) {
  // Options may serve many sessions, and ONNX Runtime refuses a provider that is appended twice.
  constexpr const char* kAppended = "qmoe.provider_appended";
  Ort::UnownedSessionOptions view(options);
  if (view.HasConfigEntry(kAppended)) return;
  static std::mutex registration_mutex;
  const std::scoped_lock lock(registration_mutex);
  {
    Ort::Env env;
    register_library(env);
  }
  Ort::Env env;
  const bool host_has_environment = !get_qmoe_devices(env).empty();
  register_library(env);
  view.AppendExecutionProvider_V2(env, {get_qmoe_devices(env).at(0)}, Ort::KeyValuePairs());
  view.AddConfigEntry(kAppended, "1");
  if (!host_has_environment) env.release();  // keep it alive for the host's own Ort::Env
}

}  // namespace
}  // namespace qmoe

QMOE_EXPORT OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base,
                                         const OrtLogger* /*logger*/, OrtEpFactory** factories,
                                         size_t capacity, size_t* count) {
  if (OrtStatus* const failure = qmoe::initialize_api(base)) return failure;
  static OrtEpFactory factory = qmoe::make_factory();
  *count = std::min<size_t>(capacity, 1);
  std::fill_n(factories, *count, &factory);
  return nullptr;
}

QMOE_EXPORT OrtStatus* ReleaseEpFactory(OrtEpFactory* /*factory*/) { return nullptr; }

QMOE_EXPORT OrtStatus* ORT_API_CALL RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  if (OrtStatus* const failure = qmoe::initialize_api(base)) return failure;
  return qmoe::catch_into_ort_status("qmoe", [&] { qmoe::append_provider(options); });
}
