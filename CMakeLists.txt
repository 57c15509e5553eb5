# The libraries that the harness preloads into llama.cpp's programs. pip builds them through scikit-build-core.
# A library that cannot be built never fails the install: NAME.missing says why, and the harness reports that.
cmake_minimum_required(VERSION 3.25)
project(llama_harness LANGUAGES NONE)

include(CheckLanguage)
check_language(C)
if(CMAKE_C_COMPILER)
    enable_language(C)
endif()

function(install_reason name reason)
    message(WARNING "The ${name} library is left out: ${reason}")
    file(WRITE "${CMAKE_BINARY_DIR}/${name}.missing" "${reason}\n")
    install(FILES "${CMAKE_BINARY_DIR}/${name}.missing" DESTINATION harness/native)
endfunction()

# preloaded_library(NAME) installs harness/native/llama-harness-NAME.so. It is built here, while configuring, because
# an error in the build proper would end the install.
function(preloaded_library name)
    if(NOT CMAKE_C_COMPILER)
        install_reason(${name} "no working C compiler was found")
        return()
    endif()
    set(folder "${CMAKE_BINARY_DIR}/${name}")
    string(REPLACE ";" "\\;" architectures "${CMAKE_OSX_ARCHITECTURES}")
    try_compile(built PROJECT preloaded SOURCE_DIR "${CMAKE_SOURCE_DIR}/native" BINARY_DIR "${folder}" TARGET ${name}
        OUTPUT_VARIABLE output NO_CACHE
        CMAKE_FLAGS "-DCMAKE_OSX_ARCHITECTURES=${architectures}"
        "-DCMAKE_OSX_DEPLOYMENT_TARGET=${CMAKE_OSX_DEPLOYMENT_TARGET}")
    if(NOT built)
        message(STATUS "${output}")
        install_reason(${name} "${CMAKE_C_COMPILER} could not build it")
        return()
    endif()
    install(PROGRAMS "${folder}/llama-harness-${name}.so" DESTINATION harness/native)
endfunction()

preloaded_library(trace)
preloaded_library(probe)

# `llama-harness bundle` packs these, so that another platform can build the libraries for itself.
install(FILES pyproject.toml CMakeLists.txt README.md constraints.txt DESTINATION harness/project)
install(DIRECTORY native DESTINATION harness/project)

# `llama-harness matrix --emit` makes a user's workflows from these.
install(FILES .github/workflows/cells.yml DESTINATION harness/project/.github/workflows)
install(FILES .gitlab-ci.yml DESTINATION harness/project)

# Hints name these pages.
install(DIRECTORY docs DESTINATION harness/project FILES_MATCHING PATTERN "*.md")
