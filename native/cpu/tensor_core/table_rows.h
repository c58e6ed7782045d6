// The rows of the CPU kernel table for the tensor-core recipes of the matrix product.
#pragma once

#define BQ_TENSOR_CORE_KERNELS
