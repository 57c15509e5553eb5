# CMake chooses the compiler as it will for llama.cpp, also through a toolchain file.
cmake_minimum_required(VERSION 3.24)
project(amx CXX)
add_library(tiles OBJECT tiles.cpp)
target_compile_options(tiles PRIVATE -O2 -g0 -fno-lto -w)
