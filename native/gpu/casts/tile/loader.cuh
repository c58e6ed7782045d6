// The tile kernel's pipeline: one warp fills a ring of stages, across tile and member boundaries,
// and the others take tiles from it.
//
// In a stage, whatever lies outside the matrix is zero as far as the next multiple of 32 rows and
// columns. Beyond that it is stale.
#pragma once

#include "gpu/casts/tile/smem_layout.cuh"

namespace bq {

// In a fused kernel a stage has a tile for each input that TMA loads, if any, and the encoder warps
// evaluate the expression into the first.
template <int kDtype, class Source>
class TileRing {
  using Layout = InputLayout<kDtype>;
  static constexpr bool kIsFused = Source::kIsFused;

 public:
  static constexpr int kStageBytes = Layout::kBytes * (Source::kTmaInputs ? Source::kTmaInputs : 1);

  // Every thread of the CTA must construct it, since it synchronizes them.
  BQ_DEVICE TileRing(const TileArguments &arguments, TileControl &control)
      : arguments_(arguments), control_(control) {
    // Each loading lane arrives twice: once itself, and once when its cp.async copies are done.
    control.stages.init(2 * 32, BQ_ENCODER_THREADS);
    control.outputs.init(BQ_ENCODER_THREADS, 32);
#ifdef BQ_HAS_TMA
    if (threadIdx.x < 32) ptx::fence_proxy_async();
#endif
    __syncthreads();
    if (arguments.config.use_pdl) ptx::pdl_wait();
  }

  static BQ_DEVICE bool is_loading_warp() { return threadIdx.x >= BQ_TILE_THREADS - 32; }

  // The loading warp's loop. Finding a tile takes a search and several divisions, so each lane
  // finds one of the next 32. `describe(place, tile)` fills in the targets, and the whole warp
  // calls `announce(tile)` once the tile's load has been issued.
  template <class Describe, class Announce>
  BQ_DEVICE void load_all(Describe describe, Announce announce) {
    const bq_cast_job &job = arguments_.job;
    const TileConfig &config = arguments_.config;
    const int lane = threadIdx.x % 32;
    if (job.grouped) prefetch_member_table(job);
    const auto [begin, end] = share_of_cta(tile_count(job));
    for (int64_t index = begin + lane * int64_t{config.wave};; index += 32 * int64_t{config.wave}) {
      TileCoord place;
      Tile mine = {};
      int2 corner = {-1, -1};
      if (index < end) {
        place = locate_tile(job, index, config.band);
        describe_source(place, mine);
        corner = tma_corner(place);
      }
      const auto start_loading = [&](int owner) {
        ptx::mbarrier_wait(&control_.stages.empty[cursor_.index], cursor_.parity ^ 1);
        if (lane == owner && corner.x >= 0)
          load_with_tma(mine, corner, &control_.stages.full[cursor_.index]);
      };
      // Issue the CTA's first load now, so that it does not wait for the rest of the description.
      start_loading(0);
      if (index < end) describe(place, mine);
      for (int owner = 0; owner < 32; owner++, cursor_.advance(config.stages)) {
        uint64_t *full = &control_.stages.full[cursor_.index];
        Tile &tile = control_.tiles[owner % kTileSlots];
        if (owner) start_loading(owner);
        if (lane == owner) tile = mine;
        __syncwarp();
        if (__shfl_sync(kFullMask, corner.x, owner) < 0 && !kIsFused && tile.loaded)
          load_with_copies(tile);
        ptx::cp_async_mbarrier_arrive(full);
        ptx::mbarrier_arrive(full);
        if (tile.rows == 0) {
          // Wait before the warp exits, or copies that are still in flight could be dropped.
          ptx::mbarrier_wait(full, cursor_.parity);
          return;
        }
        announce(tile);
      }
    }
  }

  // The encoder warps' loop, which calls use(tile, stage) for each tile. `use` must call release()
  // once it has read the stage.
  template <class Use>
  BQ_DEVICE void use_all([[maybe_unused]] const Source &from, Use use) {
    for (uint32_t count = 0;; count++, cursor_.advance(arguments_.config.stages)) {
      ptx::mbarrier_wait(&control_.stages.full[cursor_.index], cursor_.parity);
      const Tile &tile = control_.tiles[count % kTileSlots];
      if (tile.rows == 0) return;
      if constexpr (kIsFused) {
        from.evaluate_tile(arguments_.job, tile, stage());
      } else if (!tile.loaded) {
        load_misaligned(tile);
      }
      use(tile, stage());
    }
  }

  BQ_DEVICE void release() { ptx::mbarrier_arrive(&control_.stages.empty[cursor_.index]); }

 private:
  BQ_DEVICE uint32_t stage() const { return dynamic_shared_start() + cursor_.index * kStageBytes; }

  struct Share {
    int64_t begin, end;
  };

  // Returns this CTA's first tile and the end of its wave's range, over which the wave's CTAs
  // stride. The last wave takes whatever is left.
  BQ_DEVICE Share share_of_cta(int64_t count) const {
    const TileConfig &config = arguments_.config;
    int64_t start = 0;
    uint32_t cta = blockIdx.x;
    if (!config.taper) {
      start = int64_t{cta / config.wave} * config.wave * config.min_tiles;
      cta %= config.wave;
    }
    for (; cta >= config.wave; cta -= config.wave)
      start += config.wave * config.tiles_per_cta(count - start);
    const bool is_last = blockIdx.x - cta + config.wave >= gridDim.x;
    return {
        start + cta,
        is_last ? count : bq_min(count, start + config.wave * config.tiles_per_cta(count - start))};
  }

  BQ_DEVICE void describe_source(const TileCoord &place, Tile &tile) const {
    const bq_matrix x = bq_member_matrix(&arguments_.job, &place.member);
    tile.row = place.row;
    tile.col = place.col;
    tile.rows = place.rows;
    tile.cols = place.cols;
    tile.member = place.member_index;
    tile.source =
        static_cast<const char *>(x.data) + place.row * x.pitch + place.col * Layout::kElementBytes;
    tile.source_pitch = x.pitch;
    tile.loaded = !kIsFused && (reinterpret_cast<uintptr_t>(tile.source) | x.pitch) % 16 == 0;
  }

  // Returns the tile's column and row in x, or negative numbers if TMA is not to load it. TMA
  // cannot load a tile that would take in another member's elements, except in a fused kernel,
  // which clears those as it evaluates.
  BQ_DEVICE int2 tma_corner(const TileCoord &place) const {
    const bq_cast_job &job = arguments_.job;
    const bool stacked = job.groups.arrangement == BQ_STACKED;
    const int64_t x = place.col + (stacked ? 0 : place.member.start.input);
    const int64_t y = place.row + (stacked ? place.member.start.input : 0);
    const bool fits = !job.grouped || (stacked ? place.rows % kLaneElements == 0
                                               : place.cols % kLaneElements == 0 &&
                                                     x * Layout::kElementBytes % 16 == 0);
    const bool uses_tma = kIsFused ? Source::kTmaInputs > 0 : arguments_.config.tma_loads && fits;
    return uses_tma ? int2{int(x), int(y)} : int2{-1, -1};
  }

  BQ_DEVICE void load_with_tma([[maybe_unused]] const Tile &tile, [[maybe_unused]] int2 corner,
                               [[maybe_unused]] uint64_t *full) const {
#ifdef BQ_HAS_TMA
    const int down = (tile.rows + kBoxRows - 1) / kBoxRows,
              across = (tile.cols + Layout::kBoxCols - 1) / Layout::kBoxCols;
    ptx::mbarrier_expect_tx(full, Source::kTmaInputs * down * across * Layout::kBoxBytes);
    // Ordinary stores may have written this stage last, and must be ordered before TMA's.
    if (kIsFused || arguments_.job.grouped) ptx::fence_proxy_async();
#pragma unroll 1
    for (int y = 0; y < down; y++) {
#pragma unroll
      for (int x = 0; x < Layout::kBoxesAcross; x++) {
        if (x >= across) break;
#pragma unroll
        for (int input = 0; input < Source::kTmaInputs; input++) {
          ptx::cp_async_bulk_tensor_load(stage() + input * Layout::kBytes + Layout::box_start(y, x),
                                         &arguments_.input_maps[input],
                                         corner.x + x * Layout::kBoxCols, corner.y + y * kBoxRows,
                                         full);
        }
      }
    }
#endif
  }

  BQ_DEVICE void load_with_copies(const Tile &tile) const {
    constexpr int kRowsAtOnce = 32 / Layout::kChunksPerRow, kPerBox = kBoxRows / kRowsAtOnce,
                  kPerPeriod = 8 / kRowsAtOnce;
    const int lane = threadIdx.x % 32, chunk = lane % Layout::kChunksPerRow,
              first_row = lane / Layout::kChunksPerRow;
    const int rows = tile.rows,
              bytes = max(min(tile.cols * Layout::kElementBytes - 16 * chunk, 16), 0);
    const char *const corner = tile.source;
    const int64_t step = kRowsAtOnce * tile.source_pitch;
    const char *source = corner + first_row * tile.source_pitch + (bytes ? 16 * chunk : 0);
#pragma unroll 1
    for (int top = 0; top < rows; top += kBoxRows) {
      uint32_t starts[kPerPeriod];
#pragma unroll
      for (int i = 0; i < kPerPeriod; i++)
        starts[i] = stage() + Layout::chunk_offset(top + first_row + i * kRowsAtOnce, chunk);
      const auto address = [&](int i) {
        return starts[i % kPerPeriod] + i / kPerPeriod * kSwizzlePeriod;
      };
      const int left = rows - top - first_row;
      if (top + kBoxRows <= rows && tile.cols == kTile) {
#pragma unroll
        for (int i = 0; i < kPerBox; i++, source += step) ptx::cp_async(address(i), source, 16);
      } else {
#pragma unroll
        for (int i = 0; i < kPerBox; i++, source += step) {
          const bool exists = i * kRowsAtOnce < left;
          ptx::cp_async(address(i), exists ? source : corner, exists ? bytes : 0);
        }
      }
    }
  }

  // The encoder warps load a tile that cp.async cannot take themselves, element by element.
  BQ_DEVICE void load_misaligned(const Tile &tile) const {
    constexpr int kWordsPerRow = 4 * Layout::kChunksPerRow;
    constexpr int kRowsAtOnce = BQ_ENCODER_THREADS / kWordsPerRow,
                  kInFlight = kBoxRows / kRowsAtOnce;
    const int word = threadIdx.x % kWordsPerRow, rows = tile.rows, cols = tile.cols;
    const char *const corner = tile.source;
    const int64_t pitch = tile.source_pitch;
#pragma unroll 1
    for (int first = threadIdx.x / kWordsPerRow; first < bq_round_up(rows, kBoxRows);
         first += kBoxRows) {
      uint32_t words[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const int row = first + i * kRowsAtOnce;
        words[i] = Fragment<kDtype>::load_word(corner + row * pitch, word, row < rows ? cols : 0);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const uint32_t offset =
            Layout::chunk_offset(first + i * kRowsAtOnce, word / 4) + word % 4 * 4;
        ptx::shared<uint32_t>(stage() + offset) = words[i];
      }
    }
    ptx::bar_sync(BQ_ENCODER_THREADS);
  }

  const TileArguments &arguments_;
  TileControl &control_;
  RingCursor cursor_;
};

// Reads this lane's 32 elements of a subtile from a stage, as two fragments.
template <int kDtype>
class FragmentReader {
  using Layout = InputLayout<kDtype>;
  static constexpr int kChunks = Fragment<kDtype>::kChunks;

 public:
  // `line` is the lane's line in its warp's first subtile. A warp's subtiles must lie within an
  // aligned 32 lines.
  BQ_DEVICE explicit FragmentReader(uint32_t line = first_line()) {
    const uint32_t lane = threadIdx.x % 32, quarter = lane % 4;
    along_row_ = ptx::opaque(Layout::chunk_offset(line, 2 * kChunks * quarter));
    // For 16-bit elements, each of ldmatrix's 8 x 8 matrices is two rows from each quarter of the
    // tile.
    down_column_ = ptx::opaque(
        Layout::kElementBytes == 2
            ? Layout::chunk_offset(lane % 8 / 2 * kLaneElements + lane / 8 * 2 + lane % 2, line / 8)
            : Layout::chunk_offset(quarter * kLaneElements, line / 4) + line % 4 * 4);
  }

  // Returns that line for an encoder warp of the ring. In each later subtile it is 8 further.
  static BQ_DEVICE int first_line() {
    return threadIdx.x / 32 * BQ_SUBTILES_PER_WARP * 8 + threadIdx.x % 32 / 4;
  }

  BQ_DEVICE void read(uint32_t stage, bool by_column, int subtile,
                      Fragment<kDtype> (&runs)[2]) const {
    if (!by_column) {
      const uint32_t first = stage + along_row_ + subtile * kSwizzlePeriod;
#pragma unroll
      for (int i = 0; i < 2 * kChunks; i++)
        runs[i / kChunks].set_chunk(i % kChunks, ptx::shared<uint4>(first ^ 16 * i));
      return;
    }
    const uint32_t first = (stage + down_column_) ^ subtile * 8 * Layout::kElementBytes;
    if constexpr (Layout::kElementBytes == 2) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        ptx::ldmatrix_trans(first + i * kSwizzlePeriod, runs[i / 2].words + i % 2 * 4);
    } else {
#pragma unroll
      for (int row = 0; row < 8; row++) {
        const uint32_t address = rows_below(first, row * 128, 128);
#pragma unroll
        for (int i = row; i < kLaneElements; i += 8)
          runs[i / BQ_RUN].words[i % BQ_RUN] =
              ptx::shared<uint32_t>(address + i / 8 * kSwizzlePeriod);
      }
    }
  }

 private:
  uint32_t along_row_, down_column_;
};

// In a recipe with a tensor scale for each line, returns that of the lane's line in a subtile, or
// null if the line is past the matrix.
BQ_DEVICE float *line_amax_of_lane(const bq_cast_job &job, int output, const Tile &tile,
                                   int subtile) {
  const bool by_row = job.quantized[output].direction == BQ_ROW;
  const int line = FragmentReader<BQ_FLOAT32>::first_line() + 8 * subtile;
  if (line >= (by_row ? tile.rows : tile.cols)) return nullptr;
  const bq_member member = member_of(job, tile.member);
  return bq_line_amaxes(&job, output, tile.member, &member) + (by_row ? tile.row : tile.col) + line;
}

}  // namespace bq
