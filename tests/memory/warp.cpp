// Runs the checksum kernel on a CPU: 32 coroutines stand in for the lanes of one warp.
#include <ucontext.h>

static ucontext_t host, lanes[32];
static struct { unsigned x; } threadIdx, blockIdx, blockDim = {32};
static unsigned long long offered[32];

static void __syncwarp() { swapcontext(&lanes[threadIdx.x], &host); }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
static unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, unsigned distance) {
  offered[threadIdx.x] = value;
  __syncwarp();
  value = offered[threadIdx.x ^ distance];
  __syncwarp();
  return value;
}
#define __device__
#define __global__
#include "xxh3.cu"

static Pair* table;
static u64 count;
static unsigned finished;
static char stacks[32][1 << 16];

static void lane() {
  xxh3_128(table, count);
  finished++;
}

extern "C" void launch(Pair* ranges, u64 number) {
  table = ranges, count = number;
  for (blockIdx.x = 0; blockIdx.x < count; blockIdx.x++) {
    for (unsigned n = 0; n < 32; n++) {
      getcontext(&lanes[n]);
      lanes[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
      lanes[n].uc_link = &host;
      makecontext(&lanes[n], lane, 0);
    }
    for (finished = 0; finished < 32;)
      for (threadIdx.x = 0; threadIdx.x < 32; threadIdx.x++) swapcontext(&host, &lanes[threadIdx.x]);
  }
}
