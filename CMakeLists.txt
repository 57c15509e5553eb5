# The libraries that the harness preloads into llama.cpp's programs. pip builds them through scikit-build-core.
# A library that cannot be built never fails the install: NAME.missing says why, and the harness reports that.
cmake_minimum_required(VERSION 3.25)
project(llama_harness LANGUAGES NONE)

include(CheckLanguage)
check_language(C)
if(CMAKE_C_COMPILER)
    enable_language(C)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)

function(install_reason name reason)
    message(WARNING "The ${name} library is left out: ${reason}")
    file(WRITE "${CMAKE_BINARY_DIR}/${name}.missing" "${reason}\n")
    install(FILES "${CMAKE_BINARY_DIR}/${name}.missing" DESTINATION harness/native)
endfunction()

# preloaded_library(NAME SOURCE...) installs harness/native/llama-harness-NAME.so, made of files in native/.
function(preloaded_library name)
    if(NOT CMAKE_C_COMPILER)
        install_reason(${name} "no working C compiler was found")
        return()
    endif()
    set(sources ${ARGN} ggml_layout.c)
    list(TRANSFORM sources PREPEND "${CMAKE_SOURCE_DIR}/native/")
    try_compile(compiles SOURCES ${sources} OUTPUT_VARIABLE output NO_CACHE)
    if(NOT compiles)
        message(STATUS "${output}")
        install_reason(${name} "${CMAKE_C_COMPILER} could not compile it")
        return()
    endif()
    add_library(${name} SHARED ${sources})
    set_target_properties(${name} PROPERTIES PREFIX "llama-harness-" SUFFIX ".so")
    target_compile_options(${name} PRIVATE -Wall -Wextra -fexceptions -pthread)
    target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} -pthread)
    # ggml is found when the program runs.
    target_link_options(${name} PRIVATE "$<$<PLATFORM_ID:Darwin>:SHELL:-undefined dynamic_lookup>")
    install(TARGETS ${name} LIBRARY DESTINATION harness/native)
endfunction()

preloaded_library(trace trace_output.c trace_models.c trace_graphs.c)
preloaded_library(probe probe.c)

# `llama-harness bundle` packs these, so that another platform can build the libraries for itself.
install(FILES pyproject.toml CMakeLists.txt README.md constraints.txt DESTINATION harness/project)
install(DIRECTORY native DESTINATION harness/project)

# Hints name these pages.
install(DIRECTORY docs DESTINATION harness/project FILES_MATCHING PATTERN "*.md")
