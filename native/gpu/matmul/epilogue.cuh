// From finished sums to results: the tensor factors, the bias and the last rounding.
#pragma once

#include "gpu/matmul/ptx.cuh"
#include "gpu/matmul/scheduler.cuh"

namespace bq {

// Adds one lane's four sums of another segment.
BQ_DEVICE void add_quad(float4 partial, float *totals) {
  totals[0] += partial.x;
  totals[1] += partial.y;
  totals[2] += partial.z;
  totals[3] += partial.w;
}

BQ_DEVICE uint32_t load_bits(const char *row, int32_t dtype, int64_t index) {
  if (dtype == BQ_FLOAT32) return reinterpret_cast<const uint32_t *>(row)[index];
  return reinterpret_cast<const uint16_t *>(row)[index];
}

BQ_DEVICE float float_of_bits(uint32_t bits, int32_t dtype) {
  if (dtype == BQ_FLOAT16) return ptx::cvt_f32_f16(bits);
  return __uint_as_float(dtype == BQ_BFLOAT16 ? bits << 16 : bits);
}

BQ_DEVICE void store_float(char *row, int32_t dtype, int64_t index, float value) {
  if (dtype == BQ_FLOAT32) {
    reinterpret_cast<float *>(row)[index] = value;
  } else {
    reinterpret_cast<uint16_t *>(row)[index] =
        dtype == BQ_BFLOAT16 ? ptx::cvt_bf16x2(value, 0) : ptx::cvt_f16x2(value, 0);
  }
}

// It is not inlined, since an unrolled epilogue would repeat its branches up to 44 times.
static __device__ __noinline__ void store_singly(char *target, int32_t dtype, bool has_second,
                                                 float first, float second) {
  store_float(target, dtype, 0, first);
  if (has_second) store_float(target, dtype, 1, second);
}

// A lane's two columns of the result. It is made before the main loop, which hides its loads as
// long as nothing uses them, so the bias is converted only afterwards.
class Epilogue {
 public:
  Epilogue() = default;

  BQ_DEVICE Epilogue(const Product &product, int32_t expert, int32_t tile)
      : column_(tile * BQ_TILE_ROWS + threadIdx.x % 32 / 4 * 2) {
    const float *row_factors =
        reinterpret_cast<const float *>(product.weights + product.layout.row_factors_offset) +
        int64_t{expert} * product.layout.tiles * BQ_TILE_ROWS;
    x_factor_ = product.x_factors ? *product.x_factors : 1.0f;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int32_t column = min(column_ + i, product.n - 1);
      factors_[i] = row_factors[column];
      bias_bits_[i] = product.bias ? load_bits(product.bias + expert * product.bias_pitch,
                                               product.bias_dtype, column)
                                   : 0;
    }
  }

  // `sums` are a tile's accumulators, four for each eight rows of x.
  template <int kDtype, int kCount>
  BQ_DEVICE void store(const Product &product, const WorkItem &item,
                       const float (&sums)[kCount]) const {
    if (column_ >= product.n) return;
    // Adding -0 changes nothing, not even the sign of a zero.
    const float2 biases = product.bias ? float2{float_of_bits(bias_bits_[0], product.bias_dtype),
                                                float_of_bits(bias_bits_[1], product.bias_dtype)}
                                       : float2{-0.0f, -0.0f};
    if (product.stores_pairs && product.out_dtype == kDtype) {
      for_each_row(product, item, sums, biases, [](char *target, float first, float second) {
        *reinterpret_cast<uint32_t *>(target) = ptx::cvt_x2<kDtype>(first, second);
      });
    } else if (product.stores_pairs && product.out_dtype == BQ_FLOAT32) {
      for_each_row(product, item, sums, biases, [](char *target, float first, float second) {
        *reinterpret_cast<float2 *>(target) = {first, second};
      });
    } else {
      for_each_row(product, item, sums, biases, [&](char *target, float first, float second) {
        store_singly(target, product.out_dtype, column_ + 1 < product.n, first, second);
      });
    }
  }

 private:
  template <int kCount, class Store>
  BQ_DEVICE void for_each_row(const Product &product, const WorkItem &item,
                              const float (&sums)[kCount], float2 biases, Store store_pair) const {
    const int32_t first_row = threadIdx.x % 4 * 2;
    char *target = product.out + (item.first_row + first_row) * product.out_pitch +
                   int64_t{column_} * (product.out_dtype == BQ_FLOAT32 ? 4 : 2);
    const float *x_factors = product.x_factors + item.first_row + first_row;
    float x_factor = x_factor_;
#pragma unroll
    for (int i = 0; i < kCount / 2; i++) {
      const int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (row < item.rows - first_row) {
        if (product.x_is_per_line) x_factor = x_factors[row];
        store_pair(target + row * product.out_pitch, sums[at] * factors_[0] * x_factor + biases.x,
                   sums[at + 2] * factors_[1] * x_factor + biases.y);
      }
    }
  }

  int32_t column_;
  float factors_[2], x_factor_;
  uint32_t bias_bits_[2];
};

// Writes the rows past the last member: zeros, or NaN everywhere if the row counts were refused.
template <int kXRows>
BQ_DEVICE void fill_dead_rows(const Product &product, const ProductScheduler<kXRows> &scheduler,
                              int threads) {
  const float value = __uint_as_float(scheduler.refused ? 0x7FFFFFFF : 0);
  for (int32_t row = scheduler.live_rows + blockIdx.x; row < product.m; row += gridDim.x) {
    for (int32_t column = threadIdx.x; column < product.n; column += threads)
      store_float(product.out + row * product.out_pitch, product.out_dtype, column, value);
  }
}

}  // namespace bq
