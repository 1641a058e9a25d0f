// The two halves of a layer, as in model.rs. Each runs as one block of DIM threads.

enum : unsigned { DIM = 64 };

extern "C" __global__ void linear(unsigned *projected, const unsigned *matrix, const unsigned *state) {
    unsigned sum = 0;
    for (unsigned row = 0; row < DIM; row++) sum += matrix[row * DIM + threadIdx.x] * state[row];
    projected[threadIdx.x] = sum ^ (sum >> 15);
}

// The position follows the state in memory, since a graph's arguments are fixed.
// The cache is [capacity][layers][DIM], so that it grows at its end.
extern "C" __global__ void attend(unsigned *state, unsigned *cache, const unsigned *projected,
                                  const unsigned *gain, unsigned layer, unsigned layers,
                                  unsigned capacity) {
    unsigned position = state[DIM], sum = projected[threadIdx.x];
    if (position >= capacity) return;
    unsigned *history = cache + layer * DIM + threadIdx.x;
    size_t stride = layers * DIM;
    history[position * stride] = sum;
    while (position > 0) {
        position /= 2;
        sum = sum * 31 + history[position * stride];
    }
    state[threadIdx.x] += gain[threadIdx.x] * sum;
}
