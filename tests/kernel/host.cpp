// kernel.cu, compiled for the host. A block's threads are real threads with a real barrier, and two
// blocks run at a time, so the sanitizers see races within a block and between blocks.

#include <math.h>
#include <pthread.h>

#include <algorithm>
#include <thread>
#include <vector>

struct Index {
  int x;
};

static thread_local Index threadIdx, blockIdx, blockDim;
static thread_local pthread_barrier_t* barrier;

using std::min;
#define __global__
#define __device__
#define __shared__ static
#define __syncthreads() pthread_barrier_wait(barrier)
#define atomicAdd(address, value) __atomic_fetch_add(address, value, __ATOMIC_RELAXED)

// Each copy has shared memory of its own, as two of a GPU's multiprocessors have.
namespace first {
#define run_programs run_on_first
#include KERNEL
#undef run_programs
}  // namespace first

namespace second {
#define run_programs run_on_second
#include KERNEL
#undef run_programs
}  // namespace second

static void run_thread(const void* argument, int blocks, int threads, int multiprocessor,
                       int thread, pthread_barrier_t* of_block) {
  threadIdx.x = thread;
  blockDim.x = threads;
  barrier = of_block;
  for (blockIdx.x = multiprocessor; blockIdx.x < blocks; blockIdx.x += 2) {
    if (multiprocessor == 0) {
      first::run_on_first(*static_cast<const first::Launch*>(argument));
    } else {
      second::run_on_second(*static_cast<const second::Launch*>(argument));
    }
    __syncthreads();  // the next block takes over the shared memory
  }
}

extern "C" int argument_size() { return sizeof(first::Launch); }

extern "C" void launch(const void* argument, int blocks, int threads) {
  pthread_barrier_t barriers[2];
  std::vector<std::thread> running;
  for (int multiprocessor = 0; multiprocessor < 2; multiprocessor++) {
    pthread_barrier_init(&barriers[multiprocessor], nullptr, threads);
    for (int thread = 0; thread < threads; thread++) {
      running.emplace_back(run_thread, argument, blocks, threads, multiprocessor, thread,
                           &barriers[multiprocessor]);
    }
  }
  for (std::thread& thread : running) thread.join();
  for (pthread_barrier_t& used : barriers) pthread_barrier_destroy(&used);
}
