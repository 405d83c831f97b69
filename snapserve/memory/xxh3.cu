// XXH3-128 with seed 0 and the default secret, for ranges of any length and alignment. One warp hashes one range.
// The constants and steps are those of the xxHash specification.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(16) Pair { u64 low, high; };

constexpr u64 P32_1 = 0x9E3779B1, P32_2 = 0x85EBCA77, P32_3 = 0xC2B2AE3D;
constexpr u64 P64_1 = 0x9E3779B185EBCA87, P64_2 = 0xC2B2AE3D27D4EB4F, P64_3 = 0x165667B19E3779F9;
constexpr u64 P64_4 = 0x85EBCA77C2B2AE63, P64_5 = 0x27D4EB2F165667C5;
constexpr u64 MX_1 = 0x165667919E3779F9, MX_2 = 0x9FB21C651E98DF25;
constexpr u32 WARP = 0xFFFFFFFF;

// The 192-byte secret as little-endian words.
__device__ const u64 SECRET[24] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
__device__ const u64 START[8] = {P32_3, P64_1, P64_2, P64_3, P64_4, P32_2, P64_5, P32_1};

// Touches only aligned words that hold a wanted byte, so it cannot stray off a mapped page.
__device__ inline u64 read64(const u8* at) {
  u32 skew = (u64)at & 7;
  const u64* word = (const u64*)(at - skew);
  return skew ? word[0] >> (8 * skew) | word[1] << (64 - 8 * skew) : word[0];
}
__device__ inline u64 read32(const u8* at) { return at[0] | at[1] << 8 | at[2] << 16 | (u64)at[3] << 24; }
__device__ inline u64 secret(u32 offset) { return read64((const u8*)SECRET + offset); }
template <bool ALIGNED> __device__ inline Pair read128(const u8* at) {
  if (ALIGNED) return *(const Pair*)at;
  return {read64(at), read64(at + 8)};
}

__device__ inline u32 swap32(u32 x) { return x << 24 | (x & 0xFF00) << 8 | (x >> 8 & 0xFF00) | x >> 24; }
__device__ inline u64 swap64(u64 x) { return (u64)swap32(x) << 32 | swap32(x >> 32); }
__device__ inline Pair multiply(u64 a, u64 b) { return {a * b, __umul64hi(a, b)}; }
__device__ inline u64 fold(u64 a, u64 b) { return a * b ^ __umul64hi(a, b); }
__device__ inline u64 avalanche(u64 h) {
  h = (h ^ h >> 37) * MX_1;
  return h ^ h >> 32;
}
__device__ inline u64 avalanche_xxh64(u64 h) {
  h = (h ^ h >> 33) * P64_2;
  h = (h ^ h >> 29) * P64_3;
  return h ^ h >> 32;
}

__device__ Pair hash_to_16(const u8* data, u64 size) {
  if (size == 0) return {avalanche_xxh64(secret(64) ^ secret(72)), avalanche_xxh64(secret(80) ^ secret(88))};
  if (size <= 3) {
    u32 low = data[0] << 16 | (u32)data[size / 2] << 24 | data[size - 1] | (u32)size << 8;
    u32 high = swap32(low) << 13 | swap32(low) >> 19;
    return {avalanche_xxh64(low ^ (u32)(secret(0) ^ secret(4))), avalanche_xxh64(high ^ (u32)(secret(8) ^ secret(12)))};
  }
  if (size <= 8) {
    Pair m = multiply((read32(data) | read32(data + size - 4) << 32) ^ secret(16) ^ secret(24), P64_1 + 4 * size);
    m.high += m.low << 1;
    m.low ^= m.high >> 3;
    m.low = (m.low ^ m.low >> 35) * MX_2;
    return {m.low ^ m.low >> 28, avalanche(m.high)};
  }
  u64 last = read64(data + size - 8);
  Pair m = multiply(read64(data) ^ last ^ secret(32) ^ secret(40), P64_1);
  last ^= secret(48) ^ secret(56);
  m.high += last + (u32)last * (P32_2 - 1);
  Pair h = multiply((m.low + ((size - 1) << 54)) ^ swap64(m.high), P64_2);
  return {avalanche(h.low), avalanche(h.high + m.high * P64_2)};
}

__device__ inline void mix(Pair& sum, const u8* first, const u8* second, u32 key) {
  Pair a = read128<false>(first), b = read128<false>(second);
  sum.low = (sum.low + fold(a.low ^ secret(key), a.high ^ secret(key + 8))) ^ (b.low + b.high);
  sum.high = (sum.high + fold(b.low ^ secret(key + 16), b.high ^ secret(key + 24))) ^ (a.low + a.high);
}

__device__ Pair hash_to_240(const u8* data, u64 size) {
  Pair sum = {size * P64_1, 0};
  if (size <= 128) {
    for (int i = (size - 1) / 32; i >= 0; i--) mix(sum, data + 16 * i, data + size - 16 * (i + 1), 32 * i);
  } else {
    for (u32 i = 0; i < 4; i++) mix(sum, data + 32 * i, data + 32 * i + 16, 32 * i);
    sum = {avalanche(sum.low), avalanche(sum.high)};
    for (u32 i = 4; i < size / 32; i++) mix(sum, data + 32 * i, data + 32 * i + 16, 3 + 32 * (i - 4));
    mix(sum, data + size - 16, data + size - 32, 103);
  }
  return {avalanche(sum.low + sum.high), 0 - avalanche(sum.low * P64_1 + sum.high * P64_4 + size * P64_2)};
}

__device__ inline void accumulate(Pair& sum, Pair data, Pair key) {
  u64 a = data.low ^ key.low, b = data.high ^ key.high;
  sum.low += data.high + (u64)(u32)a * (u32)(a >> 32);
  sum.high += data.low + (u64)(u32)b * (u32)(b >> 32);
}

// Adds what the eight lanes that share a pair of accumulators have summed.
__device__ inline void gather(Pair& total, Pair sum) {
  for (u32 distance = 4; distance < 32; distance *= 2) {
    sum.low += __shfl_xor_sync(WARP, sum.low, distance);
    sum.high += __shfl_xor_sync(WARP, sum.high, distance);
  }
  total.low += sum.low;
  total.high += sum.high;
}

__device__ inline u64 merge(Pair total, u32 key, u64 start) {
  u64 sum = fold(total.low ^ secret(key), total.high ^ secret(key + 8));
  sum += __shfl_xor_sync(WARP, sum, 1);
  sum += __shfl_xor_sync(WARP, sum, 2);
  return avalanche(start + sum);
}

// A 1,024-byte block is 16 stripes whose sums are independent. Each lane takes one quarter of two stripes,
// so the warp reads 512 contiguous bytes at a time. Only the scramble after each block is sequential.
template <bool ALIGNED> __device__ Pair hash_long(const u8* data, u64 size, u32 lane) {
  u32 stripe = lane / 4, quarter = lane % 4, word = stripe + 2 * quarter;
  Pair early = {SECRET[word], SECRET[word + 1]}, late = {SECRET[word + 8], SECRET[word + 9]};
  Pair scramble = {SECRET[16 + 2 * quarter], SECRET[17 + 2 * quarter]};
  Pair total = {START[2 * quarter], START[2 * quarter + 1]};
  const u8* at = data + 16 * lane;
  u64 blocks = (size - 1) / 1024;
#pragma unroll 4
  for (u64 block = 0; block < blocks; block++, at += 1024) {
    Pair sum = {0, 0};
    accumulate(sum, read128<ALIGNED>(at), early);
    accumulate(sum, read128<ALIGNED>(at + 512), late);
    gather(total, sum);
    total.low = (total.low ^ total.low >> 47 ^ scramble.low) * P32_1;
    total.high = (total.high ^ total.high >> 47 ^ scramble.high) * P32_1;
  }
  u32 stripes = (size - 1) % 1024 / 64;
  Pair sum = {0, 0};
  if (stripe < stripes) accumulate(sum, read128<ALIGNED>(at), early);
  if (stripe + 8 < stripes) accumulate(sum, read128<ALIGNED>(at + 512), late);
  if (stripe == 0) {
    Pair key = {secret(121 + 16 * quarter), secret(129 + 16 * quarter)};
    accumulate(sum, read128<false>(data + size - 64 + 16 * quarter), key);
  }
  gather(total, sum);
  return {merge(total, 11 + 16 * quarter, size * P64_1), merge(total, 117 + 16 * quarter, ~(size * P64_2))};
}

// Replaces each (address, size) in `table` by that range's digest, in the byte order that xxhash prints.
extern "C" __global__ void xxh3_128(Pair* table, u64 count) {
  u64 range = ((u64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
  u32 lane = threadIdx.x % 32;
  if (range >= count) return;
  const u8* data = (const u8*)table[range].low;
  u64 size = table[range].high;
  __syncwarp();
  Pair digest = size <= 16       ? hash_to_16(data, size)
                : size <= 240    ? hash_to_240(data, size)
                : (u64)data % 16 ? hash_long<false>(data, size, lane)
                                 : hash_long<true>(data, size, lane);
  if (lane == 0) table[range] = {swap64(digest.high), swap64(digest.low)};
}
