cmake_minimum_required(VERSION 3.25)
set(CMAKE_BUILD_TYPE Release)
project(preloaded C)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)

add_library(trace SHARED trace_output.c trace_models.c trace_graphs.c $<$<PLATFORM_ID:Darwin>:trace_children.c>)
add_library(probe SHARED probe.c)

include(CheckSymbolExists)
check_symbol_exists(__GLIBC__ stdint.h is_glibc)
foreach(name trace probe)
    set_target_properties(${name} PROPERTIES PREFIX "llama-harness-" SUFFIX ".so")
    target_sources(${name} PRIVATE ggml_layout.c)
    target_compile_options(${name} PRIVATE -Wall -Wextra -fexceptions -pthread)
    target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} -pthread)
    # An older glibc has dlsym in libdl, which a small image with a newer one lacks. An auxiliary library may be absent.
    if(is_glibc)
        target_link_options(${name} PRIVATE -Wl,--auxiliary=libdl.so.2)
    endif()
    # ggml is found when the program runs.
    target_link_options(${name} PRIVATE "$<$<PLATFORM_ID:Darwin>:SHELL:-undefined dynamic_lookup>")
endforeach()
