#include "team.h"

#include <omp.h>
#include <sched.h>

#include <cstdlib>
#include <memory>

namespace {

struct Step {
  void (*kernel)(const void*, Team&);
  const void* arguments;
};

struct Progress {
  alignas(64) std::atomic<Int> tickets{0};
  alignas(64) std::atomic<Int> arrived{0};
  alignas(64) std::atomic<Int> finished{0};
};

// OpenMP's barrier goes to sleep at once in a process with more threads than cores, and waking takes longer than
// many a step.
void wait_for_all(Progress& progress, Int step, Int threads) {
  if (++progress.arrived == threads) {
    progress.arrived = progress.tickets = 0;
    progress.finished = step + 1;
  }
  for (Int spins = 0; progress.finished <= step; spins++)
    if (spins > 20000) sched_yield();
}

}  // namespace

float* scratch_memory(Int floats) {
  thread_local std::unique_ptr<float, decltype(&free)> memory(nullptr, free);
  thread_local Int capacity = 0;
  if (floats > capacity) memory.reset(static_cast<float*>(aligned_alloc(64, 4 * (capacity = floats))));
  return memory.get();
}

// On torch's own OpenMP threads, which are woken once for all steps.
extern "C" void run_steps(const Step* steps, Int count, Int threads) {
  Progress progress;
#pragma omp parallel num_threads(threads)
  for (Int step = 0; step < count; step++) {
    Team team(omp_get_num_threads(), progress.tickets);
    steps[step].kernel(steps[step].arguments, team);
    wait_for_all(progress, step, team.size);
  }
}
