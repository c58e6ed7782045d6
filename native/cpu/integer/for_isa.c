// The functions of integer.h, compiled for each instruction set.
#define BQ_FOR_PRODUCTS
#include BQ_ISA_FILE
// The headers below are written in the vocabulary that it defines.
#include "cpu/integer/activations.h"
#include "cpu/integer/any_codes.h"
#include "cpu/integer/vectors.h"
#ifdef TILE_ROWS
#include "cpu/integer/tiles.h"
#endif

BQ_INLINE void add_rows(product_form form, const bq_integer_block *b, int64_t panel,
                        floats *totals) {
  int done = 0;
#ifdef TILE_ROWS
  done = add_tile_rows(form, b, panel, totals);
#endif
  // Without a loop over rows, a single one keeps up with memory.
  if (b->rows == 1) {
    add_vector_rows(form, b, panel, 0, true, totals);
  } else if (done < b->rows) {
    add_vector_rows(form, b, panel, done, false, totals);
  }
}

#define FORM_CASE(weights, planes) \
  case 2 * weights + planes: add_rows((product_form){weights, planes}, b, panel, totals); break;

static void multiply(const bq_integer_block *b, int64_t index) {
  const int64_t col = index * BQ_PANEL_ROWS, panel = bq_panel_of(b->panels, b->member->expert, col);
  floats totals[BQ_INTEGER_BLOCK_ROWS * PANEL_VECTORS];
  memset(totals, 0, b->rows * PANEL_VECTORS * sizeof *totals);
  switch (2 * b->form + b->planes) {
    FORM_CASE(BQ_MXFP4_CODES, 1)
    FORM_CASE(BQ_MXFP4_CODES, 2)
    FORM_CASE(BQ_NVFP4_CODES, 1)
    FORM_CASE(BQ_NVFP4_CODES, 2)
    FORM_CASE(BQ_INT4_CODES, 1)
  }
  // The search comes second, when the scales are in the cache.
  if (b->form == BQ_ANY_CODES || has_extreme_scale(b, panel)) multiply_any_codes(b, panel, totals);
  bq_write_panel(b->member, b->first_row, b->rows, col, (const float *)totals);
}

#ifndef INT4_ISA
#define INT4_ISA BQ_ISA
#endif

const bq_integer_kernel BQ_OF_ISA(bq_matmul_integer) = {quantize_row, multiply,
                                                        &BQ_JOIN(bq_matmul_int4, INT4_ISA)};
