# The probe needs none of the kernels, which take minutes to compile.
set(core ../../cpp)
add_library(limits SHARED limits.cc ${core}/ops/context.cc ${core}/system/system.cc ${core}/system/cores.cc
                          ${core}/system/cgroup.cc)
target_include_directories(limits PRIVATE ${core})
target_link_libraries(limits PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(limits PRIVATE $<$<NOT:$<BOOL:${CMAKE_CROSSCOMPILING}>>:-march=native>)

add_executable(balance balance.cc)
target_link_libraries(balance PRIVATE qmoe_core)
