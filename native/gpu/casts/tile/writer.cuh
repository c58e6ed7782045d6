// How a tile's codes and scales leave: into an output buffer in shared memory, then out of it.
#pragma once

#include "gpu/casts/tile/smem_layout.cuh"

namespace bq {

// Returns one output's entry of a member's extents. A run-time index would put the member in local
// memory.
BQ_DEVICE int64_t of_output(const int64_t (&pair)[2], int output) {
  return output ? pair[1] : pair[0];
}

// These two fill in where one direction of a tile's codes go, and where its scales go.
template <class Encoder>
BQ_DEVICE void describe_codes(const Encoder &encoder, const bq_cast_job &job, int output,
                              const TileCoord &place, bool uses_tma, TileTarget &target) {
  const bq_quantized &q = job.quantized[output];
  const bq_geometry g = bq_geometry_of(&encoder.recipe, &q, place.member.rows, place.member.cols);
  target.data_pitch = g.data_pitch;
  target.data = static_cast<uint8_t *>(q.data) + of_output(place.member.start.data_bytes, output) +
                bq_code_offset(&g, &q, encoder.format.bits, place.row, place.col);
  const bool transposed = q.direction == BQ_TRANSPOSE;
  target.data_rows = transposed ? place.cols : place.rows;
  target.data_bits = (transposed ? place.rows : place.cols) * encoder.format.bits;
  if (uses_tma) {
    target.route = Route::kTma;
  } else if ((reinterpret_cast<uintptr_t>(target.data) | g.data_pitch) % 16 == 0 &&
             target.data_bits % 128 == 0) {
    target.route = Route::kAligned;
  } else {
    target.route =
        q.direction == BQ_COL ? Route::kUnalignedByStoreWarp : Route::kUnalignedByEncoders;
  }
}

template <class Encoder>
BQ_DEVICE void describe_scales(const Encoder &encoder, const bq_cast_job &job, int output,
                               const TileCoord &place, TileTarget &target) {
  const bq_quantized &q = job.quantized[output];
  const bq_geometry g = bq_geometry_of(&encoder.recipe, &q, place.member.rows, place.member.cols);
  const bool by_row = q.direction == BQ_ROW;
  const int64_t line = by_row ? place.row : place.col, position = by_row ? place.col : place.row;
  const int64_t scale_line = line >> g.scale_line_shift,
                block = position >> bq_block_shift(&encoder.recipe);
  target.block_in_atom = block & (bq_block_multiple(q.scale_layout) - 1);
  target.scales = static_cast<uint8_t *>(q.scales) +
                  of_output(place.member.start.scales_bytes, output) +
                  bq_scale_index(&g, scale_line, block - target.block_in_atom) *
                      bq_scale_bytes(&encoder.recipe);
  target.block_major = g.block_major;
  target.scale_pitch = g.block_major ? g.padded_lines : g.padded_blocks;
  // The last tile along each axis also writes the padding.
  target.scale_lines =
      line + kTile < g.lines ? kTile >> g.scale_line_shift : g.padded_lines - scale_line;
  target.scale_blocks =
      position + kTile < g.length ? kTile / encoder.recipe.block : g.padded_blocks - block;
  target.whole_words = bq_scale_bytes(&encoder.recipe) == 1 && !g.block_major &&
                       encoder.recipe.block <= 32 && q.scale_layout != BQ_LAYOUT_AMD &&
                       (reinterpret_cast<uintptr_t>(target.scales) | g.padded_blocks) % 4 == 0;
}

template <class Encoder>
BQ_DEVICE TileTarget describe_target(const Encoder &encoder, const bq_cast_job &job, int output,
                                     const TileCoord &place, bool uses_tma) {
  TileTarget target;
  describe_codes(encoder, job, output, place, uses_tma, target);
  describe_scales(encoder, job, output, place, target);
  target.tensor = encoder.tensor_scale(job, output, place.member_index);
  return target;
}

// Writes this lane's codes and scales of a subtile into an output buffer.
class CodeWriter {
 public:
  BQ_DEVICE CodeWriter(const bq_recipe &recipe, int bits, int first_line)
      : layout_(recipe, bits),
        bits_(bits),
        block_(recipe.block),
        scale_bytes_(bq_scale_bytes(&recipe)) {
    const int quarter = threadIdx.x % 4;
    along_row_ = ptx::opaque(layout_.code_offset(first_line, quarter * 4 * bits));
    // The lanes of two FP4 columns take the even and the odd rows of their byte. Of four FP6
    // columns, the first three take one of their three bytes each.
    const int byte = bits == 6 ? first_line / 4 * 3 + first_line % 4 : first_line * bits / 8;
    down_column_ = ptx::opaque(swizzle(
        layout_.code_offset(quarter * kLaneElements + (bits == 4 ? first_line % 2 : 0), byte),
        layout_.pitch));
    scales_ = ptx::opaque(layout_.scale_offset(first_line) +
                          (quarter * kLaneElements >> bq_block_shift(&recipe)) * scale_bytes_);
  }

  BQ_DEVICE void write_scales(uint32_t buffer, int subtile, uint32_t first, uint32_t second) const {
    const uint32_t address = buffer + scales_ + 8 * subtile * layout_.scale_pitch;
    if (block_ == BQ_RUN) {
      if (scale_bytes_ == 1) ptx::shared<uint16_t>(address) = first | second << 8;
      if (scale_bytes_ == 4) ptx::shared<uint2>(address) = {first, second};
    } else if ((threadIdx.x % 4 * kLaneElements & (block_ - 1)) == 0) {
      if (scale_bytes_ == 1) ptx::shared<uint8_t>(address) = first;
      if (scale_bytes_ == 4) ptx::shared<uint32_t>(address) = first;
    }
  }

  // Writes codes for BQ_ROW and BQ_TRANSPOSE, whose lines are stored as rows.
  BQ_DEVICE void write_along_row(uint32_t buffer, int subtile, const Codes (&codes)[2]) const {
    const uint32_t address = buffer + along_row_ + 8 * subtile * layout_.pitch;
    const Codes first = packed(codes[0], bits_), second = packed(codes[1], bits_);
    const uint32_t *a = first.words, *b = second.words;
    if (bits_ == 4) {
      ptx::shared<uint4>(address) = {a[0], a[1], b[0], b[1]};
    } else if (bits_ == 8) {
      ptx::shared<uint4>(address) = {a[0], a[1], a[2], a[3]};
      ptx::shared<uint4>(address ^ 16) = {b[0], b[1], b[2], b[3]};
    } else {
      ptx::shared<uint2>(address) = {a[0], a[1]};
      ptx::shared<uint2>(rows_below(address, 8, layout_.pitch)) = {a[2], b[0]};
      ptx::shared<uint2>(rows_below(address, 16, layout_.pitch)) = {b[1], b[2]};
    }
  }

  // Writes codes for BQ_COL, a byte at a time. Codes of under 8 bits share bytes with the next
  // column, which is four lanes up.
  BQ_DEVICE void write_down_column(uint32_t buffer, int subtile, const Codes (&codes)[2]) const {
    const uint32_t plain = buffer + down_column_ + subtile * bits_, pitch = layout_.pitch;
    const int column = threadIdx.x / 4;
    // The swizzle repeats every 8 rows.
    const auto put = [&](int row, int eights, uint32_t value) {
      ptx::shared<uint8_t>(swizzle(plain + row * pitch, pitch) + eights * 8 * pitch) = value;
    };
    if (bits_ == 4) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t mine = codes[i / 2].words[i % 2],
                       other = __shfl_xor_sync(kFullMask, mine, 4);
        const uint32_t low = column % 2 ? other >> 4 : mine, high = column % 2 ? mine : other << 4;
        const uint32_t bytes = (low & 0x0F0F0F0F) | (high & 0xF0F0F0F0);
#pragma unroll
        for (int j = 0; j < 4; j++) put(2 * j, i, bytes >> 8 * j);
      }
      return;
    }
    const int part = bits_ == 6 ? column % 4 : 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      uint32_t bytes = codes[i / 4].words[i % 4];
      if (bits_ == 6) {
        const uint32_t next = __shfl_down_sync(kFullMask, bytes, 4),
                       own_bits = 0x01010101 * (0x3F >> 2 * part);
        bytes = (bytes >> 2 * part & own_bits) | (next << (6 - 2 * part) & ~own_bits);
      }
#pragma unroll
      for (int j = 0; j < 4; j++) {
        if (part < 3) put(i % 2 * 4 + j, i / 2, bytes >> 8 * j);
      }
    }
  }

 private:
  const OutputLayout layout_;
  const int bits_, block_, scale_bytes_;
  uint32_t along_row_, down_column_, scales_;
};

// In a line-major layout a tile has a few bytes of each line's scales, and neighbouring tiles have
// the rest of the cache sector. Such writes are slow unless the sector is in the cache and stays
// there, so a warp fetches it ahead.
BQ_DEVICE void prefetch_scales(const TileTarget &target, int scale_bytes) {
  for (int line = threadIdx.x % 32; line < target.scale_lines; line += 32) {
    ptx::prefetch_l2_evict_last(target.scales + line * target.scale_pitch * scale_bytes);
  }
}

// One warp copies a tile's scales to global memory. Those outside `lines` and `length` are padding,
// and are written as zero.
template <class Encoder>
BQ_DEVICE void copy_scales_out(const Encoder &encoder, uint32_t buffer, const TileTarget &target,
                               int layout, int lines, int length) {
  const bq_recipe &recipe = encoder.recipe;
  const int scale_bytes = bq_scale_bytes(&recipe), block_shift = bq_block_shift(&recipe);
  const int lane = threadIdx.x % 32, scale_lines = target.scale_lines;
  const int blocks = (length + recipe.block - 1) >> block_shift;
  const OutputLayout from(recipe, encoder.format.bits);
  bq_geometry to = {};
  to.scale_layout = layout;
  to.block_major = target.block_major;
  to.padded_lines = to.padded_blocks = target.scale_pitch;

  if (scale_bytes == 1 && recipe.block <= 32 && target.whole_words) {
    // In the 128x4 layout, neighbouring words are lines 32 apart.
    const bool is_128x4 = layout == BQ_LAYOUT_128X4;
    const int line_step = is_128x4 ? 8 : 32, next_word = bq_scale_index(&to, 0, 4) / 4;
    const bool has_two_words = recipe.block == 16 && target.scale_blocks > 4;
    const int64_t step = bq_scale_index(&to, line_step, 0);
    const uint2 real = {__funnelshift_lc(~0u, 0, 8 * blocks),
                        __funnelshift_lc(~0u, 0, 8 * max(blocks - 4, 0))};
    int line = is_128x4 ? lane / 4 + lane % 4 * 32 : lane;
    uint8_t *stored = target.scales + bq_scale_index(&to, line, 0);
#pragma unroll 1
    for (int i = 0; i < kTile / 32 && line < scale_lines; i++, line += line_step, stored += step) {
      const uint32_t source = buffer + from.scale_offset(line);
      uint2 words =
          recipe.block == 16 ? ptx::shared<uint2>(source) : uint2{ptx::shared<uint32_t>(source), 0};
      words = line < lines ? uint2{words.x & real.x, words.y & real.y} : uint2{0, 0};
      uint32_t *word = reinterpret_cast<uint32_t *>(stored);
      if (has_two_words && next_word == 1 && reinterpret_cast<uintptr_t>(word) % 8 == 0) {
        __stwb(reinterpret_cast<uint2 *>(word), words);
      } else {
        __stwb(word, words.x);
        if (has_two_words) __stwb(word + next_word, words.y);
      }
    }
    return;
  }
  const int line_shift = recipe.square && scale_bytes == 4 ? block_shift : 0;
  const int64_t of_lane = bq_scale_index(&to, lane, 0), step = bq_scale_index(&to, 32, 0);
#pragma unroll 1
  for (int block = 0; block < target.scale_blocks; block++) {
    int64_t index = of_lane + bq_scale_index(&to, 0, target.block_in_atom + block);
#pragma unroll 1
    for (int scale_line = lane; scale_line < scale_lines; scale_line += 32, index += step) {
      const int line = scale_line << line_shift;
      const uint32_t source = buffer + from.scale_offset(line) + block * scale_bytes;
      uint32_t stored = 0;
      if (line < lines && block < blocks)
        stored = scale_bytes == 4 ? ptx::shared<uint32_t>(source) : ptx::shared<uint8_t>(source);
      encoder.store_scale(target.scales, index, stored);
    }
  }
}

// A tile's codes in an output buffer, and the rows of global memory that they go to.
class CodeCopy {
 public:
  static constexpr int kWarpRows = 16;

  BQ_DEVICE CodeCopy(const OutputLayout &layout, int bits, const TileTarget &target,
                     uint32_t buffer)
      : layout_(layout),
        chunk_shift_(bits == 4 ? 2 : 3),
        rows_(target.data_rows),
        row_bits_(target.data_bits),
        target_(target.data),
        pitch_(target.data_pitch),
        buffer_(buffer) {}

  // One warp copies all the rows, which must be whole, aligned chunks.
  BQ_DEVICE void copy_aligned() const {
    const int lane = threadIdx.x % 32, byte = (lane & ((1 << chunk_shift_) - 1)) * 16;
    if (8 * byte >= row_bits_) return;
#pragma unroll 1
    for (int row = lane >> chunk_shift_; row < min(rows_, kWarpRows); row += 32 >> chunk_shift_) {
      uint4 chunks[kTile / kWarpRows];
#pragma unroll
      for (int i = 0; i < kTile / kWarpRows; i++) chunks[i] = at<uint4>(i * kWarpRows, row, byte);
      uint8_t *start = target_ + row * pitch_ + byte;
#pragma unroll
      for (int i = 0; i < kTile / kWarpRows; i++, start += kWarpRows * pitch_) {
        if (i * kWarpRows + row < rows_) __stwb(reinterpret_cast<uint4 *>(start), chunks[i]);
      }
    }
  }

  // One warp copies the 16 rows from `top`, at any alignment. A row is a head up to the first
  // aligned address, then whole aligned chunks, then a tail.
  BQ_DEVICE void copy_unaligned(int top) const {
    const int lane = threadIdx.x % 32, rows = min(rows_ - top, kWarpRows);
    const int whole_bytes = row_bits_ / 8, bytes = (row_bits_ + 7) / 8;
    const auto head_of = [&](const uint8_t *row) {
      return min(int(-reinterpret_cast<uintptr_t>(row) % 16), whole_bytes);
    };
    const int byte = (lane & ((1 << chunk_shift_) - 1)) * 16;
#pragma unroll 1
    for (int row = lane >> chunk_shift_; row < rows; row += 32 >> chunk_shift_) {
      uint8_t *start = target_ + (top + row) * pitch_;
      const int head = head_of(start);
      if (head + byte + 16 > whole_bytes) continue;
      const uint4 low = at<uint4>(top, row, byte),
                  high = at<uint4>(top, row, head ? byte + 16 : byte);
      uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 6; i++) words[i] = head & 8 ? words[i + 2] : words[i];
#pragma unroll
      for (int i = 0; i < 5; i++) words[i] = head & 4 ? words[i + 1] : words[i];
#pragma unroll
      for (int i = 0; i < 4; i++) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * head);
      __stwb(reinterpret_cast<uint4 *>(start + head + byte),
             {words[0], words[1], words[2], words[3]});
    }

    // One lane takes a row's head and another its tail, as at most one piece each of 1, 2, 4 and
    // 8 bytes. A head's pieces grow toward its aligned end, and a tail's shrink from its start.
    const int row = lane / 2;
    if (row >= rows) return;
    uint8_t *start = target_ + (top + row) * pitch_;
    const int head = -reinterpret_cast<uintptr_t>(start) % 16;
    if (head > whole_bytes) {
      for (int i = lane % 2; i < whole_bytes; i += 2) __stwb(start + i, at<uint8_t>(top, row, i));
    } else {
      const bool is_tail = lane % 2;
      const int size = is_tail ? (whole_bytes - head) % 16 : head,
                first = is_tail ? whole_bytes - size : 0;
#pragma unroll
      for (int piece = 1; piece <= 8; piece *= 2) {
        const int from = first + (size & (is_tail ? -2 * piece : piece - 1));
        if (!(size & piece)) continue;
        const auto word = [&](int index) {
          return at<uint32_t>(top, row, (from & ~3) + 4 * index);
        };
        if (piece == 1) {
          __stwb(start + from, at<uint8_t>(top, row, from));
          continue;
        }
        const uint32_t second = word(1), low = __funnelshift_r(word(0), second, 8 * from);
        if (piece == 2) __stwb(reinterpret_cast<uint16_t *>(start + from), low);
        if (piece == 4) __stwb(reinterpret_cast<uint32_t *>(start + from), low);
        if (piece == 8)
          __stwb(reinterpret_cast<uint2 *>(start + from),
                 {low, __funnelshift_r(second, word(2), 8 * from)});
      }
    }
    if (bytes > whole_bytes && lane % 2) {
      __stwb(start + whole_bytes, at<uint8_t>(top, row, whole_bytes) & ((1u << row_bits_ % 8) - 1));
    }
  }

 private:
  // Reads from row top + row of the buffer. `top` is a multiple of 16, and `row` is less than 16.
  template <class Value>
  BQ_DEVICE Value at(int top, int row, int byte) const {
    const uint32_t slab =
        buffer_ + layout_.box_start(top / kBoxRows) + top % kBoxRows * layout_.pitch;
    return ptx::shared<Value>(
        swizzle(slab + row * layout_.pitch + (byte & (layout_.pitch - 1)), layout_.pitch));
  }

  const OutputLayout layout_;
  const int chunk_shift_, rows_, row_bits_;
  uint8_t *const target_;
  const int64_t pitch_;
  const uint32_t buffer_;
};

}  // namespace bq
