cmake_minimum_required(VERSION 3.24)
project(halfbyte LANGUAGES CXX)

option(HALFBYTE_KERNEL_TEST "Build the native kernel test instead of the Python module" OFF)
set(HALFBYTE_ONLY "" CACHE STRING "For that test: the one instruction set to build, if not all")
option(HALFBYTE_EMULATE "For that test: emulate that x86 instruction set with AVX2" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Contraction is off because it could round one expression differently in two tile sizes.
set(options -Wall -Wextra -ffp-contract=off -fno-math-errno)

add_library(core STATIC
  csrc/cache.cpp csrc/delta_net.cpp csrc/device.cpp csrc/experts.cpp csrc/grouped_product.cpp
  csrc/linear.cpp csrc/low_rank.cpp csrc/matrix.cpp csrc/memory.cpp csrc/sampler.cpp
  csrc/thread_pool.cpp)
target_compile_options(core PUBLIC ${options})
target_link_libraries(core PUBLIC Threads::Threads)
if(HALFBYTE_ONLY)
  target_compile_definitions(core PRIVATE HALFBYTE_ONLY=${HALFBYTE_ONLY})
endif()

# The one kernel source, compiled for an instruction set that is chosen at run time.
function(add_kernels name)
  if(HALFBYTE_ONLY AND NOT HALFBYTE_ONLY STREQUAL name)
    return()
  endif()
  add_library(kernels_${name} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    HALFBYTE_ISA=${name} HALFBYTE_SIMD_HEADER="../simd/${name}.h")
  target_compile_options(kernels_${name} PRIVATE ${options} ${ARGN})
  string(TOUPPER ${name} capitals)
  target_compile_definitions(core PRIVATE HALFBYTE_HAS_${capitals})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernels(portable)
set(avx2 -mavx2 -mfma -mf16c -mprfchw)  # processors without prefetchw ignore it
set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
if(HALFBYTE_EMULATE)
  target_compile_definitions(core PRIVATE HALFBYTE_EMULATE)
  set(emulation -include${CMAKE_SOURCE_DIR}/csrc/tests/emulated_${HALFBYTE_ONLY}.h)
  add_kernels(${HALFBYTE_ONLY} ${avx2} ${emulation} -Wno-psabi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  # Some compilers take these flags although their assembler does not, as RHEL 9's does.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS "-mavxvnni -mamx-tile -mamx-int8")
  check_cxx_source_compiles([[
    #include <immintrin.h>
    volatile __m256i x;
    int main() { x = _mm256_dpbusd_avx_epi32(x, x, x); _tile_release(); }
  ]] HALFBYTE_BUILDS_AMX_AND_AVX_VNNI)
  if(HALFBYTE_BUILDS_AMX_AND_AVX_VNNI)
    add_kernels(avx_vnni ${avx2} -mavxvnni)
    add_kernels(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

if(HALFBYTE_KERNEL_TEST)
  add_executable(kernel_test csrc/tests/kernel_test.cpp)
  target_link_libraries(kernel_test PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # With its back end in a package of its own, one module serves every version of Python.
  nanobind_add_module(_native BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS NOSTRIP
    csrc/python/adapters.cpp csrc/python/module.cpp csrc/python/operations.cpp
    csrc/python/sampling.cpp csrc/python/weights.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION halfbyte)
endif()
