// Marks a function that programs may call. exports.map must list it too.
#pragma once

#if defined(_WIN32)
#define QMOE_EXPORT extern "C" __declspec(dllexport)
#else
#define QMOE_EXPORT extern "C" __attribute__((visibility("default")))
#endif
