// What one transfer between registered buffers costs both sides together, in the steady state. It is counted in the
// shim's lockstep with the clocks stopped, so that it depends on neither the guest's speed nor a provider's timers.
#include "cases.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

// Shared with the tracer.
static volatile struct {
    bool attached, counting;
    long system_calls;
} *trace;

// Each row has its own, so that what an earlier row left in a provider's buffers is not taken for a copy.
static unsigned char payload = 0xc0;

// A child traces this thread, so that no system call is missed, however it is made.
static void start_tracer(void)
{
    trace = mmap(NULL, sizeof *trace, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t traced = getpid();
    if (!NEED(fork())) {
        int status;
        if (ptrace(PTRACE_SEIZE, traced, 0, PTRACE_O_TRACESYSGOOD) || ptrace(PTRACE_INTERRUPT, traced, 0, 0))
            _exit(2);
        while (waitpid(traced, &status, 0) == traced && WIFSTOPPED(status)) {
            struct __ptrace_syscall_info call;
            bool is_call = WSTOPSIG(status) == (SIGTRAP | 0x80), is_signal = !is_call && !(status >> 16);
            if (is_call && trace->counting && ptrace(PTRACE_GET_SYSCALL_INFO, traced, sizeof call, &call) > 0)
                trace->system_calls += call.op == PTRACE_SYSCALL_INFO_ENTRY;
            trace->attached = true;
            ptrace(PTRACE_SYSCALL, traced, 0, is_signal ? WSTOPSIG(status) : 0);
        }
        _exit(0);
    }
    for (double deadline = now() + 20; !trace->attached && now() < deadline;)
        usleep(1000);
    trace->counting = true, getppid(), trace->counting = false;
    need(trace->system_calls == 1 ? 0 : -FI_EIO, "counting system calls");
}

static bool is_applications(uint64_t at)
{
    return at - (uintptr_t)first->buffer < MIB || at - (uintptr_t)second->buffer < MIB;
}

// Both sides do all that they can without the wire.
static void take_turns(void)
{
    for (int idle = 0, polls = 0; idle < 2 && polls < 1000; polls++) {
        trace->counting = true;
        bool found = poll_once(first);
        found |= poll_once(second);
        trace->counting = false;
        idle = found || shim_is_due() ? 0 : idle + 1;
    }
}

// Gives the steps until both sides have their completions. Then it lets the wire fall silent.
static int transfer_in_lockstep(enum kind kind, size_t bytes)
{
    struct side *source = kind == READ ? second : first, *sink = kind == READ ? first : second;
    long sent = first->completed + 1, received = second->completed + (kind == SEND), status = -FI_EAGAIN;
    int steps = -1;
    memset(source->buffer, payload, bytes), memset(sink->buffer, 0, bytes);
    for (int step = 0; step < 1000 && !first->failed && !second->failed; step++) {
        trace->counting = true;
        if (kind == SEND && !step)
            expect(second, bytes);
        if (status == -FI_EAGAIN && (status = post(kind, first, second, to_second, bytes)) != -FI_EAGAIN)
            NEED(status);
        take_turns();
        if (steps < 0 && first->completed >= sent && second->completed >= received)
            steps = step;
        if (!shim_step() && steps >= 0) {
            need(memcmp(source->buffer, sink->buffer, bytes) ? -FI_EIO : 0, "the data");
            return steps;
        }
    }
    return need(-(first->error ?: second->error ?: FI_ETIMEDOUT), "a transfer in lockstep");
}

static void measure(enum kind kind, size_t bytes, const char *size, int transfers)
{
    long steps = 0;
    warm_up(kind, bytes);
    settle();
    shim_freeze_clocks(true), shim_begin_lockstep(is_applications, ++payload);
    // Windows and credits grow with use.
    for (int round = 0; round < transfers / 4; round++)
        transfer_in_lockstep(kind, bytes);
    first->counts = second->counts = (struct counts){0}, trace->system_calls = 0;
    for (int round = 0; round < transfers; round++)
        steps += transfer_in_lockstep(kind, bytes);
    shim_end_lockstep(), shim_freeze_clocks(false);
#define BOTH(field) ((double)(first->counts.field + second->counts.field) / transfers)
    printf("%s of %s\t%.1f\t%.1f\t%.1f\t%.1f\t%.0f\n", kinds[kind], size, BOTH(registrations),
           (double)trace->system_calls / transfers - BOTH(doorbells),
           BOTH(sends) + BOTH(writes) + BOTH(reads) + BOTH(atomics), steps / 2.0 / transfers, BOTH(copied));
}

// Prints a line for each transfer: its name, registrations, system calls, work requests, round trips and copied bytes.
bool costs(void)
{
    start_tracer();
    open_pair(FI_RMA);
    for (enum kind kind = SEND; kind <= READ; kind++)
        measure(kind, 8, "8 B", 128), measure(kind, 64 * KIB, "64 KiB", 32), measure(kind, MIB, "1 MiB", 16);
    return true;
}
