# Installs the build, moves the result, and builds and runs a copy of the examples against it.
set(work ${BUILD}/installed_package)
file(REMOVE_RECURSE ${work})
file(COPY ${SOURCE}/examples DESTINATION ${work})

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY ${work} OUTPUT_VARIABLE output
    ECHO_OUTPUT_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(expect pattern)
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "The output does not match ${pattern}")
  endif()
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --component native --prefix ${work}/first)
file(RENAME ${work}/first ${work}/prefix)
run(${CMAKE_COMMAND} -S examples -B build -DCMAKE_PREFIX_PATH=${work}/prefix
  "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wextra -Wpedantic -Werror")
run(${CMAKE_COMMAND} --build build)
run(${WRITE_MODEL})

set(nonzero " new tokens, the last output value is -?[0-9]+\\.[0-9e-]+\n")
string(REPLACE "," "." nonzero "${nonzero}")  # a semicolon would split the list
foreach(program prefill_then_decode prefill_then_decode_c)
  run(${work}/build/${program} . 0)
  expect("^100${nonzero}1${nonzero}1${nonzero}1${nonzero}$")
endforeach()
if(HAS_COMMAND)
  run(${work}/prefix/bin/attnkit info .)
  expect(gdn)
endif()
file(REMOVE_RECURSE ${work})
