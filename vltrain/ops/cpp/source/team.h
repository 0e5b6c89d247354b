// The threads that run a kernel. Each calls it, and they claim its tasks one by one.
#pragma once

#include <array>
#include <atomic>

#include "array.h"

class Team {
 public:
  const Int size;

  Team(Int size, std::atomic<Int>& tickets) : size(size), tickets_(tickets), ticket_(tickets++) {}

  // One thread does all of a task, so a result never depends on which. Tasks of later calls may run at the same time.
  template <class Task>
  INLINE void share(Int count, Task task) {
    for (; ticket_ < passed_ + count; ticket_ = tickets_++) task(ticket_ - passed_);
    passed_ += count;
  }

  // In runs that are long enough to be worth claiming.
  template <class Task>
  INLINE void share_rows(Int rows, Int width, Task task) {
    Int run = parts(8192, most(width, 1));
    share(parts(rows, run), [&](Int index) {
      for (Int row = index * run; row < least(rows, (index + 1) * run); row++) task(row);
    });
  }

 private:
  std::atomic<Int>& tickets_;
  Int ticket_, passed_ = 0;
};

// This thread's memory, cut into aligned pieces of these many floats. The next call takes it back.
float* scratch_memory(Int floats);

template <class... Sizes>
INLINE auto scratch(Sizes... sizes) {
  float* next = scratch_memory((round_up(sizes, 16) + ...));
  return std::array{std::exchange(next, next + round_up(sizes, 16))...};
}

// Defines a kernel. Its arguments are the fields that follow its name, each an Array, an Int or a double.
#define KERNEL(name, ...)                                                                       \
  struct name##_arguments {                                                                     \
    __VA_ARGS__;                                                                                \
    void run(Team& team) const;                                                                 \
  };                                                                                            \
  extern "C" void name(const name##_arguments* arguments, Team& team) { arguments->run(team); } \
  void name##_arguments::run(Team& team) const
