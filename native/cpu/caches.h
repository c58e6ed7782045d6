// What the kernels assume of the caches. Only speed depends on it.
#pragma once

enum { BQ_CACHE_LINE = 64 };
