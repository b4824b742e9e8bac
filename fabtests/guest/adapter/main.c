// What an RDM provider asks of an adapter, and how it takes an adapter's limits. For a guest with rxe.
//
//   adapter PROVIDER CASE          exit 0: good; 1: not good; 2: the case could not be run
#include "cases.h"

static const struct {
    const char *name;
    bool (*run)(void), (*run_on)(enum kind);
    enum kind kind;
} cases[] = {
    {"passive-write", .run_on = passive, WRITE},
    {"passive-read", .run_on = passive, READ},
    {"passive-atomic", .run_on = passive, ATOMIC},
    {"passive-write-own-keys", .run_on = passive_with_own_keys, WRITE},
    {"passive-read-own-keys", .run_on = passive_with_own_keys, READ},
    {"passive-write-at-once", .run_on = passive_at_once, WRITE},
    {"passive-read-at-once", .run_on = passive_at_once, READ},
    {"reg-send", .run_on = registrations, SEND},
    {"reg-write", .run_on = registrations, WRITE},
    {"reg-read", .run_on = registrations, READ},
    {"reg-implicit", .run = implicit_registrations},
    {"requests", .run = requests},
    {"memory-kinds", .run = memory_kinds},
    {"idle-poll", .run = idle_poll},
    {"queue-pairs", .run = queue_pairs},
    {"inline-irdma", .run = inline_irdma},
    {"inline-bnxt", .run = inline_bnxt},
    {"no-srq", .run = no_shared_queue},
    {"no-ack-timeout", .run = no_ack_timeout},
    {"lost-route", .run = lost_route},
    {"ports", .run = ports},
    {"busy", .run = busy},
    {"seldom", .run = seldom},
    {"flap", .run = flap},
    {"costs", .run = costs},
    {"overrun-send", .run = overrun_sends},
    {"overrun-receive", .run = overrun_receives},
    {"overrun-shared-receive", .run = overrun_shared_receives},
    {"overrun-completion", .run = overrun_completions},
};
enum { CASES = sizeof cases / sizeof *cases };

int main(int arguments, char **values)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    // ofi_rxm sizes its completion queue by this, and does not cap it.
    setenv("FI_UNIVERSE_SIZE", "16", 0);
    address = getenv("VM_ADDR");
    for (int index = 0; index < CASES && arguments == 3 && address; index++) {
        if (strcmp(values[2], cases[index].name))
            continue;
        provider = values[1];
        bool good = cases[index].run ? cases[index].run() : cases[index].run_on(cases[index].kind);
        fflush(NULL);
        _exit(!good);
    }
    fputs("usage, in a guest of scripts/vm: adapter PROVIDER CASE\ncases:", stderr);
    for (int index = 0; index < CASES; index++)
        fprintf(stderr, " %s", cases[index].name);
    fputs("\n", stderr);
    return 2;
}
