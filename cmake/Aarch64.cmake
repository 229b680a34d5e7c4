# A toolchain for 64-bit Arm with Debian's or Ubuntu's cross compiler. Tests run under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)

# Only Highway's headers are used, so the host's package serves.
set(hwy_DIR /usr/lib/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux-gnu/cmake/hwy CACHE PATH "Highway")
# The host's GoogleTest does not, but its sources come with it.
set(ATTNKIT_GTEST_SOURCE /usr/src/googletest)
