// What the kernel sources use of the system's headers, which NVRTC does not have. The embedded
// sources include this file in place of each of them.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
typedef unsigned long uintptr_t;

#define INT32_MAX 0x7FFFFFFF
#define UINT64_MAX 0xFFFFFFFFFFFFFFFFul
#define INFINITY __int_as_float(0x7F800000)

struct alignas(128) CUtensorMap {
  uint64_t opaque[16];
};
