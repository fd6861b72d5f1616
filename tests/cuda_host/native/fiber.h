// Stacks that can be suspended: a few instructions on x86-64, and ucontext elsewhere.
#pragma once

#include <cstddef>

constexpr size_t STACK_BYTES = 128 * 1024;

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call at each switch, and barriers make millions of switches.
struct Fiber {
  char* stack;
  void* top;

  void start(void (*body)()) {
    // The frame that `switch_stack` pops: six registers, then the address that it returns to.
    // One more slot leaves the stack aligned as it is after a call.
    void** frame = reinterpret_cast<void**>(stack + STACK_BYTES) - 8;
    frame[6] = reinterpret_cast<void*>(body);
    top = frame;
  }

  void switch_to(Fiber& other) { switch_stack(&top, other.top); }

  __attribute__((naked, noipa)) static void switch_stack(void** save, void* resume) {
    asm("push %rbx\n push %rbp\n push %r12\n push %r13\n push %r14\n push %r15\n"
        "mov %rsp, (%rdi)\n"
        "mov %rsi, %rsp\n"
        "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbp\n pop %rbx\n"
        // A `ret` here would always be mispredicted.
        "pop %rax\n jmp *%rax\n");
  }
};

#else

#include <ucontext.h>

struct Fiber {
  char* stack;
  ucontext_t context;

  void start(void (*body)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, body, 0);
  }

  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
