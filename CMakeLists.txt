# Every target and flag. setup.py drives it, and it works alone:
#   cmake -S . -B build/dev -G Ninja -DPython_EXECUTABLE=$(which python) && cmake --build build/dev
cmake_minimum_required(VERSION 3.25)
project(capsule_ops LANGUAGES CXX)

option(CAPSULE_CPU "Build the CPU module" ON)
option(CAPSULE_CUDA "Build the CUDA module, for CMAKE_CUDA_ARCHITECTURES" OFF)
option(CAPSULE_EMULATED "Build the CUDA source for the CPU, for tests" OFF)
option(CAPSULE_SANITIZE "Build with AddressSanitizer and UBSan; see .ci/sanitize" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include_directories(csrc)
# Backward recomputes the scores and needs the same bits, so only explicit multiply-adds may fuse.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O2;-ffp-contract=off;-fno-math-errno;-Wall>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false>")

if(CAPSULE_SANITIZE)
  # -O0 compiles many times sooner here.
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)

function(add_module module)
  pybind11_add_module(${module} MODULE NO_EXTRAS ${ARGN})
  target_compile_definitions(${module} PRIVATE CAPSULE_MODULE=${module})
endfunction()

# Compiles SOURCE into `module` with the given definitions and options.
function(add_variant module name source definitions options)
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE ${definitions})
  target_compile_options(${name} PRIVATE ${options})
  target_link_libraries(${module} PRIVATE ${name})
endfunction()

function(add_rules module target scalar source definitions options)
  foreach(rule Dynamic Em)
    add_variant(${module} ${module}_${target}_${scalar}_${rule} ${source}
      "CAPSULE_TARGET=${target};CAPSULE_SCALAR=${scalar};CAPSULE_RULE=${rule};${definitions}"
      "${options}")
  endforeach()
endfunction()

if(CAPSULE_CPU)
  add_module(_capsule_ops_cpu csrc/cpu/module.cpp)
  # On macOS a second OpenMP runtime beside torch's aborts the process.
  if(NOT APPLE)
    find_package(OpenMP REQUIRED)
    target_link_libraries(_capsule_ops_cpu PRIVATE OpenMP::OpenMP_CXX)
  endif()

  # `tuned` adds each rule's fixed shape.
  function(add_instruction_set target scalar bytes tuned)
    set(definitions CAPSULE_VECTOR_BYTES=${bytes} CAPSULE_TUNED=${tuned})
    set(options ${OpenMP_CXX_FLAGS} -Wno-psabi ${ARGN})
    # GCC would otherwise put off a product's multiply-adds, and spill all of their operands.
    list(APPEND options $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
    add_rules(_capsule_ops_cpu ${target} ${scalar} csrc/cpu/routing.cpp
              "${definitions}" "${options}")
    add_variant(_capsule_ops_cpu standalone_${target}_${scalar} csrc/cpu/standalone.cpp
                "CAPSULE_TARGET=${target};CAPSULE_SCALAR=${scalar};${definitions}" "${options}")
  endfunction()

  add_instruction_set(baseline double 16 false)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_compile_definitions(_capsule_ops_cpu PRIVATE CAPSULE_X86)
    if(CAPSULE_SANITIZE)
      add_instruction_set(baseline float 64 true)  # AVX-512's 16 lanes, on any processor
    else()
      add_instruction_set(baseline float 16 false)
    endif()
    add_instruction_set(avx2 float 32 true -mavx2 -mfma)
    add_instruction_set(avx512 float 64 true -mavx512f -mavx512dq -mavx512vl -mfma)
  else()
    add_instruction_set(baseline float 16 true)
  endif()
endif()

function(add_cuda_module module options)
  add_module(${module} csrc/cuda/module.cpp)
  add_variant(${module} ${module}_probe csrc/cuda/probe.cu CAPSULE_TARGET=cuda "${options}")
  foreach(scalar float double)
    add_rules(${module} cuda ${scalar} csrc/cuda/routing.cu "" "${options}")
  endforeach()
endfunction()

if(CAPSULE_CUDA)
  enable_language(CUDA)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  add_cuda_module(_capsule_ops_cuda "")
elseif(CAPSULE_EMULATED)
  set_source_files_properties(csrc/cuda/probe.cu csrc/cuda/routing.cu PROPERTIES LANGUAGE CXX)
  # _FORTIFY_SOURCE forbids the jumps between fibers' stacks.
  set(options -U_FORTIFY_SOURCE -I${CMAKE_CURRENT_SOURCE_DIR}/tests/emulator)
  # Those jumps also confuse AddressSanitizer's checks of the stack.
  add_cuda_module(_capsule_ops_emulated
                  "${options};$<IF:$<BOOL:${CAPSULE_SANITIZE}>,--param=asan-stack=0,-O1>")
endif()
