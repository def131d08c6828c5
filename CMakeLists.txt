cmake_minimum_required(VERSION 3.18...3.31)
project(constrain LANGUAGES CXX)

option(CONSTRAIN_WERROR "Treat warnings as errors" OFF)
set(CONSTRAIN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

function(add_module name folder destination)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  nanobind_add_module(${name} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
  if(NOT MSVC)
    target_compile_options(${name} PRIVATE -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${CONSTRAIN_WERROR}>:-Werror>)
  endif()
  if(CONSTRAIN_SANITIZE)
    target_compile_options(${name} PRIVATE -fsanitize=${CONSTRAIN_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
    target_compile_definitions(${name} PRIVATE _GLIBCXX_ASSERTIONS)
    target_link_options(${name} PRIVATE -fsanitize=${CONSTRAIN_SANITIZE})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION ${destination})
endfunction()

add_module(_engine constrain/native constrain/native)
# As one file it builds in a third of the time, and its small functions are inlined across the sources.
set_target_properties(_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(constrain/native/bindings.cpp constrain/native/interpreter.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_module(_kernels constrain/runtime/kernels/native constrain/runtime/kernels)
target_include_directories(_kernels PRIVATE constrain/runtime/kernels/native)

# Exact mode's bits are those of its source, so the compiler may neither fuse nor reorder arithmetic.
if(MSVC)
  target_compile_options(_kernels PRIVATE /fp:precise)
else()
  target_compile_options(_kernels PRIVATE -fno-fast-math -ffp-contract=off)
endif()
