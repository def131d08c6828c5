cmake_minimum_required(VERSION 3.18...3.31)
project(constrain LANGUAGES CXX)

option(CONSTRAIN_WERROR "Treat warnings as errors" OFF)
set(CONSTRAIN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS constrain/native/*.cpp)
nanobind_add_module(_engine NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})

if(NOT MSVC)
  target_compile_options(_engine PRIVATE -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${CONSTRAIN_WERROR}>:-Werror>)
endif()

if(CONSTRAIN_SANITIZE)
  target_compile_options(_engine PRIVATE -fsanitize=${CONSTRAIN_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  target_compile_definitions(_engine PRIVATE _GLIBCXX_ASSERTIONS)
  target_link_options(_engine PRIVATE -fsanitize=${CONSTRAIN_SANITIZE})
endif()

install(TARGETS _engine LIBRARY DESTINATION constrain/native)
