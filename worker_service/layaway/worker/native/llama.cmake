# Layaway's additions to llama.cpp's build. Its CMake project includes this file, by
# -DCMAKE_PROJECT_llama.cpp_INCLUDE, and none of its sources is patched.

set(LAYAWAY_NATIVE "${CMAKE_CURRENT_LIST_DIR}")

# Only libllama and libmtmd are bound, and leaving out the rest shortens the build.
set(LLAMA_BUILD_COMMON OFF CACHE BOOL "" FORCE)
set(LLAMA_BUILD_COMMON OFF)

# A portable build has a CPU backend for each family of processors. libllama.py loads the best.
if(LAYAWAY_PORTABLE)
  set(GGML_NATIVE OFF CACHE BOOL "" FORCE)
  set(GGML_BACKEND_DL ON CACHE BOOL "" FORCE)
  set(GGML_CPU_ALL_VARIANTS ON CACHE BOOL "" FORCE)
  set(GGML_BACKEND_DIR llama_cpp/lib CACHE STRING "" FORCE)
endif()

# A machine with no compiler may also lack GCC's OpenMP library, so a portable build brings it.
function(layaway_make_portable cpu_backends)
  set_target_properties(${cpu_backends}
    PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH TRUE)
  # A wheel has no links, so each versioned name would be another copy.
  set_property(TARGET ${cpu_backends} PROPERTY VERSION)
  set_property(TARGET ${cpu_backends} PROPERTY SOVERSION)
  if(OpenMP_gomp_LIBRARY)
    file(REAL_PATH "${OpenMP_gomp_LIBRARY}" gomp)
    install(FILES "${gomp}" DESTINATION "${GGML_BACKEND_DIR}" RENAME libgomp.so.1)
  endif()
endfunction()

# Renaming two functions where ggml calls them sends those calls to ggml_ops.cpp.
function(layaway_kernels target)
  set(sources ggml_ops.cpp attention/attention.cpp matmul/matmul.cpp)
  list(TRANSFORM sources PREPEND "${LAYAWAY_NATIVE}/")
  target_sources(${target} PRIVATE ${sources})
  set(renames
    ggml_compute_forward_flash_attn_ext=layaway_flash_attn_ext
    llamafile_sgemm=layaway_sgemm)
  set_source_files_properties("${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu/ggml-cpu.c"
    TARGET_DIRECTORY ${target} PROPERTIES COMPILE_DEFINITIONS "${renames}")
  # Variants for different processors can be loaded together, and mustn't share inline functions.
  # The warning is one that GCC 12 gives for its own AVX-512 header.
  set(options -fvisibility=hidden -ffp-contract=fast
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target}
    PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

# A step of a few tokens reads four short rows of weights at a time, a pattern that an x86
# processor's own prefetcher misses, so the step mostly waits for memory. These options have GCC
# prefetch some kilobytes ahead, which changes no result. docs/performance.md has the gain.
function(layaway_prefetch target source latency)
  set(options
    -fprefetch-loop-arrays
    --param=prefetch-latency=${latency}
    --param=simultaneous-prefetches=10000
    --param=min-insn-to-prefetch-ratio=1
    --param=prefetch-min-insn-to-mem-ratio=0)
  set_source_files_properties("${CMAKE_CURRENT_SOURCE_DIR}/ggml/src/ggml-cpu/${source}"
    TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

function(layaway_extend_targets)
  target_sources(llama PRIVATE "${LAYAWAY_NATIVE}/memory_breakdown.cpp")

  # The CPU backend is ggml-cpu or, with GGML_CPU_ALL_VARIANTS, ggml-cpu-haswell and the like.
  # Each variant has a helper, NAME-feats, that tests the processor and must run on any.
  get_directory_property(cpu_backends DIRECTORY ggml/src BUILDSYSTEM_TARGETS)
  list(FILTER cpu_backends INCLUDE REGEX "^ggml-cpu")
  list(FILTER cpu_backends EXCLUDE REGEX "-feats$")
  foreach(target IN LISTS cpu_backends)
    if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND NOT MSVC)
      layaway_kernels(${target})
    endif()
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
      layaway_prefetch(${target} llamafile/sgemm.cpp 20000)
      layaway_prefetch(${target} arch/x86/quants.c 2500)
    endif()
  endforeach()
  if(LAYAWAY_PORTABLE)
    layaway_make_portable("${cpu_backends}")
  endif()
endfunction()

# llama.cpp's targets exist only at the end of its own CMakeLists.txt.
cmake_language(DEFER CALL layaway_extend_targets)

# The binding's wheel keeps a copy of these sources, by which build.py knows what it was built from.
if(SKBUILD_PLATLIB_DIR)
  install(DIRECTORY "${LAYAWAY_NATIVE}/" DESTINATION "${SKBUILD_PLATLIB_DIR}/llama_cpp/layaway"
    FILES_MATCHING PATTERN *.cmake PATTERN *.cpp PATTERN *.h PATTERN __pycache__ EXCLUDE)
endif()
