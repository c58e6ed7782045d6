// How the wgmma kernel splits K when a product has few panels.
//
// K is split between the two consumer warpgroups, which are then teams with a ring each, and
// between the two CTAs of a cluster. These are the ranks. In each round, rank i takes the i-th of
// the next segments, and every tile's sums go to its owner, the one warp that adds them in order.
// It does so a round late, so that the sums travel while the tensor cores work.
#pragma once

#include "gpu/matmul/epilogue.cuh"

#ifdef BQ_HAS_WGMMA

namespace bq {

struct WgmmaBarriers {
  uint64_t full[BQ_WGMMA_MAX_STAGES], empty[BQ_WGMMA_MAX_STAGES];
  // For each warp's partial sums: all have reached their owner, and the owner has added them.
  uint64_t sums_full[BQ_WGMMA_CONSUMER_WARPS], sums_empty[BQ_WGMMA_CONSUMER_WARPS];
};
static_assert(sizeof(WgmmaBarriers) == BQ_WGMMA_BARRIER_BYTES);

// One warp's part in the split.
template <int kXRows>
class SplitK {
 public:
  static constexpr bool kIsPossible = kXRows <= BQ_WGMMA_MAX_SPLIT_ROWS;
  using Sums = float[kXRows / 2];

  BQ_DEVICE SplitK(const Product &product, uint32_t smem, int32_t warp)
      : product_(product), smem_(smem), warp_(warp), team_(teams() == 1 ? 0 : warp / 4) {}

  BQ_DEVICE int32_t teams() const { return kIsPossible ? product_.shape.teams : 1; }
  BQ_DEVICE int32_t team() const { return team_; }
  BQ_DEVICE int32_t cluster_split() const { return kIsPossible ? product_.shape.cluster_split : 0; }
  BQ_DEVICE int32_t cta() const { return cta_of(blockIdx.x); }
  BQ_DEVICE int32_t panel_tiles() const {
    return kIsPossible ? product_.shape.panel_tiles : BQ_WGMMA_CONSUMER_WARPS;
  }
  BQ_DEVICE int32_t tile_in_panel() const { return warp_ & (panel_tiles() - 1); }

  // Neighbouring ranks are in different CTAs, which then share a last, partial round evenly.
  BQ_DEVICE int32_t ranks() const { return teams() << cluster_split(); }
  BQ_DEVICE int32_t rank() const { return team_ << cluster_split() | cta(); }
  BQ_DEVICE int32_t round_chunks() const { return ranks() * BQ_SEGMENT_CHUNKS; }
  BQ_DEVICE bool is_owner() const { return rank() == owner(); }

  // Within one CTA every lane arrives for its own accesses, which is the form that racecheck
  // follows.
  BQ_DEVICE void initialize_barriers() const {
    const uint32_t arrivals = cluster_split() ? 1 : 32;
    ptx::mbarrier_init(&barriers().sums_full[warp_], arrivals);
    ptx::mbarrier_init(&barriers().sums_empty[warp_], arrivals);
  }

  // Takes this rank's sums of a round. A rank with no segment gives zeros. They change no total,
  // and waiting for them keeps the owner from getting a whole phase ahead.
  BQ_DEVICE void add(const Sums &sums, Sums &totals) {
    if (ranks() == 1) {
#pragma unroll
      for (int i = 0; i < kXRows / 2; i++) totals[i] += sums[i];
    } else {
      add_pending(totals);
      send(sums);
    }
  }

  // Brings the owner's totals up to date.
  BQ_DEVICE void add_pending(Sums &totals) {
    if (!kIsPossible || !has_pending_) return;
    has_pending_ = false;
    ptx::mbarrier_wait(&barriers().sums_full[warp_], parity_ ^ 1);
#pragma unroll 1
    for (int32_t segment = 0; segment < ranks(); segment++) {
#pragma unroll
      for (int quad = 0; quad < kQuads; quad++)
        add_quad(ptx::shared<float4>(slot_of(segment) + quad * 512), totals + 4 * quad);
    }
    free_slots();
  }

  // Returns once the owner has added all that this warp has sent.
  BQ_DEVICE void await_free_slot() const {
    ptx::mbarrier_wait(&barriers().sums_empty[warp_], parity_ ^ 1);
  }

 private:
  static constexpr int kQuads = kXRows / 8, kSlotBytes = kQuads * 512;

  BQ_DEVICE WgmmaBarriers &barriers() const {
    return ptx::shared<WgmmaBarriers>(smem_ + product_.smem.barriers);
  }

  BQ_DEVICE int32_t owner() const { return tile_in_panel() & (ranks() - 1); }
  BQ_DEVICE int32_t cta_of(int32_t rank) const { return rank & cluster_split(); }
  BQ_DEVICE int32_t warp_of(int32_t rank) const {
    return (rank >> cluster_split()) * 4 + tile_in_panel();
  }

  // This lane's place for a rank's sums, in the owner's CTA.
  BQ_DEVICE uint32_t slot_of(int32_t rank) const {
    const uint32_t owned_tile = tile_in_panel() >> cluster_split();
    return smem_ + product_.smem.partials + (owned_tile * ranks() + rank) * kSlotBytes +
           threadIdx.x % 32 * 16;
  }

  // st.async is valid only in a cluster.
  BQ_DEVICE void send(const Sums &sums) {
    uint64_t *full = &barriers().sums_full[warp_of(owner())];
    const uint32_t slot = slot_of(rank());
    await_free_slot();
    if (is_owner() || !cluster_split()) {
#pragma unroll
      for (int quad = 0; quad < kQuads; quad++) {
        const float *four = sums + 4 * quad;
        ptx::shared<float4>(slot + quad * 512) = {four[0], four[1], four[2], four[3]};
      }
      if (!is_owner()) ptx::mbarrier_arrive(full);
      if (cluster_split() && threadIdx.x % 32 == 0)
        ptx::mbarrier_arrive_expect_tx(full, (ranks() - 1) * kSlotBytes);
    } else {
      const uint32_t owners_slot = ptx::mapa(slot, cta_of(owner()));
      const uint32_t owners_barrier = ptx::mapa(ptx::cvta_to_shared(full), cta_of(owner()));
#pragma unroll
      for (int quad = 0; quad < kQuads; quad++)
        ptx::st_async(owners_slot + quad * 512, sums + 4 * quad, owners_barrier);
    }
    parity_ ^= 1;
    has_pending_ = is_owner();
  }

  BQ_DEVICE void free_slots() const {
    if (cluster_split()) {
      __syncwarp();
      const int32_t lane = threadIdx.x % 32, sender = lane & (ranks() - 1);
      const uint32_t empty = ptx::cvta_to_shared(&barriers().sums_empty[warp_of(sender)]);
      ptx::mbarrier_arrive_cluster(ptx::mapa(empty, cta_of(sender)), lane < ranks());
    } else {
      ptx::mbarrier_arrive(&barriers().sums_empty[warp_of(0)]);
      ptx::mbarrier_arrive(&barriers().sums_empty[warp_of(1)]);
    }
  }

  const Product &product_;
  const uint32_t smem_;
  const int32_t warp_, team_;
  uint32_t parity_ = 0;
  bool has_pending_ = false;
};

}  // namespace bq

#endif
