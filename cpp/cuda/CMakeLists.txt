# The optional library for ONNX Runtime's CUDA provider. It shares that provider's runtime, which is CUDA 13's.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")  # on Windows nvcc needs MSVC, which cannot build the rest
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^13\\.")
  message(STATUS "nvcc is not version 13, so qmoe's CUDA library is left out")
  return()
endif()

# The parent's warnings and floating-point options are for g++, and nvcc does not know them.
set_property(DIRECTORY PROPERTY COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
add_library(qmoe_cuda SHARED library.cc launch.cu ../ops/moe/grouped_router.cc)
target_include_directories(qmoe_cuda PRIVATE ..)
target_include_directories(qmoe_cuda SYSTEM PRIVATE ${ORT_INCLUDE_DIR})
set_target_properties(qmoe_cuda PROPERTIES
  CUDA_STANDARD 17
  CUDA_RUNTIME_LIBRARY Shared
  CUDA_VISIBILITY_PRESET hidden
  CUDA_ARCHITECTURES "80;90-real;100-real;120-real")  # any other card compiles the PTX of 8.0
# ONNX Runtime unloads a library with its last session, but the operators' domain is kept for the next.
target_link_options(qmoe_cuda PRIVATE LINKER:-z,nodelete)
install(TARGETS qmoe_cuda LIBRARY DESTINATION qmoe/custom_ops)
