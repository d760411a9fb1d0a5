add_executable(kernel_checks kernel_checks.cc)
target_link_libraries(kernel_checks PRIVATE qmoe_core)

# The VNNI kernels again with software intrinsics, so that any x86 machine with AVX2 tests them.
if(QMOE_EMULATE AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h REQUIRED)
  add_library(emulated OBJECT emulated_avx_vnni.cc emulated_avx512_vnni.cc)
  target_include_directories(emulated PRIVATE ../../cpp)
  target_compile_options(emulated PRIVATE -O1 -fno-sanitize=all -mavx2 -mfma -mf16c -Wno-psabi)
  target_compile_definitions(emulated PRIVATE QMOE_NO_UNROLL)
  target_link_libraries(kernel_checks PRIVATE emulated)
  target_compile_definitions(kernel_checks PRIVATE QMOE_EMULATE)
endif()
