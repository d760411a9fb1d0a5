cmake_minimum_required(VERSION 3.21)
project(qmoe LANGUAGES CXX)

set(ORT_INCLUDE_DIR "" CACHE PATH "A directory with onnxruntime_c_api.h, version 1.24; fetched if empty")
option(QMOE_PROVIDER "Build the library that ONNX Runtime loads" ON)
option(QMOE_CUDA "Build the kernels for NVIDIA GPUs too, if nvcc is present" ON)
option(QMOE_CHECKS "Build the native tests and benchmark probes" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT SKBUILD_PROJECT_VERSION)
  set(SKBUILD_PROJECT_VERSION 0.0.0)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A multiply-add fused in one tile and not in another would change a token's bits with its batch.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-trapping-math)
# GCC 12 warns wrongly about its own intrinsics and strings.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized;-Wno-restrict>")
# On Windows GCC does not align the stack for wide vectors, yet spills them with aligned moves.
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wa,-muse-unaligned-vector-move)
endif()
find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ops/*.cc system/*.cc)
add_library(qmoe_core STATIC kernels/dispatch.cc ${core_sources})
target_include_directories(qmoe_core PUBLIC .)
target_link_libraries(qmoe_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Parsing these headers takes longer than compiling most source files.
set(standard_headers <algorithm> <chrono> <cmath> <condition_variable> <deque> <filesystem> <fstream> <functional>
                     <list> <map> <memory> <mutex> <numeric> <optional> <set> <span> <sstream> <thread> <vector>)
target_precompile_headers(qmoe_core PRIVATE ${standard_headers})
# Each directory of ops/, and system/, is one translation unit, which instantiates the standard templates once.
# So file-local names must be unique within a directory.
set_target_properties(qmoe_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                      UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
foreach(source ${core_sources})
  string(REGEX MATCH "^ops/[a-z_]+/|^[a-z_]+" group ${source})
  string(MAKE_C_IDENTIFIER ${group} group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

# Only these files may use more than the baseline; kernels/dispatch.cc chooses at run time.
function(add_instruction_set name)
  target_sources(qmoe_core PRIVATE kernels/isa/${name}.cc)
  # With partial redundancy elimination, GCC copies a tile's totals between registers at every step.
  set(options ${ARGN} $<$<CXX_COMPILER_ID:GNU>:-fno-tree-pre>)
  set_source_files_properties(kernels/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${options}" SKIP_PRECOMPILE_HEADERS ON)
endfunction()
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_instruction_set(avx512_vnni -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()

if(QMOE_PROVIDER)
  if(NOT ORT_INCLUDE_DIR)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/build_backend/ort_headers.py
                    COMMAND_ERROR_IS_FATAL ANY)
    set(ORT_INCLUDE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/ort/include)
  endif()
  file(GLOB_RECURSE provider_sources CONFIGURE_DEPENDS ort/*.cc c_api/*.cc)
  add_library(qmoe SHARED ${provider_sources})
  target_include_directories(qmoe SYSTEM PRIVATE ${ORT_INCLUDE_DIR})
  target_compile_definitions(qmoe PRIVATE QMOE_VERSION="${SKBUILD_PROJECT_VERSION}")
  target_compile_definitions(qmoe PRIVATE ORT_API_MANUAL_INIT=)
  target_precompile_headers(qmoe PRIVATE ${standard_headers} <onnxruntime_cxx_api.h>)
  target_link_libraries(qmoe PRIVATE qmoe_core)
  if(WIN32)
    set_target_properties(qmoe PROPERTIES PREFIX "")
    target_link_options(qmoe PRIVATE -static)
  elseif(NOT APPLE)
    # Pool threads keep scratch whose destructors are in this library, so it must stay loaded.
    target_link_options(qmoe PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/ort/exports.map LINKER:-z,nodelete)
  endif()
  install(TARGETS qmoe LIBRARY DESTINATION qmoe/custom_ops RUNTIME DESTINATION qmoe/custom_ops)
  install(DIRECTORY tuning DESTINATION qmoe/custom_ops)
  if(QMOE_CUDA AND SKBUILD)  # only an install needs it
    add_subdirectory(cuda)
  endif()
endif()

if(QMOE_CHECKS)
  add_subdirectory(../tests/cpp tests)
  add_subdirectory(../benchmarks/cpp benchmarks)
endif()
