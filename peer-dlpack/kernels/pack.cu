// Copies between strided layouts. The structs mirror src/plan/launch.rs and blocks.rs.
// After a change, run `cargo xtask gen-kernels`.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define THREADS 256
#define WORDS_PER_THREAD 4
#define TILE 64
#define WARP 32

// Strides are in bytes, and wrap around when negative.
struct Axis {
    u64 dst, src;
    u32 len, magic, shift, unused;
};

struct WideAxis {
    u64 dst, src, len;
};

// Words `first` to `first + count` of a walk over the axes, innermost first.
struct Strided {
    u64 dst, src;
    u32 first, count, rank, word;
    Axis axes[6];
};

struct Wide {
    u64 dst, src, first, count;
    u32 rank, word;
    WideAxis axes[64];
};

struct Entry {
    u64 address;
    u32 offset, bytes;
};

struct List {
    u64 packed;
    u32 gathers, unused;
    Entry entries[248];
};

// The table has the two addresses of each origin, then the two indices of each pair.
struct Blocks {
    const ulonglong2 *table;
    u64 dst_stride, src_stride, run, origins, pairs, word;
};

// Exact below 2^31, and much quicker than a division.
__device__ __forceinline__ u32 divide(u32 n, u32 magic, u32 shift) {
    return (__umulhi(n, magic) + n) >> shift;
}

// Every load comes before the first store, so that they are all in flight together.
template <typename Word>
__device__ __forceinline__ void move_words(const u64 *dst, const u64 *src, u32 index, u32 count) {
    Word words[WORDS_PER_THREAD];
#pragma unroll
    for (int k = 0; k < WORDS_PER_THREAD; k++)
        if (index + k * THREADS < count) words[k] = *(const Word *)src[k];
#pragma unroll
    for (int k = 0; k < WORDS_PER_THREAD; k++)
        if (index + k * THREADS < count) *(Word *)dst[k] = words[k];
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_strided(const Strided p) {
    const u32 index = blockIdx.x * (THREADS * WORDS_PER_THREAD) + threadIdx.x;
    u32 rest[WORDS_PER_THREAD];
    u64 dst[WORDS_PER_THREAD], src[WORDS_PER_THREAD];
#pragma unroll
    for (int k = 0; k < WORDS_PER_THREAD; k++) {
        rest[k] = p.first + index + k * THREADS;
        dst[k] = p.dst;
        src[k] = p.src;
    }
#pragma unroll
    for (int a = 0; a < 6; a++) {
        if (a == p.rank) break;
#pragma unroll
        for (int k = 0; k < WORDS_PER_THREAD; k++) {
            const u32 outer = divide(rest[k], p.axes[a].magic, p.axes[a].shift);
            const u32 at = rest[k] - outer * p.axes[a].len;
            dst[k] += at * p.axes[a].dst;
            src[k] += at * p.axes[a].src;
            rest[k] = outer;
        }
    }
    switch (p.word) {
        case 1: return move_words<u8>(dst, src, index, p.count);
        case 2: return move_words<u16>(dst, src, index, p.count);
        case 4: return move_words<u32>(dst, src, index, p.count);
        case 8: return move_words<u64>(dst, src, index, p.count);
        default: return move_words<uint4>(dst, src, index, p.count);
    }
}

// For any rank and any number of words.
extern "C" __global__ void __launch_bounds__(THREADS) copy_wide(const Wide p) {
    const u64 step = (u64)gridDim.x * THREADS;
    for (u64 index = (u64)blockIdx.x * THREADS + threadIdx.x; index < p.count; index += step) {
        u64 rest = p.first + index, dst = p.dst, src = p.src;
#pragma unroll 1
        for (u32 a = 0; a < p.rank; a++) {
            const u64 outer = rest / p.axes[a].len, at = rest - outer * p.axes[a].len;
            dst += at * p.axes[a].dst;
            src += at * p.axes[a].src;
            rest = outer;
        }
        switch (p.word) {
            case 1: *(u8 *)dst = *(const u8 *)src; break;
            case 2: *(u16 *)dst = *(const u16 *)src; break;
            case 4: *(u32 *)dst = *(const u32 *)src; break;
            case 8: *(u64 *)dst = *(const u64 *)src; break;
            default: *(uint4 *)dst = *(const uint4 *)src;
        }
    }
}

// Reads along axis 1 and writes along axis 0, so that both sides are coalesced.
template <typename Word>
__device__ __forceinline__ void move_tile(
    u64 *shared, u64 dst, u64 src, u32 len0, u32 len1, u64 dst0, u64 dst1, u64 src0, u64 src1) {
    // The padding puts the words of a column in different banks.
    const u32 pitch = TILE + (sizeof(Word) < 4 ? 4 / sizeof(Word) : 1);
    const u32 rows = THREADS / TILE, x = threadIdx.x % TILE, y = threadIdx.x / TILE;
    Word *tile = (Word *)shared;
    Word words[TILE / rows];
    src += x * src1 + y * src0;
#pragma unroll
    for (u32 k = 0; k < TILE / rows; k++)
        if (x < len1 && y + k * rows < len0) words[k] = *(const Word *)(src + k * rows * src0);
#pragma unroll
    for (u32 k = 0; k < TILE / rows; k++) tile[(y + k * rows) * pitch + x] = words[k];
    __syncthreads();
    dst += x * dst0 + y * dst1;
#pragma unroll
    for (u32 k = 0; k < TILE / rows; k++)
        if (x < len0 && y + k * rows < len1) *(Word *)(dst + k * rows * dst1) = tile[x * pitch + y + k * rows];
}

// One block for each tile of axes 0 and 1, at each index of the other axes. All the words move.
extern "C" __global__ void __launch_bounds__(THREADS) copy_tiled(const Strided p) {
    extern __shared__ u64 shared[];
    u32 rest = blockIdx.x, left[2];
    u64 dst = p.dst, src = p.src;
#pragma unroll
    for (int a = 0; a < 6; a++) {
        if (a >= 2 && a == p.rank) break;
        const u32 steps = a < 2 ? (p.axes[a].len + TILE - 1) / TILE : p.axes[a].len;
        const u32 at = rest % steps * (a < 2 ? TILE : 1);
        rest /= steps;
        dst += at * p.axes[a].dst;
        src += at * p.axes[a].src;
        if (a < 2) left[a] = p.axes[a].len - at;
    }
#define MOVE_TILE(Word) \
    move_tile<Word>(shared, dst, src, left[0], left[1], p.axes[0].dst, p.axes[1].dst, p.axes[0].src, p.axes[1].src)
    switch (p.word) {
        case 1: return MOVE_TILE(u8);
        case 2: return MOVE_TILE(u16);
        case 4: return MOVE_TILE(u32);
        default: return MOVE_TILE(u64);
    }
}

// One block for each entry: many small dense copies in a single launch.
extern "C" __global__ void __launch_bounds__(THREADS) copy_list(const List p) {
    const u64 loose = p.entries[blockIdx.x].address, packed = p.packed + p.entries[blockIdx.x].offset;
    const u64 dst = p.gathers ? packed : loose, src = p.gathers ? loose : packed;
    const u32 bytes = p.entries[blockIdx.x].bytes;
    const u32 vectors = (dst | src) % 16 == 0 ? bytes / 16 : 0;
    for (u32 i = threadIdx.x; i < vectors; i += THREADS) ((uint4 *)dst)[i] = ((const uint4 *)src)[i];
    for (u32 i = vectors * 16 + threadIdx.x; i < bytes; i += THREADS) ((u8 *)dst)[i] = ((const u8 *)src)[i];
}

// A warp at a time moves a piece of a run, so that short runs keep as many loads in flight as long ones.
template <typename Word>
__device__ __forceinline__ void move_blocks(const Blocks &p) {
    const u64 words = p.run / sizeof(Word), piece = WARP * WORDS_PER_THREAD;
    const u64 pieces = (words + piece - 1) / piece, count = pieces * p.pairs * p.origins;
    const u64 step = (u64)gridDim.x * (THREADS / WARP);
    for (u64 index = ((u64)blockIdx.x * THREADS + threadIdx.x) / WARP; index < count; index += step) {
        const u64 run = index / pieces, first = (index - run * pieces) * piece + threadIdx.x % WARP;
        const ulonglong2 origin = p.table[run / p.pairs], pair = p.table[p.origins + run % p.pairs];
        Word *dst = (Word *)(origin.x + pair.x * p.dst_stride) + first;
        const Word *src = (const Word *)(origin.y + pair.y * p.src_stride) + first;
        Word moved[WORDS_PER_THREAD];
#pragma unroll
        for (int k = 0; k < WORDS_PER_THREAD; k++)
            if (first + k * WARP < words) moved[k] = src[k * WARP];
#pragma unroll
        for (int k = 0; k < WORDS_PER_THREAD; k++)
            if (first + k * WARP < words) dst[k * WARP] = moved[k];
    }
}

// One run for each origin and each pair of indices, with any number of blocks of threads.
extern "C" __global__ void __launch_bounds__(THREADS) copy_blocks(const Blocks p) {
    switch (p.word) {
        case 1: return move_blocks<u8>(p);
        case 2: return move_blocks<u16>(p);
        case 4: return move_blocks<u32>(p);
        case 8: return move_blocks<u64>(p);
        default: return move_blocks<uint4>(p);
    }
}
